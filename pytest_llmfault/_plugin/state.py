"""What the plugin keeps on pytest's objects. This module loads on every run."""

from __future__ import annotations

import os
import shlex
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_llmfault._simulation.project import Exercised, Listener, Project

if TYPE_CHECKING:
    from pytest_llmfault._model.events import Record
    from pytest_llmfault._model.findings import Finding
    from pytest_llmfault._model.plans import Plan
    from pytest_llmfault._reports.findings import Case
    from pytest_llmfault._reports.reach import Reach
    from pytest_llmfault._simulation.simulation import Simulation


class Events(Listener):
    """Holds the engine's events for the running test, and passes on those that a report needs."""

    def __init__(self) -> None:
        self.report = Listener()
        self.warnings: dict[str, Finding] = {}  # Only the first for each rule is kept.
        # While Hypothesis runs a test, this pools the evidence of all its examples.
        self.pool: dict[Hashable, str | None] | None = None

    def run_ended(self, record: Record, findings: list[Finding]) -> None:
        self.report.run_ended(record, findings)

    def case_found(self, case: Case) -> None:
        self.report.case_found(case)

    def reach_measured(self, reach: Reach) -> None:
        self.report.reach_measured(reach)

    def search_stopped(self) -> None:
        self.report.search_stopped()

    def warned(self, finding: Finding) -> None:
        self.warnings.setdefault(finding.rule, finding)

    def defers(self, evidence: Exercised) -> bool:
        if self.pool is None:
            return False
        self.pool |= {k: v for k, v in evidence.items() if v is None or k not in self.pool}
        return True


PROJECT: pytest.StashKey[Project] = pytest.StashKey()
EVENTS: pytest.StashKey[Events] = pytest.StashKey()
SIMULATION: pytest.StashKey[Simulation] = pytest.StashKey()
PLANS: pytest.StashKey[tuple[Plan, ...]] = pytest.StashKey()
IN_USE: pytest.StashKey[bool] = pytest.StashKey()
# Sentences about the whole run, for the top of its report.
NOTES: pytest.StashKey[list[str]] = pytest.StashKey()


def is_under_given(item: pytest.Item) -> bool:
    return getattr(getattr(item, "obj", None), "is_hypothesis_test", False) is True


def name_of(item: pytest.Item) -> str:
    """Returns the test's id, without the suffix that xdist's `--dist loadgroup` adds."""
    if item.get_closest_marker("xdist_group") and not item.nodeid.endswith(item.name):
        return item.nodeid.rpartition("@")[0] or item.nodeid
    return item.nodeid


def command_for(config: pytest.Config, test: str, *flags: str) -> str:
    """The command that runs one test, from the folder in which pytest was started."""
    from pytest_llmfault._safety.text import plain

    file, _, name = test.partition("::")
    if plain(name) != name:  # A parameter with a masked key in it would select no test.
        name = name.partition("[")[0]
    path = Path(os.path.relpath(config.rootpath / file, config.invocation_params.dir)).as_posix()
    return shlex.join(["pytest", f"{path}::{name}", *flags])
