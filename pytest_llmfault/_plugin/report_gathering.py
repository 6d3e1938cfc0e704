"""Puts each test's share of the report on its last test report, which xdist carries home."""

import json
import traceback
from collections.abc import Generator, Sequence

import pytest

from pytest_llmfault._model.errors import Finding, NotExercised, SpecViolation
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.project import projects
from pytest_llmfault._plugin.configuration import HARNESS, IN_USE
from pytest_llmfault._reports.entries import entry_data
from pytest_llmfault._reports.masking import Mask
from pytest_llmfault._reports.selection import Selection

ENTRY = "llmfault_entry"


class Gatherer:
    def __init__(self, config: pytest.Config) -> None:
        self._root = config.rootpath
        self.mask = Mask()
        self._begin()
        projects[-1].observers.append(self._add_run)
        projects[-1].on_case = self._add_case

    def _begin(self) -> None:
        self._selection = Selection()
        self._outcome = "passed"
        self._failure: str | None = None
        self._reproduction = ""

    def _add_run(self, record: Record, findings: list[Finding]) -> None:
        self.mask.learn()
        self._selection.add_run(record, findings)

    def _add_case(
        self, record: Record, finding: Finding, reproduction: str, notes: Sequence[str]
    ) -> None:
        self._selection.add_case(record, finding, reproduction, notes)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        self._begin()
        return (yield)

    # Outermost, so that `xfail` has had its say.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # A key that the test set is gone again by the time that its harness stops.
        self.mask.learn()
        if not report.passed and self._outcome != "failed":
            self._outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
            error = call.excinfo.value if call.excinfo else None
            if report.failed:
                self._failure = report.longreprtext if error is None else _describe(error)
            harness = item.stash.get(HARNESS, None)
            # `NotExercised` is about all the examples, and no one plan reproduces it.
            if harness and harness._is_active and not isinstance(error, NotExercised):
                self._reproduction = harness._simulation.reproduction()
        if call.when == "teardown":
            self._attach(item, report)
            self._begin()
        return report

    def _attach(self, item: pytest.Item, report: pytest.TestReport) -> None:
        exhibits = self._selection.exhibits(
            failed=self._outcome in ("failed", "xfailed"), reproduction=self._reproduction
        )
        if exhibits or (self._outcome == "failed" and item.stash.get(IN_USE, False)):
            entry = entry_data(
                name_of(item),
                self._outcome,
                exhibits,
                self._selection.tally,
                self.mask,
                root=self._root,
                failure=self._failure,
            )
            setattr(report, ENTRY, json.dumps(entry))


def name_of(item: pytest.Item) -> str:
    """The test's id, without the suffix that xdist's `--dist loadgroup` adds."""
    if item.get_closest_marker("xdist_group") and not item.nodeid.endswith(item.name):
        return item.nodeid.rpartition("@")[0] or item.nodeid
    return item.nodeid


def _describe(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip()
    # The rest of a violation's message is its findings, which the report holds as data.
    return text.partition("\n")[0] if isinstance(error, SpecViolation) else text
