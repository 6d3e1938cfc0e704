"""Picks the few runs of a test that are worth a timeline, since a fuzzed test has hundreds."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Bug, Finding, Level
from pytest_llmfault._reports.entries import EntryBuilder
from pytest_llmfault._reports.fault_table import FaultTally
from pytest_llmfault._reports.findings import Case

_MOST_SAMPLES = 3


class _Run(NamedTuple):
    number: int
    record: Record
    findings: Sequence[Finding]


class Selection:
    """Holds the last run, the smallest that shows each bug, and the most eventful ones."""

    def __init__(self) -> None:
        self.tally = FaultTally()
        self._last: _Run | None = None
        self._smallest: dict[tuple[Bug, Level], _Run] = {}
        self._samples: list[_Run] = []
        self._cases: list[Case] = []

    def add_run(self, record: Record, findings: Sequence[Finding]) -> None:
        if not (record.all_attempts or record.calls or record.tool_runs or findings):
            return
        self.tally.count(record)
        run = self._last = _Run(self.tally.runs, record, tuple(findings))
        for finding in findings:
            best = self._smallest.setdefault(_bug_and_level(finding), run)
            if len(record.attempts) < len(best.record.attempts):
                self._smallest[_bug_and_level(finding)] = run
        self._samples = sorted([*self._samples, run], key=_most_eventful_first)[:_MOST_SAMPLES]

    def add_case(self, case: Case) -> None:
        """Adds a scenario that `verify` has shrunk. It was counted when it ran."""
        self._cases.append(case)

    @property
    def is_empty(self) -> bool:
        return self._last is None and not self._cases

    def show_in(self, entry: EntryBuilder, *, failed: bool, reproduction: str = "") -> None:
        """Each bug is shown once. Hypothesis plays its shrunk failure last."""
        for case in self._cases:
            entry.show_case(f"Smallest scenario that breaks {case.finding.rule}", case)
        smallest = dict(self._smallest)
        failing = self._last if failed and not self._cases else None
        runs = []
        if failing:
            runs.append(failing)
            smallest |= dict.fromkeys(map(_bug_and_level, failing.findings), failing)
        runs += smallest.values()
        if not runs and not self._cases:
            runs = sorted(self._samples, key=lambda run: run.number)
        else:
            runs += (run for run in self._samples if run.record.loads)
        for run in {run.number: run for run in runs}.values():
            entry.show(
                f"Run {run.number} of {self.tally.runs}",
                run.record,
                [finding for finding in run.findings if smallest[_bug_and_level(finding)] is run],
                reproduction if run is failing else "",
            )


def _bug_and_level(finding: Finding) -> tuple[Bug, Level]:
    """A bug may be an error in one run and a warning in another, and the report needs both."""
    return finding.bug, finding.level


def _most_eventful_first(run: _Run) -> tuple[bool, int, int, int]:
    attempts = run.record.attempts
    targets = {(attempt.provider, attempt.model) for attempt in attempts}
    kinds = {attempt.fault.kind for attempt in attempts if attempt.fault}
    return not run.record.loads, -len(targets), -len(kinds), run.number
