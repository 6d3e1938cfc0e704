"""Joins the tests' shares into one report, and prints and writes it."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import pytest

from pytest_llmfault._plugin.report_gathering import ENTRY
from pytest_llmfault._reports.document import Report
from pytest_llmfault._reports.figures import Data
from pytest_llmfault._reports.json_text import to_json
from pytest_llmfault._reports.page import to_html
from pytest_llmfault._reports.safe_text import plain
from pytest_llmfault._reports.terminal import Line, to_lines

_RENDERERS: dict[str, Callable[[Data], str]] = {"html": to_html, "json": to_json}


class Writer:
    def __init__(self, config: pytest.Config) -> None:
        self._report = Report()
        self._lines: list[Line] = []
        self._paths = {
            form: _checked_path(config, f"--llmfault-{form}", given)
            for form in _RENDERERS
            if (given := config.getoption(f"llmfault_{form}")) is not None
        }
        if len(set(self._paths.values())) < len(self._paths):
            raise pytest.UsageError("--llmfault-html and --llmfault-json name the same file.")

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Taken off, because pytest keeps every test report until the end.
        if entry := vars(report).pop(ENTRY, None):
            self._report.add(json.loads(entry))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = session.config
        if config.getoption("collectonly"):
            return
        document = self._report.document(config.rootpath.name, source="pytest")
        if config.getoption("llmfault_report"):
            self._lines += [*to_lines(document), *[Line()] * bool(self._paths)]
        for form, path in self._paths.items():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)  # a test may have cleaned up
                path.write_text(_RENDERERS[form](document), encoding="utf-8")
            except OSError as error:
                self._lines.append(Line(plain(f"Cannot write {path}: {error.strerror}"), "red"))
                session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR
            else:
                self._lines.append(Line(plain(f"Wrote {path}")))

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._lines:
            terminalreporter.section("llmfault report")
        for text, style in self._lines:
            terminalreporter.line(text, **({style: True} if style else {}))


def _checked_path(config: pytest.Config, flag: str, given: str) -> Path:
    """Refuses now what would fail at the end, and leaves an earlier report as it is until then."""
    path = (config.invocation_params.dir / Path(given).expanduser()).resolve()
    if path.suffix == ".py":
        raise pytest.UsageError(f"{flag} needs a file to write, and would overwrite {given}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            return path
    except OSError as error:
        raise pytest.UsageError(f"{flag}: cannot write {path}: {error.strerror}.") from None
