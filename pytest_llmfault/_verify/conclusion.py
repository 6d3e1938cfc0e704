"""Turns what a search found into a failure, or into a summary of what passed."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from textwrap import fill
from typing import final

from pytest_llmfault import _reports
from pytest_llmfault._analysis.wording import count
from pytest_llmfault._model.errors import NotExercised, ResilienceWarning, SpecViolation
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.scenarios import Action, AppProfile, Ask, Scenario
from pytest_llmfault._model.targets import Target
from pytest_llmfault._reports.findings import Case, cases_text, heading, outside_warning
from pytest_llmfault._reports.printing import PrintedTest
from pytest_llmfault._specs.verdict import Policy
from pytest_llmfault._verify.controls import without_faults
from pytest_llmfault._verify.isolation import IsolatedRunner
from pytest_llmfault._verify.reproduction import checking_test
from pytest_llmfault._verify.runner import Run, finish
from pytest_llmfault._verify.search import Search, Trial

__tracebackhide__ = True

_MOST_LISTED = 8


@final
@dataclass(frozen=True, kw_only=True)
class Coverage:
    """What `verify` put to the test. Print it for a summary."""

    scenarios: int
    attempts: int
    targets: tuple[str, ...]  # the models and the services that the application reached
    kinds: frozenset[str]  # of the faults that fired
    clauses: Mapping[str, frozenset[str]]  # for each spec, by its repr
    warnings: tuple[Finding, ...]  # one for each rule
    unchecked: tuple[str, ...] = ()  # what a pass says nothing about, and why

    def __str__(self) -> str:
        services = [each for each in self.targets if Target.parse(each).is_service]
        lines = [
            f"Verified in {count(self.scenarios, 'scenario')}, with "
            f"{count(self.attempts, 'request')} and {count(len(self.kinds), 'kind')} of fault.",
            f"Models: {', '.join(each for each in self.targets if each not in services)}",
            *[f"Services: {', '.join(services)}"] * bool(services),
            *(f"{spec}: {'; '.join(sorted(clauses))}" for spec, clauses in self.clauses.items()),
            *(heading("warning", each.rule, each.message) for each in self.warnings),
            *(f"Not checked: {each}" for each in self.unchecked),
        ]
        return "\n".join(fill(_reports.plain(line), 96, subsequent_indent="    ") for line in lines)


async def cases_of(search: Search) -> list[Case]:
    cases, failures = [], search.failures()
    for rule, trial in search.smallest.items():
        finding, run = trial.breaking(rule)[0], trial.run
        if not search.fails(rule):
            cases.append(Case(finding, run.record, fails=False))
            continue
        if rule not in failures:
            continue
        notes = _elsewhere(search, finding)
        if run.scenario.clause:
            notes.insert(0, f"Found while trying: {run.scenario.clause}.")
        if symptoms := [other for other in search.smallest if rule in search.causes_of(other)]:
            notes.append(f"It may be all that lies behind {', '.join(symptoms)}.")
        if search.runner.tolerated_defects:
            notes.append(
                "The provider refuses the application's request even with no fault, which the "
                "baseline accepts. The test below shows this finding only once that is fixed."
            )
        if not await search.recurs(rule):
            notes.append(
                "The scenario did not fail again when replayed. The application draws on "
                "randomness other than the `random` module's, or on state that outlives make_app()."
            )
        test = reproduction_of(rule, search, search.policy)
        cases.append(Case(finding, run.record, True, test, tuple(notes)))
    return cases


def conclude(search: Search, cases: Sequence[Case], profiles: Sequence[AppProfile]) -> Coverage:
    cases = sorted(cases, key=lambda case: case.finding.level != "error")
    listener = search.runner.simulation.project.listener
    for case in cases:
        listener.case_found(case)
    if hosts := {h for trial in search.trials.values() for h in trial.run.record.reached_hosts}:
        warnings.warn(ResilienceWarning(outside_warning("verify()", hosts)), stacklevel=1)
    if failures := [case for case in cases if case.fails]:
        text = cases_text(failures, len(search.trials))
        raise SpecViolation(text, (case.finding for case in failures))
    for case in cases:
        listener.warned(case.finding)

    trials = search.trials.values()
    reached = [profile.endpoints for profile in profiles]
    reached += (turn.endpoints for profile in profiles for turn in profile.turns)
    reached += (profile.services for profile in profiles)
    targets = tuple(dict.fromkeys(endpoint.target for group in reached for endpoint in group))
    clauses = {
        spec: frozenset().union(*(trial.verdict.clauses.get(spec, ()) for trial in trials))
        for spec in search.policy.specs
    }
    records = [trial.run.record for trial in trials]
    for spec in clauses:
        verdicts = (trial.verdict for trial in trials if spec in trial.verdict.clauses)
        if all(spec in verdict.unexercised for verdict in verdicts) or spec.is_blind_to(records):
            raise NotExercised(
                f"None of {count(len(trials), 'scenario')} exercised {spec!r}. "
                f"{spec.advice(records[0])}\n"
                f"  The application reached: {_reports.plain(', '.join(targets))}"
            )
    attempts = [attempt for record in records for attempt in record.all_attempts]
    return Coverage(
        scenarios=len(trials),
        attempts=len(attempts),
        targets=targets,
        kinds=frozenset(attempt.fault.kind for attempt in attempts if attempt.fault),
        clauses={repr(spec): names for spec, names in clauses.items()},
        warnings=tuple(case.finding for case in cases),
        unchecked=tuple(dict.fromkeys(_unchecked(search, profiles, records))),
    )


def reproduction_of(
    rule: str, search: Search, policy: Policy, trial: Trial | None = None
) -> PrintedTest:
    trial = trial or search.smallest[rule]
    run = trial.run
    control = without_faults(run.scenario.actions) if search.needs_control(trial) else ()
    if control and _is_spoiled_by(control, run, rule, search):
        # A healthy call of another prompt, in the same history, is the next best control.
        for opening in ((), (Ask(search.prompts[-1]),)):
            opened = replace(run.scenario, actions=(*opening, *run.played))
            other = finish(search.runner.play(opened))
            if search.shows(rule, other):
                run, control = other, ()
                break
    return checking_test(rule, run.played, run.scenario.seed, search.runner, policy, control)


def _is_spoiled_by(control: tuple[Action, ...], run: Run, rule: str, search: Search) -> bool:
    """Whether a control hides the finding in a pasted test, where it shares the module's state."""
    runner = search.runner
    if not isinstance(runner, IsolatedRunner):
        return False

    def as_pasted() -> bool:
        shared = runner.unisolated()
        healthy = finish(shared.play(Scenario(control)))
        again = finish(shared.play(run.scenario))
        again.compare_with(healthy.record)
        return search.shows(rule, again)

    return not runner.holds_in_fork(as_pasted)


