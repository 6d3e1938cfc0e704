"""Joins the tests' entries into one report, and prints and writes it."""

import json
from itertools import combinations
from pathlib import Path

import pytest

from pytest_llmfault._plugin.reports.gathering import ENTRY
from pytest_llmfault._plugin.state import NOTES
from pytest_llmfault._reports.document import Report
from pytest_llmfault._reports.files import FORMS, write_report
from pytest_llmfault._reports.terminal import Line, to_lines
from pytest_llmfault._safety.files import check_writable
from pytest_llmfault._safety.text import plain_lines


class ReportWriter:
    def __init__(self, config: pytest.Config) -> None:
        self._report = Report()
        self._lines: list[Line] = []
        # Each worker's latest test and its entry, which a rerun of that test would replace.
        self._latest: dict[object, tuple[str, str]] = {}
        self._paths = {
            form: _checked_path(config, f"--llmfault-{form}", given)
            for form in FORMS
            if (given := config.getoption(f"llmfault_{form}")) is not None
        }
        named = dict(self._paths)
        if baseline := config.getoption("llmfault_baseline"):
            named["baseline"] = _resolved(config, baseline)
        for one, other in combinations(sorted(named), 2):
            if named[one] == named[other]:
                raise pytest.UsageError(
                    f"--llmfault-{one} and --llmfault-{other} name the same file."
                )

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        worker = getattr(report, "worker_id", None)
        if report.when == "setup" and worker in self._latest:
            test, entry = self._latest.pop(worker)
            if test != report.nodeid:
                self._report.add(json.loads(entry))
        # The entry is removed to save memory, because pytest keeps every test report until the end.
        if entry := vars(report).pop(ENTRY, ""):
            if report.when == "teardown":
                self._latest[worker] = report.nodeid, entry
            else:
                self._report.add(json.loads(entry))

    @pytest.hookimpl(trylast=True)  # The sweep and the baseline add their notes first.
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = session.config
        if config.getoption("collectonly"):
            return
        for _, entry in self._latest.values():
            self._report.add(json.loads(entry))
        notes = config.stash.get(NOTES, [])
        status = session.exitstatus
        has_run_all = status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if not has_run_all:
            notes = [f"pytest ended with status {int(status)}, so tests may be missing.", *notes]
        document = self._report.document(config.rootpath.name, source="pytest", notes=notes)
        document["summary"]["complete"] &= has_run_all
        if config.getoption("llmfault_report"):
            # The sweep and the baseline print their notes in sections of their own.
            self._lines += to_lines(document | {"notes": []})
            if self._paths:
                self._lines.append(Line())
        for form, path in self._paths.items():
            try:
                write_report(document, form, path)
            except OSError as error:
                self._lines.append(Line(f"Cannot write {path}: {error.strerror}", "red"))
                session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR
            else:
                self._lines.append(Line(f"Wrote {path}"))

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._lines:
            terminalreporter.section("llmfault report")
        for text, style in self._lines:
            terminalreporter.line(plain_lines(text), **({style: True} if style else {}))


def _resolved(config: pytest.Config, given: str) -> Path:
    return (config.invocation_params.dir / Path(given).expanduser()).resolve()


def _checked_path(config: pytest.Config, flag: str, given: str) -> Path:
    """Refuses now what would fail at the end, and leaves an earlier report as it is until then."""
    path = _resolved(config, given)
    if path.suffix == ".py":
        raise pytest.UsageError(f"{flag} needs a file to write, and would overwrite {given}.")
    try:
        check_writable(path)
    except OSError as error:
        raise pytest.UsageError(f"{flag}: cannot write {path}: {error.strerror}.") from None
    return path
