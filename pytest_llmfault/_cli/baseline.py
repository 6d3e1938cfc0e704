"""The audit's `--baseline` and `--update-baseline`."""

import argparse
from pathlib import Path

from pytest_llmfault._cli.console import UsageError, writing
from pytest_llmfault._reports.baseline import BadBaseline, Baseline, Searched
from pytest_llmfault._reports.known import KnownFindings
from pytest_llmfault._safety.files import check_writable

_FLAG = "--update-baseline"


class AuditBaseline:
    def __init__(self, arguments: argparse.Namespace, subject: str) -> None:
        # The application may change the working directory.
        self._root, self._path = Path.cwd(), arguments.baseline.resolve()
        self._name, self._updates = str(arguments.baseline), arguments.update_baseline
        try:
            is_read = self._path.exists() or not self._updates
            self._baseline = Baseline.read(self._path, self._root, _FLAG) if is_read else Baseline()
        except BadBaseline as error:
            raise UsageError(str(error)) from None
        if self._updates:
            with writing(self._path):
                check_writable(self._path)
        self.known = KnownFindings(self._baseline, self._root, updates=self._updates)
        self.known.begin(subject)

    def settle(self, searched: Searched) -> list[str]:
        try:
            notes = self._baseline.settle(
                searched, self._root, self._path, self._name, flag=_FLAG, updates=self._updates
            )
        except BadBaseline as error:
            raise UsageError(str(error)) from None
        if searched.found:
            notes.append("The tables and the policy still show what the known findings do.")
        return notes