def _unchecked(
    search: Search, profiles: Sequence[AppProfile], records: Sequence[Record]
) -> Iterator[str]:
    declared = {name for each in profiles for end in each.endpoints for name in end.request.tools}
    if unwatched := declared - {run.name for record in records for run in record.tool_runs}:
        yield (
            f"The tools {', '.join(sorted(unwatched))}, since no run was seen. Give each to"
            " llmfault.tool(), and have the model ask for it with llmfault.reply()."
        )
    explored = {service.request.model for each in profiles for service in each.services}
    if idle := {name for record in records for name in record.services} - explored:
        yield (
            f"The services {', '.join(sorted(idle))}, since no call was seen to reach them. Give"
            " verify() prompts= that do, or use llmfault.reply() to have their tools called."
        )
    yield from search.runner.unchecked()
    if not any(call.error is None for record in records for call in record.calls):
        yield "What a call does with a reply, since none succeeded, not even with no fault."
    if search.lacks_epilogue:
        yield "Recovery after some faults, since no reply was recorded for the later calls."
    for profile in profiles:
        yield from profile.unchecked


def _elsewhere(search: Search, shown: Finding) -> list[str]:
    """The other single faults that break the same rule, each of which may be a bug of its own."""
    places: dict[str, dict[str, None]] = {}
    for trial in search.trials.values():
        for finding in trial.breaking(shown.rule):
            if place := _place(finding):
                places.setdefault(place[0], {})[place[1]] = None
    if place := _place(shown):
        places.get(place[0], {}).pop(place[1], None)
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
