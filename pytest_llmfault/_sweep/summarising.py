"""Turns the trials of one test's sweep into its result."""

import linecache
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model.code import Site
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding, worst_first
from pytest_llmfault._reports.baseline import code_of
from pytest_llmfault._reports.findings import explain, short_file
from pytest_llmfault._reports.known import callers_of, portable
from pytest_llmfault._sweep.reruns import Rerun
from pytest_llmfault._sweep.results import CellResult, Problem, SweepResult
from pytest_llmfault._sweep.stacks import OwnCode
from pytest_llmfault._sweep.strikes import Strike
from pytest_llmfault._sweep.sweeper import SweptTest
from pytest_llmfault._sweep.verdicts import rate, struck_attempt

Observer = Callable[[Strike, Record, dict[Problem, Finding]], None]


def result_of(swept: SweptTest, observer: Observer | None) -> SweepResult:
    return SweepResult(
        test=swept.test.name,
        runs=tuple(_runs(swept, observer)),
        shortfall=swept.shortfall,
        failed_at=swept.failed_at,
        hosts=tuple(sorted(swept.hosts)),
        alike=0 if swept.is_cut_short else len(swept.skipped),
        is_cut_short=swept.is_cut_short,
    )


def _runs(swept: SweptTest, observer: Observer | None) -> Iterator[CellResult]:
    own, explained = swept.test.own, set()
    for strike, trial in swept.trials.items():
        rerun = trial.observation
        assert isinstance(rerun, Rerun)
        found = _problems(trial.verdict.findings, own)
        if observer:
            observer(strike, _record_to_show(swept, trial), found)
        problems = []
        for problem, finding in found.items():
            if not problem.is_warning and problem.case not in explained:
                explained.add(problem.case)
                problem = replace(problem, text=_explanation(swept, finding, trial))
            problems.append(problem)
        attempt = struck_attempt(rerun) or swept.control.attempts[strike.request - 1]
        outcome, reason = rate(rerun, trial.verdict)
        run = CellResult(
            site=_place(attempt.site, own),
            request=strike.request,
            fault=strike.fault.kind,
            for_good=strike.fault.times is None,
            outcome=outcome,
            problems=tuple(problems),
            reason=reason,
        )
        yield run
        if swept.skipped.get(strike.lasting) == strike:
            yield replace(run, for_good=True, problems=tuple(found), is_inferred=True)


def _explanation(swept: SweptTest, finding: Finding, trial: Trial) -> str:
    example = swept.examples.get(finding.bug, trial)
    text = explain([example.finding_of(finding.bug)], _record_to_show(swept, example))
    return f"With {Strike.of(example.observation.scenario)}:\n{text}"


def _record_to_show(swept: SweptTest, trial: Trial) -> Record:
    assert swept.judge
    assert isinstance(trial.observation, Rerun)
    return swept.judge.record_to_show(trial.observation, trial.verdict)


def _place(site: Site | None, own: OwnCode) -> Site:
    return portable(site or Site(str(own.module), 0, "a library's thread or task"), own.root)


def _problems(found: list[Finding], own: OwnCode) -> dict[Problem, Finding]:
    problems: dict[Hashable, tuple[Problem, Finding]] = {}
    for breach in sorted(found, key=worst_first):
        site, at = breach.site, breach.at
        problem = Problem(
            rule=breach.rule,
            place=_place(site, own),
            error=breach.error,
            code=code_of(linecache.getline(site.file, site.line) if site else ""),
            is_warning=breach.level != "error",
            impact=breach.impact,
            owner=breach.owner,
            callers=callers_of(breach, own.root, own.holds),
            at=at and at._replace(file=short_file(at.file, str(own.root))),
        )
        problems.setdefault((problem.bug, problem.callers), (problem, breach))
    return dict(problems.values())
