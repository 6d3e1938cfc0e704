"""Turns what the audit's scenarios broke into findings: one for each cause, the worst first."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from pytest_llmfault._model.findings import IMPACTS, Finding, Impact, is_at_least
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._specs import all_rules
from pytest_llmfault._verify.conclusion import cases_of, reproduction_of
from pytest_llmfault._verify.runner import finish
from pytest_llmfault._verify.search import Search, Trial

# Within one impact, a wrong answer comes first, then a call that breaks or never ends, then waste.
_WORST_FIRST = (
    *("wrong-answer", "context-leaked", "bad-reply-accepted", "duplicated-output"),
    *("turn-duplicated", "assertion-failed", "call-stuck", "no-timeout", "invalid-request"),
    *("orphan-tool-call", "no-recovery", "unexpected-error", "loop-blocked", "retry-storm"),
)
_MOST_CAUSES = 3  # of one rule


def gather(search: Search) -> list[Case]:
    finish(search.shrink_failures())
    cases = []
    for case in finish(cases_of(search)):
        rule = case.finding.rule
        trial = search.smallest[rule]
        cases.append(case if case.reproduction else _reproducible(case, trial, search))
        for finding, trial in _other_causes(case.finding, search):
            other = Case(finding, trial.run.record, finding in trial.verdict.failures)
            cases.append(_reproducible(other, trial, search))
    return ranked_cases(cases)


def ranked_cases(cases: Iterable[Case]) -> list[Case]:
    ranks = list(dict.fromkeys((*_WORST_FIRST, *all_rules())))
    return sorted(
        cases,
        key=lambda c: (IMPACTS.index(c.finding.impact), not c.fails, ranks.index(c.finding.rule)),
    )


def fail(cases: Iterable[Case], least: Impact | None) -> bool:
    """With no impact given, every error fails. With one, so does a warning that reaches it."""
    return any(is_at_least(case.finding.impact, least) if least else case.fails for case in cases)


def by_cause(cases: Sequence[Case]) -> list[list[Case]]:
    """One retry loop often breaks several rules, and a single edit mends it."""
    groups: dict[Hashable, list[Case]] = {}
    for index, case in enumerate(cases):
        finding = case.finding
        at = finding.at if finding.owner != "sdk" else None
        groups.setdefault(
            at if at and all_rules()[finding.rule].is_about_retries else index, []
        ).append(case)
    return list(groups.values())


def _function_of(finding: Finding) -> Hashable:
    at = finding.at
    return at and (at.file, at.function)


def _other_causes(shown: Finding, search: Search) -> Iterator[tuple[Finding, Trial]]:
    """The rule's breaches that mending the one shown would leave, unless they are of low impact."""
    found: dict[Hashable, list[tuple[Finding, Trial]]] = {}
    for trial in search.trials.values():
        for finding in trial.breaking(shown.rule):
            is_elsewhere = finding.at and _function_of(finding) != _function_of(shown)
            is_worse = not is_at_least(shown.impact, finding.impact)
            if is_worse or (is_elsewhere and finding.impact != "low"):
                found.setdefault(_function_of(finding), []).append((finding, trial))
    for alike in list(found.values())[: _MOST_CAUSES - 1]:
        yield min(alike, key=lambda p: (IMPACTS.index(p[0].impact), p[1].weight(shown.rule)[1:]))


def _reproducible(case: Case, trial: Trial, search: Search) -> Case:
    """The reproduction of a warning must use a strict check in order to fail."""
    rule, policy = case.finding.rule, search.policy
    if not case.fails:
        others = sorted({finding.rule for finding in trial.verdict.findings} - {rule})
        policy = replace(policy, strict=True, ignore=(*policy.ignore, *others))
    return replace(case, reproduction=reproduction_of(rule, search, policy, trial))
