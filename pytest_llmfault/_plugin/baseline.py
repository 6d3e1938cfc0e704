"""`--llmfault-baseline`.

Each test's last report carries its accepted findings to the process that writes the file.
"""

import json
import os
from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._plugin.state import NOTES, name_of
from pytest_llmfault._reports.baseline import BadBaseline, Baseline, BaselineEntry, Searched
from pytest_llmfault._reports.known import KnownFindings

_FLAG = "--llmfault-update-baseline"
_MET = "llmfault_known"


class BaselineKeeper:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._name: str = config.option.llmfault_baseline
        self._updates: bool = config.option.llmfault_update_baseline
        self._path: Path = config.invocation_params.dir / os.path.expanduser(self._name)
        # The flag may stand in `addopts` before a sweep has written the file.
        must_exist = config.option.llmfault_sweep is not None and not self._updates
        try:
            is_read = must_exist or self._path.exists()
            self.baseline = Baseline.read(self._path, config.rootpath) if is_read else Baseline()
        except BadBaseline as error:
            raise pytest.UsageError(str(error)) from None
        self.known = KnownFindings(self.baseline, config.rootpath, updates=self._updates)
        self.searched = Searched()  # A sweep adds its findings here too.
        self._has_passed = True
        self._left_out: set[str] = set()
        self._notes: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self.known.begin(name_of(item), getattr(item, "originalname", ""))
        self._has_passed = True
        return (yield)

    # This is the outermost wrapper, so that it sees the outcome after `xfail` has changed it.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # A test that expects a violation, by `pytest.raises` or `xfail`, must go on getting it.
        self._has_passed &= report.passed and not hasattr(report, "wasxfail")
        own = self.known.searched
        if report.when == "teardown" and own.tests:
            met = [entry.to_data() for entry in set(own.found)]
            setattr(report, _MET, json.dumps([self._has_passed, sorted(own.tests), met]))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, _MET):
            return
        has_passed, tests, met = json.loads(getattr(report, _MET))
        if has_passed:
            self.searched.tests.update(map(tuple, tests))
        elif met and self._updates:
            self._left_out.add(report.nodeid)
            return
        self.searched.found += map(BaselineEntry.from_data, met)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        status, config = pytest.ExitCode, self._config
        flags = "collectonly", "setuponly", "setupplan"
        if hasattr(config, "workerinput") or any(config.getoption(f, False) for f in flags):
            return
        if session.exitstatus not in (status.OK, status.TESTS_FAILED):
            return
        try:
            self._notes += self.baseline.settle(
                self.searched,
                config.rootpath,
                self._path,
                self._name,
                flag=_FLAG,
                updates=self._updates,
            )
        except BadBaseline as error:
            self._notes.append(str(error))
            session.exitstatus = status.USAGE_ERROR
        if self._left_out:
            self._notes.append(
                f"It leaves out the findings of {count(len(self._left_out), 'test')} that did not "
                "pass once they were accepted, as one that expects a SpecViolation does not."
            )
        config.stash.setdefault(NOTES, []).extend(self._notes)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._notes:
            terminalreporter.section("llmfault baseline")
        for note in self._notes:
            terminalreporter.line(note)
