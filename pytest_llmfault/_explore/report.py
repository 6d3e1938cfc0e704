"""Turns what a session found into a failure, or into a summary of what passed."""

from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import TextWrapper

from pytest_llmfault import _reports
from pytest_llmfault._checks.rules import count
from pytest_llmfault._explore.coverage import Coverage
from pytest_llmfault._explore.reproduction import checking_test
from pytest_llmfault._explore.session import Session
from pytest_llmfault._model.errors import Finding, NotExercised, SpecViolation
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.project import projects
from pytest_llmfault._model.scenarios import Terrain

__tracebackhide__ = True

_MOST_LISTED = 8


@dataclass(frozen=True)
class Case:
    """One broken rule, in the smallest scenario that breaks it."""

    finding: Finding
    record: Record
    fails: bool
    reproduction: str = ""
    notes: tuple[str, ...] = ()


async def cases_of(session: Session) -> list[Case]:
    cases, failures = [], session.failures()
    for rule, trial in session.smallest.items():
        finding, run = trial.breaking(rule)[0], trial.run
        if not session.fails(rule):
            cases.append(Case(finding, run.record, fails=False))
            continue
        if rule not in failures:
            continue
        notes = _elsewhere(session, finding)
        if symptoms := [other for other in session.smallest if rule in session.causes_of(other)]:
            notes.append(f"It may be all that lies behind {', '.join(symptoms)}.")
        if not await session.recurs(rule):
            notes.append(
                "The scenario did not fail again when replayed. The application draws on "
                "randomness other than the `random` module's, or on state that outlives make_app()."
            )
        test = checking_test(rule, run.played, run.scenario.seed, session.player, session.policy)
        cases.append(Case(finding, run.record, True, test, tuple(notes)))
    return cases


def conclude(session: Session, cases: Sequence[Case], terrains: Sequence[Terrain]) -> Coverage:
    cases = sorted(cases, key=lambda case: case.finding.level != "error")
    if on_case := projects[-1].on_case:
        for case in cases:
            on_case(case.record, case.finding, case.reproduction, case.notes)
    if failures := [case for case in cases if case.fails]:
        text = _failure_text(failures, len(session.trials))
        raise SpecViolation(text, (case.finding for case in failures))
    if on_warning := projects[-1].on_warning:
        for case in cases:
            on_warning(case.finding)

    trials = session.trials.values()
    targets = tuple(dict.fromkeys(stop.target for each in terrains for stop in each.stops))
    clauses = {
        spec: frozenset().union(*(trial.verdict.clauses.get(spec, ()) for trial in trials))
        for spec in session.policy.specs
    }
    records = [trial.run.record for trial in trials]
    for spec in clauses:
        verdicts = (trial.verdict for trial in trials if spec in trial.verdict.clauses)
        if all(spec in verdict.unexercised for verdict in verdicts) or spec.is_blind_to(records):
            raise NotExercised(
                f"None of {count(len(trials), 'scenario')} exercised {spec!r}. "
                f"{spec.how_to_exercise()}\n"
                f"  The application reached: {_reports.plain(', '.join(targets))}"
            )
    attempts = [attempt for record in records for attempt in record.attempts]
    return Coverage(
        scenarios=len(trials),
        attempts=len(attempts),
        targets=targets,
        kinds=frozenset(attempt.fault.kind for attempt in attempts if attempt.fault),
        clauses={repr(spec): names for spec, names in clauses.items()},
        warnings=tuple(case.finding for case in cases),
    )


def _failure_text(cases: Sequence[Case], scenarios: int) -> str:
    rules = ", ".join(case.finding.rule for case in cases)
    sections = [f"{count(len(cases), 'rule')} broken in {count(scenarios, 'scenario')}: {rules}"]
    for number, case in enumerate(cases, 1):
        text = _reports.violation_text([case.finding], case.record, case.reproduction)
        _, finding, rest = text.split("\n\n", 2)
        notes = map(_note, case.notes)
        if len(cases) > 1:
            sections.append(f" {number} of {len(cases)} ".center(96, "-"))
        sections += ["\n".join([finding, *notes]), rest]
    return "\n\n".join(sections)


def _note(text: str) -> str:
    head = "    Note:     "
    return TextWrapper(96, head, " " * len(head), break_on_hyphens=False).fill(_reports.plain(text))


def _elsewhere(session: Session, shown: Finding) -> list[str]:
    """The other single faults that break the same rule, each of which may be a bug of its own."""
    places: dict[str, dict[str, None]] = {}
    for trial in session.trials.values():
        for finding in trial.breaking(shown.rule):
            if place := _place(finding):
                places.setdefault(place[0], {})[place[1]] = None
    if place := _place(shown):
        places[place[0]].pop(place[1])
    listed = [f"{target}: {_some(list(kinds))}" for target, kinds in places.items() if kinds]
    return [f"Also broken on {'; '.join(listed)}."] if listed else []


def _place(finding: Finding) -> tuple[str, str] | None:
    if any(attempt.outcome == "ok" for attempt in finding.attempts[:1]):
        return None  # it began with a reply, so the fault that followed is beside the point
    faulted = {(f"{a.provider}/{a.model}", a.fault.kind) for a in finding.attempts if a.fault}
    return faulted.pop() if len(faulted) == 1 else None


def _some(kinds: list[str]) -> str:
    more = len(kinds) - _MOST_LISTED
    return ", ".join(kinds[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
