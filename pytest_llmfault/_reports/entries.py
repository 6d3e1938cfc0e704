"""Builds one test's entry in a report."""

from collections.abc import Sequence
from pathlib import Path

from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._reports.fault_table import FaultTally
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._reports.grouping import by_bug
from pytest_llmfault._reports.history_data import Data, history_data
from pytest_llmfault._reports.reach import Reach, reach_data
from pytest_llmfault._reports.stored import finding_data
from pytest_llmfault._safety.text import Mask

_MOST_EVENTS = 150
_MOST_EVENTS_OF_A_LOAD = 36  # A load's calls overlap, so each needs a row of its own.
_LONGEST_CODE = 10_000


class EntryBuilder:
    """`tally` must count every run of the test, and not only the runs that are shown."""

    def __init__(
        self,
        name: str,
        outcome: str,
        tally: FaultTally,
        mask: Mask,
        *,
        root: Path | None = None,
        sweep_of: str | None = None,
    ) -> None:
        self._name, self._outcome, self._sweep_of = name, outcome, sweep_of
        self._tally, self._mask, self._root = tally, mask, root
        self._findings: list[Data] = []
        self._scenarios: list[Data] = []

    def show(
        self,
        title: str,
        record: Record,
        findings: Sequence[Finding] = (),
        reproduction: str = "",
        notes: Sequence[str] = (),
    ) -> None:
        """Adds a run with its timeline, and one finding for each of its bugs."""
        mask = self._mask
        stored = [self._finding(cases) for cases in by_bug(_without_repeats(findings))]
        try:
            history = history_data(
                record,
                mask,
                limit=_MOST_EVENTS_OF_A_LOAD if record.loads else _MOST_EVENTS,
                evidence={number for finding in stored for number in finding["attempts"]},
                calls={finding["call"] for finding in stored},
            )
        except Exception as error:
            # One timeline that cannot be drawn must not end the session.
            history = None
            why = f"The timeline is missing: reading the history raised {mask.value(error)}."
            notes = [*notes, why]
        self._findings += stored
        self._scenarios.append(
            {
                "title": mask.text(title),
                "reproduction": mask.text(reproduction, _LONGEST_CODE) or None,
                "notes": [mask.text(note) for note in notes],
                "history": history,
            }
        )

    def show_case(self, title: str, case: Case) -> None:
        self.show(title, case.record, [case.finding], str(case.reproduction or ""), case.notes)

    def data(
        self, *, failure: str | None = None, command: str | None = None, reach: Reach | None = None
    ) -> Data:
        """The `command` of a sweep lacks only the kind of fault at its end."""
        mask = self._mask
        histories = [scenario["history"] for scenario in self._scenarios if scenario["history"]]
        loads = [load for history in histories for load in history["loads"]]
        return {
            "id": mask.text(self._name),
            "outcome": self._outcome,
            "sweep_of": self._sweep_of and mask.text(self._sweep_of),
            "command": command and mask.text(command),
            "failure": None if failure is None else mask.text(failure, _LONGEST_CODE),
            "runs": self._tally.runs,
            "flags": [flag for load in loads for flag in load["metrics"]["flags"]],
            "targets": self._tally.data(mask),
            "reach": reach and reach_data(reach),
            "findings": self._findings,
            "scenarios": self._scenarios,
        }

    def _finding(self, cases: Sequence[Finding]) -> Data:
        worst = cases[0]
        # An error that did not fail its test was expected, by `pytest.raises` or `xfail`.
        caught = worst.level == "error" and self._outcome != "failed" and not self._sweep_of
        if not caught:
            self._tally.blame(case for case in cases if case.level == "error")
        stored = finding_data(worst, cases=len(cases), root=self._root, make_safe=self._mask.text)
        return {"scenario": len(self._scenarios), **stored, "caught": caught}


def _without_repeats(findings: Sequence[Finding]) -> list[Finding]:
    """A second `check` of one run finds again all that the first has found."""
    distinct: dict[object, Finding] = {}
    for finding in findings:
        evidence = tuple(attempt.number for attempt in finding.attempts)
        distinct.setdefault((finding.bug, finding.level, finding.observed, evidence), finding)
    return list(distinct.values())
