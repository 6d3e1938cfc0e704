"""Turns what a search found into a failure, or into a summary of what passed."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from textwrap import fill
from typing import final

from pytest_llmfault import _reports
from pytest_llmfault._analysis.wording import count
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._model.errors import NotExercised, ResilienceWarning, SpecViolation
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.targets import Target
from pytest_llmfault._reports.findings import Case, cases_text, outside_warning
from pytest_llmfault._reports.reach import Reach, reach_lines, why_too_low
from pytest_llmfault._reports.terminal import WIDTH, heading

__tracebackhide__ = True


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
    reach: Reach
    unchecked: tuple[str, ...] = ()  # what a pass says nothing about, and why
    shortfall: tuple[str, ...] = ()  # why the search was stopped early, and what it did not try

    @property
    def complete(self) -> bool:
        return not self.shortfall

    def __str__(self) -> str:
        services = [each for each in self.targets if Target.parse(each).is_service]
        verdict = "Verified" if self.complete else "Nothing failed"
        lines = [
            f"{verdict} in {count(self.scenarios, 'scenario')}, with "
            f"{count(self.attempts, 'request')} and {count(len(self.kinds), 'kind')} of fault.",
            *self.shortfall,
            f"Models: {', '.join(each for each in self.targets if each not in services)}",
        ]
        if services:
            lines.append(f"Services: {', '.join(services)}")
        lines += [
            *(f"{spec}: {'; '.join(sorted(clauses))}" for spec, clauses in self.clauses.items()),
            *(heading("warning", each.rule, each.message) for each in self.warnings),
            *(f"Not checked: {each}" for each in self.unchecked),
        ]
        first, *rest = (fill(_reports.plain(line), 96, subsequent_indent="    ") for line in lines)
        return "\n".join([first, *reach_lines(self.reach), *rest])


def conclude(explorer: Explorer, cases: Sequence[Case], profiles: Sequence[AppProfile]) -> Coverage:
    cases = sorted(cases, key=lambda case: case.finding.level != "error")
    listener = explorer.executor.project.listener
    for case in cases:
        listener.case_found(case)
    reach = explorer.reach.reach()
    listener.reach_measured(reach)
    records = [trial.observation.record for trial in explorer.trials.values()]
    if hosts := {host for record in records for host in record.reached_hosts}:
        warnings.warn(ResilienceWarning(outside_warning("verify()", hosts)), stacklevel=1)
    budget = explorer.budget
    shortfall = [fill(_reports.plain(line), WIDTH) for line in budget.shortfall()]
    if shortfall:
        listener.search_stopped()
    if failures := [case for case in cases if case.fails]:
        text = cases_text(failures, explorer.scenarios, reach, shortfall)
        if budget.interrupt:
            raise type(budget.interrupt)(f"{text}\n")  # pytest draws a rule beside the last line.
        raise SpecViolation(text, (case.finding for case in failures))
    for case in cases:
        listener.warned(case.finding)

    coverage = _coverage(explorer, cases, profiles, records, reach)
    if budget.interrupt:
        raise type(budget.interrupt)(str(coverage))
    if too_low := why_too_low(reach, explorer.executor.project.min_reach, "--llmfault-min-reach"):
        raise NotExercised(f"{too_low}\n{reach}")
    if not coverage.complete:
        if not coverage.kinds:
            raise NotExercised("\n".join(["verify() was stopped before any fault.", *shortfall]))
        warnings.warn(ResilienceWarning("\n".join(shortfall)), stacklevel=1)
    return coverage


def _coverage(
    explorer: Explorer,
    cases: Sequence[Case],
    profiles: Sequence[AppProfile],
    records: Sequence[Record],
    reach: Reach,
) -> Coverage:
    trials = explorer.trials.values()
    reached = [profile.endpoints for profile in profiles]
    reached += (turn.endpoints for profile in profiles for turn in profile.turns)
    reached += (profile.services for profile in profiles)
    reached += (profile.branches for profile in profiles)
    targets = tuple(dict.fromkeys(endpoint.target for group in reached for endpoint in group))
    clauses = {
        spec: frozenset().union(*(trial.verdict.clauses.get(repr(spec), ()) for trial in trials))
        for spec in explorer.policy.specs
    }
    unchecked = list(_unchecked(explorer, profiles, records))
    for spec in clauses:
        name = repr(spec)
        verdicts = (trial.verdict for trial in trials if name in trial.verdict.clauses)
        if all(name in verdict.unexercised for verdict in verdicts) or spec.is_blind_to(records):
            if not explorer.budget.is_complete:
                unchecked.append(f"{spec!r}, since no scenario had exercised it yet.")
                continue
            raise NotExercised(
                f"None of {count(explorer.scenarios, 'scenario')} exercised {spec!r}. "
                f"{spec.advice(records[0])}\n"
                f"  The application reached: {_reports.plain(', '.join(targets))}"
            )
    attempts = [attempt for record in records for attempt in record.all_attempts]
    return Coverage(
        scenarios=explorer.scenarios,
        attempts=explorer.requests,
        targets=targets,
        kinds=frozenset(attempt.fault.kind for attempt in attempts if attempt.fault),
        clauses={repr(spec): names for spec, names in clauses.items()},
        warnings=tuple(case.finding for case in cases),
        reach=reach,
        unchecked=tuple(dict.fromkeys(unchecked)),
        shortfall=tuple(explorer.budget.shortfall()),
    )


def _unchecked(
    explorer: Explorer, profiles: Sequence[AppProfile], records: Sequence[Record]
) -> Iterator[str]:
    declared = {name for each in profiles for end in each.endpoints for name in end.request.tools}
    if unwatched := declared - {run.name for record in records for run in record.tool_runs}:
        yield (
            f"The tools {', '.join(sorted(unwatched))}, since no run was seen. Give each to"
            " llmfault.tool(). If you script the replies, have one of them ask for it."
        )
    explored = {service.request.model for each in profiles for service in each.services}
    if idle := {name for record in records for name in record.services} - explored:
        yield (
            f"The services {', '.join(sorted(idle))}, since no call was seen to reach them. Give"
            " verify() prompts= that do, or use llmfault.reply() to have their tools called."
        )
    yield from explorer.executor.unchecked()
    if not any(call.raised is None for record in records for call in record.calls):
        yield "What a call does with a reply, since none succeeded, not even with no fault."
    if explorer.player.lacks_epilogue:
        yield "Recovery after some faults, since no reply was recorded for the later calls."
    for profile in profiles:
        yield from profile.unchecked
