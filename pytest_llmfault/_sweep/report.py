"""Builds the report's entry for the sweep of one test."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding, worst_first
from pytest_llmfault._reports.entries import ShownRun, entry_data
from pytest_llmfault._reports.fault_table import Tally
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._safety.text import Mask
from pytest_llmfault._sweep.results import Problem, SweepResult
from pytest_llmfault._sweep.strikes import Strike
from pytest_llmfault._sweep.text import Summary


class SweepEntry:
    """Counts every faulted run, and keeps the first that shows each bug at its worst."""

    def __init__(self, test: str, text: Summary) -> None:
        self._test, self._text = test, text
        self._tally = Tally()
        self._shown_runs: dict[Hashable, ShownRun] = {}
        self._targets: dict[int, str] = {}  # by the number of the request

    def add(self, strike: Strike, record: Record, found: dict[Problem, Finding]) -> None:
        self._tally.count(record)
        for attempt in record.attempts[strike.request - 1 :][:1]:
            self._targets[strike.request] = f"{attempt.provider}/{attempt.model}"
        for problem, breach in found.items():
            if problem.is_warning or not self._text.accepts(problem, strike.fault.kind):
                command = self._text.command(self._test, strike.fault.kind)
                shown = ShownRun(f"With {strike}", record, [breach], command)
                kept = self._shown_runs.setdefault(problem.bug, shown)
                if worst_first(breach) < worst_first(kept.findings[0]):
                    self._shown_runs[problem.bug] = shown

    def entry(self, name: str, outcome: str, result: SweepResult, mask: Mask, root: Path) -> Data:
        broke: dict[str, set[str]] = defaultdict(set)
        for run in result.runs:
            for problem in run.problems:
                if problem.is_warning or not self._text.accepts(problem, run.fault):
                    broke[run.fault].add(problem.rule)
            if target := self._targets.get(run.request):
                if run.is_inferred:
                    self._tally.mark_alike(target, run.fault)
                if self._text.outcome(run) == "finding":
                    self._tally.mark_broken(target, run.fault)
        shown_runs, command = list(self._shown_runs.values()), self._text.command(self._test, "")
        entry = entry_data(
            name,
            outcome,
            shown_runs,
            self._tally,
            mask,
            root=root,
            command=command,
            sweep_of=self._test,
        )
        return entry | {"broke": {kind: sorted(rules) for kind, rules in broke.items()}}


def extent(results: Sequence[SweepResult]) -> Iterator[str]:
    """A report without findings means little unless it says how much was swept."""
    if results:
        included, tests = sum(each.is_included for each in results), len(results)
        yield f"The sweep included {included} of {count(tests, 'passing test')} that asked a model."
