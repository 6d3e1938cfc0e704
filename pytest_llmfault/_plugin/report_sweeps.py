"""The share of the report that the sweep of one test has."""

from collections.abc import Hashable
from functools import partial
from pathlib import Path

from pytest_llmfault._explore.sweep import Observed
from pytest_llmfault._explore.sweep_text import Text
from pytest_llmfault._reports.entries import Exhibit, entry_data
from pytest_llmfault._reports.fault_table import Tally
from pytest_llmfault._reports.figures import Data
from pytest_llmfault._reports.masking import Mask


class SweepShare:
    """Counts every faulted run, and keeps the first that shows each bug."""

    def __init__(self, test: str, text: Text, mask: Mask, root: Path) -> None:
        self._command = partial(text.command, test)
        self._accepts = text.accepts
        self._mask = mask
        self._root = root
        self._tally = Tally()
        self._exhibits: dict[Hashable, Exhibit] = {}

    def add(self, run: Observed) -> None:
        kind = run.cell.fault.kind
        self._tally.count(run.record)
        for problem, breach in run.found.items():
            if not problem.is_warning:
                if self._accepts(problem, kind):
                    continue
                self._tally.blame([breach])
            exhibit = Exhibit(f"With {run.cell}", run.record, [breach], self._command(kind))
            self._exhibits.setdefault(problem.bug, exhibit)

    def entry(self, name: str, outcome: str) -> Data:
        exhibits = list(self._exhibits.values())
        return entry_data(name, outcome, exhibits, self._tally, self._mask, root=self._root)
