"""Attaches each test's entry to its last test report, which xdist sends to the controller."""

import json
import traceback
from collections.abc import Generator

import pytest

from pytest_llmfault._model.errors import NotExercised, SpecViolation
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._plugin.state import EVENTS, IN_USE, SIMULATION, command_for, name_of
from pytest_llmfault._reports.entries import EntryBuilder
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._reports.reach import Reach, merged
from pytest_llmfault._reports.selection import Selection
from pytest_llmfault._safety.text import Mask
from pytest_llmfault._simulation.project import Listener

ENTRY = "llmfault_entry"
# A test that has had an entry gets one for its rerun too, which says how it ended.
_LISTED = pytest.StashKey[bool]()


class EntryCollector(Listener):
    def __init__(self, config: pytest.Config) -> None:
        self._root = config.rootpath
        self.mask = Mask()
        self._begin()
        config.stash[EVENTS].report = self

    def _begin(self) -> None:
        self._selection = Selection()
        self._reaches: list[Reach] = []
        self._outcome = "passed"
        self._failure: str | None = None
        self._reproduction = ""
        self._is_complete = True

    def run_ended(self, record: Record, findings: list[Finding]) -> None:
        self.mask.learn()
        self._selection.add_run(record, findings)

    def case_found(self, case: Case) -> None:
        self._selection.add_case(case)

    def reach_measured(self, reach: Reach) -> None:
        self._reaches.append(reach)

    def search_stopped(self) -> None:
        self._is_complete = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        self._begin()
        return (yield)

    # This is the outermost wrapper, so that it sees the outcome after `xfail` has changed it.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # API keys are read now, because a key that the test set is gone when its harness stops.
        self.mask.learn()
        if not report.passed and self._outcome != "failed":
            self._outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
            error = call.excinfo.value if call.excinfo else None
            if report.failed:
                self._failure = report.longreprtext if error is None else _describe(error)
            simulation = item.stash.get(SIMULATION, None)
            # `NotExercised` is about all the examples, and no one plan reproduces it.
            if simulation and simulation.is_active and not isinstance(error, NotExercised):
                self._reproduction = simulation.reproduction()
        if call.when == "teardown":
            self._attach(item, report)
            self._begin()
        return report

    def _attach(self, item: pytest.Item, report: pytest.TestReport) -> None:
        has_failed = self._outcome == "failed" and item.stash.get(IN_USE, False)
        if self._selection.is_empty and not has_failed and _LISTED not in item.stash:
            return
        item.stash[_LISTED] = True
        name = name_of(item)
        entry = EntryBuilder(name, self._outcome, self._selection.tally, self.mask, root=self._root)
        self._selection.show_in(
            entry, failed=self._outcome in ("failed", "xfailed"), reproduction=self._reproduction
        )
        data = entry.data(
            failure=self._failure,
            command=command_for(item.config, name),
            reach=merged(self._reaches) if self._reaches else None,
        )
        if not self._is_complete:
            data["complete"] = False
        setattr(report, ENTRY, json.dumps(data))


def _describe(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip()
    # The rest of a violation's message is its findings, which the report holds as data.
    return text.partition("\n")[0] if isinstance(error, SpecViolation) else text
