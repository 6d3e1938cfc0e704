"""`--llmfault-sweep`. The reruns come after the last ordinary test, which they so cannot affect.

Each process sweeps the tests that it ran, and sends one more report for each. The process that
owns the terminal gathers those.
"""

import json
import os
import shlex
import sys
from collections.abc import Generator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import pytest

from pytest_llmfault._checks.rules import count
from pytest_llmfault._clock import real_monotonic
from pytest_llmfault._explore.baseline import BadBaseline, Baseline
from pytest_llmfault._explore.sweep import Sweeper, chosen_faults
from pytest_llmfault._explore.sweep_results import Problem, Swept
from pytest_llmfault._explore.sweep_text import Text
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.project import projects
from pytest_llmfault._plugin import pytest_private
from pytest_llmfault._plugin.report_gathering import ENTRY, name_of
from pytest_llmfault._plugin.report_sweeps import SweepShare
from pytest_llmfault._plugin.sweep_reruns import Reruns, offline
from pytest_llmfault._plugin.sweep_watch import Watch
from pytest_llmfault._reports import plain

_FLAG = "--llmfault-sweep"
_NOTHING = (
    "Nothing was swept, so this run says nothing about faults. A sweep needs a passing test that "
    "sends an LLM request over HTTP, in this process: an SDK that is replaced by a mock sends none."
)


def register(config: pytest.Config) -> None:
    faults = _faults(config)
    name, updates = config.option.llmfault_baseline, config.option.llmfault_update_baseline
    path = config.invocation_params.dir / os.path.expanduser(name) if name else None
    try:
        is_first = path is None or (updates and not path.exists())
        baseline = Baseline() if path is None or is_first else Baseline.read(path)
    except BadBaseline as error:
        raise pytest.UsageError(str(error)) from None
    if any(config.getoption(flag, False) for flag in ("collectonly", "setuponly", "setupplan")):
        return

    def accepts(problem: Problem, fault: str) -> bool:
        return updates or baseline.accepts(problem, fault)

    text = Text([fault.kind for fault in faults], accepts, partial(_command, config))
    config.pluginmanager.register(_Sweeping(config, faults, text))
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Gathering(config, text, baseline, path))


def _faults(config: pytest.Config) -> list[Fault]:
    value: str = config.option.llmfault_sweep
    is_path = value and (config.invocation_params.dir / value.partition("::")[0]).exists()
    advice = pytest.UsageError(
        f"{_FLAG} took the path {value!r} for its KINDS. Put the path first: "
        f"pytest {shlex.quote(value)} {_FLAG}"
    )
    if is_path and (_FLAG, value) in pairwise(config.invocation_params.args):
        raise advice
    try:
        return chosen_faults([name.strip() for name in value.split(",")])
    except ValueError as error:
        raise advice if is_path else pytest.UsageError(f"{_FLAG}: {error}") from None


def _command(config: pytest.Config, test: str, kind: str) -> str:
    file, _, name = test.partition("::")
    if plain(name) != name:  # masked, it would select nothing
        name = name.partition("[")[0]
    path = Path(os.path.relpath(config.rootpath / file, config.invocation_params.dir)).as_posix()
    return shlex.join(["pytest", f"{path}::{name}", f"{_FLAG}={kind}"])


