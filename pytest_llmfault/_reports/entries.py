"""Builds one test's entry in a report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_llmfault._model.code import Site
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding, worst_first
from pytest_llmfault._reports.fault_table import Tally
from pytest_llmfault._reports.findings import Case, short_file
from pytest_llmfault._reports.history_data import Data, history_data
from pytest_llmfault._safety.text import Mask

_MOST_EVENTS = 150
_MOST_EVENTS_OF_A_LOAD = 36  # A load's calls overlap, so each needs a row of its own.
_MOST_EVIDENCE = 40
_LONGEST_CODE = 10_000


class Probe(NamedTuple):
    """What one fault led to in an audit's run. Another run shows each of its findings in full."""

    target: str
    kind: str
    findings: Sequence[Finding]
    is_endless: bool


class ShownRun(NamedTuple):
    """A run that the report shows."""

    title: str
    record: Record
    findings: Sequence[Finding] = ()
    reproduction: str = ""
    notes: Sequence[str] = ()
    probe: Probe | None = None

    @classmethod
    def of(cls, title: str, case: Case) -> "ShownRun":
        return cls(title, case.record, [case.finding], str(case.reproduction or ""), case.notes)


def entry_data(
    name: str,
    outcome: str,
    shown_runs: Sequence[ShownRun],
    tally: Tally,
    mask: Mask,
    *,
    root: Path | None = None,
    failure: str | None = None,
    command: str | None = None,
    sweep_of: str | None = None,
) -> Data:
    """`tally` has counted every run of the test, not only `shown_runs`.

    The `command` of a sweep lacks only the kind of fault at its end.
    """
    base = root or Path.cwd()
    findings: list[Data] = []
    scenarios: list[Data] = []
    for index, shown in enumerate(shown_runs):
        own = []
        for cases in _by_rule(shown.findings):
            # An error that did not fail its test was expected, by `pytest.raises` or `xfail`.
            caught = cases[0].level == "error" and outcome != "failed" and not sweep_of
            own.append({"scenario": index, **_finding(cases, mask, base), "caught": caught})
            tally.blame(case for case in cases if case.level == "error" and not caught)
        findings += own
        scenarios.append(_scenario(shown, own, mask))
    loads = [load for each in scenarios if each["history"] for load in each["history"]["loads"]]
    return {
        "id": mask.text(name),
        "outcome": outcome,
        "sweep_of": sweep_of and mask.text(sweep_of),
        "command": command and mask.text(command),
        "failure": None if failure is None else mask.text(failure, _LONGEST_CODE),
        "runs": tally.runs,
        "flags": [flag for load in loads for flag in load["metrics"]["flags"]],
        "targets": tally.data(mask),
        "findings": findings,
        "scenarios": scenarios,
    }


def _scenario(shown: ShownRun, findings: Sequence[Data], mask: Mask) -> Data:
    notes = list(shown.notes)
    try:
        history = history_data(
            shown.record,
            mask,
            limit=_MOST_EVENTS_OF_A_LOAD if shown.record.loads else _MOST_EVENTS,
            evidence={number for finding in findings for number in finding["attempts"]},
            calls={finding["call"] for finding in findings},
        )
    except Exception as error:
        # The history holds the application's objects, whose errors must not end the session.
        history = None
        notes.append(f"The timeline is missing: reading the history raised {mask.value(error)}.")
    return {
        "title": mask.text(shown.title),
        "reproduction": mask.text(shown.reproduction, _LONGEST_CODE) or None,
        "notes": [mask.text(note) for note in notes],
        "history": history,
    }


def _by_rule(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Groups findings by rule, and drops the repeats that a second `check` has found."""
    groups: dict[tuple[str, str], dict[object, Finding]] = defaultdict(dict)
    for finding in findings:
        case = finding.observed, *(attempt.number for attempt in finding.attempts)
        groups[finding.rule, finding.level].setdefault(case, finding)
    return [sorted(cases.values(), key=worst_first) for cases in groups.values()]


def _finding(cases: Sequence[Finding], mask: Mask, root: Path) -> Data:
    first = cases[0]

    def place(site: Site) -> Data:
        file = mask.text(Path(short_file(site.file, str(root))).as_posix())
        return {"file": file, "line": site.line, "function": mask.text(site.function)}

    numbers = [attempt.number for attempt in first.attempts]
    return {
        "rule": first.rule,
        "level": first.level,
        "message": mask.text(first.message),
        "expected": mask.text(first.expected),
        "observed": mask.text(first.observed),
        "fix": mask.text(first.fix),
        "impact": first.impact,
        "owner": mask.text(first.owner),
        "site": place(first.site) if first.site else None,
        "at": place(first.at) if first.at else None,
        "path": [place(site) for site in first.path],
        "call": first.call,
        "attempts": numbers[:_MOST_EVIDENCE],
        "cases": len(cases),
    }
