"""One test's share of a report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_llmfault._checks.rules import Breach
from pytest_llmfault._model.errors import Finding
from pytest_llmfault._model.events import Record
from pytest_llmfault._reports.fault_table import Tally
from pytest_llmfault._reports.figures import Data
from pytest_llmfault._reports.history_data import history_data
from pytest_llmfault._reports.masking import Mask

_MOST_EVENTS = 150
_MOST_EVENTS_OF_A_LOAD = 36  # its calls overlap, so each needs a row of its own
_MOST_EVIDENCE = 40
_LONGEST_CODE = 10_000


class Exhibit(NamedTuple):
    """A run that the report shows."""

    title: str
    record: Record
    findings: Sequence[Finding] = ()
    reproduction: str = ""
    notes: Sequence[str] = ()


def entry_data(
    name: str,
    outcome: str,
    exhibits: Sequence[Exhibit],
    tally: Tally,
    mask: Mask,
    *,
    root: Path | None = None,
    failure: str | None = None,
) -> Data:
    """`tally` has counted every run of the test, and `exhibits` are the runs to show."""
    base = root or Path.cwd()
    findings: list[Data] = []
    scenarios: list[Data] = []
    for index, exhibit in enumerate(exhibits):
        own = []
        for cases in _by_rule(exhibit.findings):
            # An error that did not fail its test was expected, by `pytest.raises` or `xfail`.
            caught = cases[0].level == "error" and outcome != "failed"
            own.append({"scenario": index, **_finding(cases, mask, base), "caught": caught})
            tally.blame(case for case in cases if case.level == "error" and not caught)
        findings += own
        scenarios.append(_scenario(exhibit, own, mask))
    loads = [load for each in scenarios if each["history"] for load in each["history"]["loads"]]
    return {
        "id": mask.text(name),
        "outcome": outcome,
        "failure": None if failure is None else mask.text(failure, _LONGEST_CODE),
        "runs": tally.runs,
        "flags": [flag for load in loads for flag in load["metrics"]["flags"]],
        "targets": tally.data(mask),
        "findings": findings,
        "scenarios": scenarios,
    }


def _scenario(exhibit: Exhibit, findings: Sequence[Data], mask: Mask) -> Data:
    notes = list(exhibit.notes)
    try:
        history = history_data(
            exhibit.record,
            mask,
            limit=_MOST_EVENTS_OF_A_LOAD if exhibit.record.loads else _MOST_EVENTS,
            evidence={number for finding in findings for number in finding["attempts"]},
            calls={finding["call"] for finding in findings},
        )
    except Exception as error:
        # It reads the application's own results and exceptions, and must not end the session.
        history = None
        notes.append(f"The timeline is missing: reading the history raised {mask.value(error)}.")
    return {
        "title": mask.text(exhibit.title),
        "reproduction": mask.text(exhibit.reproduction, _LONGEST_CODE) or None,
        "notes": [mask.text(note) for note in notes],
        "history": history,
    }


def _by_rule(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Each case once, though a second `check` finds it again."""
    groups: dict[tuple[str, str], dict[object, Finding]] = defaultdict(dict)
    for finding in findings:
        case = finding.observed, *(attempt.number for attempt in finding.attempts)
        groups[finding.rule, finding.level].setdefault(case, finding)
    return [list(cases.values()) for cases in groups.values()]


def _finding(cases: Sequence[Finding], mask: Mask, root: Path) -> Data:
    first = cases[0]
    site, call = (first.site, first.call) if isinstance(first, Breach) else (None, None)
    place = None
    if site:
        file = Path(site.file)
        shown = (file.relative_to(root) if file.is_relative_to(root) else file).as_posix()
        place = {"file": mask.text(shown), "line": site.line, "function": mask.text(site.function)}
    numbers = [attempt.number for attempt in first.attempts]
    return {
        "rule": first.rule,
        "level": first.level,
        "message": mask.text(first.message),
        "expected": mask.text(first.expected),
        "observed": mask.text(first.observed),
        "fix": mask.text(first.fix),
        "site": place,
        "call": call,
        "attempts": numbers[:_MOST_EVIDENCE],
        "cases": len(cases),
    }