class _Sweeping:
    def __init__(self, config: pytest.Config, faults: Sequence[Fault], text: Text) -> None:
        self._config = config
        self._text = text
        self._sweeper = Sweeper(faults, projects[-1].ignore)
        self._watch = Watch()
        config.pluginmanager.register(self._watch)
        config.add_cleanup(self._watch.close)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        self._config.pluginmanager.unregister(self._watch)
        if self._watch.found and not (session.shouldfail or session.shouldstop):
            with offline(session):
                self._sweep_all(session)
        return result

    def _sweep_all(self, session: pytest.Session) -> None:
        failures = session.testsfailed
        for item, exemption in self._watch.found.items():
            if 0 < (self._config.getoption("maxfail") or 0) <= failures:
                break
            failures += self._sweep_and_log(item, exemption)

    def _sweep_and_log(self, item: pytest.Item, exemption: str) -> bool:
        """Returns whether the sweep of this test fails."""
        test = name_of(item)
        nodeid = test.replace("::", "::llmfault-sweep::", 1)
        location = (*item.location[:2], f"llmfault-sweep.{item.location[2]}")
        gatherer = self._config.pluginmanager.get_plugin("llmfault-gatherer")
        root = self._config.rootpath
        share = SweepShare(test, self._text, gatherer.mask, root) if gatherer else None
        item.ihook.pytest_runtest_logstart(nodeid=nodeid, location=location)
        started = real_monotonic()
        swept = Swept(test=test, shortfall=exemption) if exemption else self._sweep(item, share)
        setup, call, teardown = self._reports(nodeid, location, swept, real_monotonic() - started)
        if share and swept.runs:
            setattr(call, ENTRY, json.dumps(share.entry(nodeid, call.outcome)))
        for report in setup, call, teardown:
            pytest_private.log_late_report(item, report)
        item.ihook.pytest_runtest_logfinish(nodeid=nodeid, location=location)
        return call.failed

    def _sweep(self, item: pytest.Item, share: SweepShare | None) -> Swept:
        assert isinstance(item, pytest.Function)
        reruns, observer = Reruns(item), share.add if share else None
        try:
            with reruns.active():
                return self._sweeper.sweep(name_of(item), reruns, self._show_progress, observer)
        finally:
            self._show(" " * 20)

    def _show_progress(self, done: int, total: int) -> None:
        self._show(f" run {done + 1} of {total}")

    def _show(self, text: str) -> None:
        """Past pytest's writer, which would count the text towards the line's width."""
        if not hasattr(self._config, "workerinput") and sys.stdout.isatty():
            print(text, end="\b" * len(text), flush=True)

    def _reports(
        self, nodeid: str, location: tuple[str, int | None, str], swept: Swept, seconds: float
    ) -> list[pytest.TestReport]:
        outcome: Literal["passed", "failed", "skipped"] = "passed"
        why: str | tuple[str, int, str] | None = None
        if failure := self._text.failure(swept):
            outcome, why = "failed", failure
        elif not swept.runs:
            where = str(self._config.rootpath / location[0]), (location[1] or 0) + 1
            outcome, why = "skipped", (*where, f"not swept: {swept.shortfall}")
        tally = self._text.tally([swept])
        properties: list[tuple[str, object]] = [
            (f"llmfault_{name.replace(' ', '_')}", number) for name, number in tally.items()
        ]
        if swept.shortfall:
            properties.append(("llmfault_shortfall", swept.shortfall))
        report = partial(pytest.TestReport, nodeid, location, {}, user_properties=properties)
        return [
            report("passed", None, "setup"),
            report(outcome, why, "call", duration=seconds, llmfault_swept=swept.to_json()),
            report("passed", None, "teardown"),
        ]


class _Gathering:
    def __init__(
        self, config: pytest.Config, text: Text, baseline: Baseline, path: Path | None
    ) -> None:
        self._config = config
        self._text = text
        self._baseline = baseline
        self._path = path
        self._session: pytest.Session | None = None
        self._awaited: set[str] = set()
        self._results: list[Swept] = []
        self._notes: list[str] = []

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "llmfault_swept"):
            self._results.append(Swept.from_json(report.llmfault_swept))
        elif hasattr(report, "llmfault_awaits_sweep") and self._session:
            self._awaited.add(report.llmfault_awaits_sweep)
            self._session.testscollected += 1  # so that pytest's percentage includes the sweep

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        # Only a sweep that fails is counted among the tests.
        if not hasattr(report, "llmfault_swept") or report.failed:
            return None
        return ("", ".", "SWEPT") if report.passed else ("", "s", "NOT SWEPT")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        status = pytest.ExitCode
        if missing := self._awaited - {swept.test for swept in self._results}:
            self._notes.append(
                f"The sweep was cut short, with {count(len(missing), 'test')} to go."
            )
            session.exitstatus = session.exitstatus or status.INTERRUPTED
        elif session.exitstatus not in (status.OK, status.TESTS_FAILED):
            return
        elif not any(swept.runs for swept in self._results):
            self._notes.append(_NOTHING)
            session.exitstatus = session.exitstatus or status.NO_TESTS_COLLECTED
        elif self._path:
            try:
                self._settle_baseline(self._path)
            except BadBaseline as error:
                self._notes.append(str(error))
                session.exitstatus = status.USAGE_ERROR

    def _settle_baseline(self, path: Path) -> None:
        before, name = self._baseline, self._config.option.llmfault_baseline
        after = before.updated(self._results, self._text.kinds, self._config.rootpath)
        gone = len(before.entries.keys() - after.entries.keys())
        if self._config.option.llmfault_update_baseline:
            after.write(path)
            added = len(after.entries.keys() - before.entries.keys())
            total = count(len(after.entries), "known finding")
            self._notes.append(f"Wrote {total} to {name}: {added} added, {gone} dropped.")
        elif gone:
            self._notes.append(
                f"{name} lists {count(gone, 'finding')} that the sweep no longer shows. "
                "Add --llmfault-update-baseline to tidy it."
            )

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = [*self._text.summary(self._results), *self._notes]
        if lines:
            terminalreporter.section("llmfault sweep")
            terminalreporter.write_line("\n".join(lines))
