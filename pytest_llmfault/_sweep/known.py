"""Puts a sweep's results in the terms of the baseline."""

from collections.abc import Collection, Iterable

from pytest_llmfault._reports import plain
from pytest_llmfault._reports.baseline import BaselineKey, Searched, Sighting
from pytest_llmfault._sweep.results import Problem, SweepResult


def sighting(problem: Problem, fault: str, test: str = "") -> Sighting:
    file, _, function = problem.place
    bug = BaselineKey(
        file, function, problem.code, problem.rule, problem.error, "sweep", problem.callers
    )
    return Sighting(bug, frozenset([fault]), plain(test))


def add_sweep(searched: Searched, results: Iterable[SweepResult], kinds: Collection[str]) -> None:
    searched.swept_kinds = kinds
    for result in results:
        searched.sightings += (
            sighting(problem, run.fault, test)
            for test, run, problem in result.occurrences()
            if not problem.is_warning
        )
        if not result.shortfall and all(run.outcome != "not judged" for run in result.runs):
            searched.tests.add(("sweep", plain(result.test)))
