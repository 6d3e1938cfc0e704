"""Chooses, from the runs of a search for replies, those on which faults will be tried."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_llmfault._explorer.budget import SearchBudget
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.leaks import Canaries
from pytest_llmfault._explorer.playing_along.kinds import ChosenReplies, RequestKinds
from pytest_llmfault._explorer.playing_along.runs import Ranking, Run
from pytest_llmfault._explorer.playing_along.search import ReplySearch
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.scenarios import PlayAlong

__tracebackhide__ = True

WORK = "finding replies that the application can use"
# The usual reply is the easiest to follow, so another must run this many more lines to replace it.
_MORE_LINES, _MORE_LINES_SHARE = 15, 0.1
_MOST_BRANCHES = 16


@dataclass(frozen=True)
class Branch:
    """Replies that lead a prompt to a stage, a service or a tool which the usual ones do not."""

    replies: PlayAlong
    prompt: str
    record: Record  # of a call with no fault


@dataclass(frozen=True)
class HealthyRuns:
    branches: tuple[Branch, ...] = ()
    records: tuple[Record, ...] = ()  # of the healthy calls that reached something new
    is_dead_end: bool = False  # No reply was seen to come into a result or a file.


async def find_replies(
    executor: Executor, budget: SearchBudget, leaks: Canaries, prompts: Sequence[str]
) -> HealthyRuns:
    """Makes the replies that take the program furthest the usual ones, and returns the others."""
    kinds = RequestKinds()
    usual: ChosenReplies = {}
    found: list[tuple[str, Run, list[Run]]] = []
    for prompt in prompts:
        search = ReplySearch(executor, budget, kinds, prompt)
        await search.run(usual)
        if search.runs:
            found.append((prompt, main := _main(search.runs), search.runs))
            usual = main.chosen
    if (rules := kinds.rules_for(usual)) != executor.conditions.replies:
        await leaks.check()
        executor.conditions.replies = rules
        await leaks.start()
    branches = (
        Branch(PlayAlong(kinds.rules_for(run.chosen)), prompt, run.record)
        for prompt, main, runs in found
        for run in _branches(main, runs)
    )
    return HealthyRuns(
        branches=tuple(branches),
        records=tuple(run.record for _, _, runs in found for run in runs),
        is_dead_end=bool(found) and all(_is_dead_end(runs) for _, _, runs in found),
    )


def _is_dead_end(runs: Sequence[Run]) -> bool:
    """A label or a score holds no marker, but it shows that a reply was used if it changes."""
    sound = [run for run in runs if run.works]
    results = {run.record.calls[-1].snapshot.shown for run in sound}
    return len(results) == 1 and all(run.is_dead_end for run in sound)


def _main(runs: Sequence[Run]) -> Run:
    ranking = Ranking(runs)
    first, best = runs[0], max(runs, key=ranking.rank)
    lines = len(first.record.lines)
    has_run_more = len(best.record.lines) > lines + max(_MORE_LINES, _MORE_LINES_SHARE * lines)
    if ranking.progress(best) > ranking.progress(first) or (has_run_more and best.works):
        return best
    return first


def _branches(main: Run, runs: Sequence[Run]) -> list[Run]:
    """A few runs that together reach every place. Those that end well are taken first."""
    covered, branches = set(main.places), list[Run]()
    usable = [run for run in runs if not run.record.halt and not run.record.failed_assertion]
    while len(branches) < _MOST_BRANCHES:
        further = [run for run in usable if run.places - covered]
        if not further:
            break
        branch = max(
            further, key=lambda r: (r.works, len(r.places - covered), -len(r.record.events))
        )
        branches.append(branch)
        covered |= branch.places
    return branches
