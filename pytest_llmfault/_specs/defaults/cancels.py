"""The default rule on calls whose caller went away."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.attempts import destination_of, end_of
from pytest_llmfault._analysis.results import is_interruption
from pytest_llmfault._analysis.tools import describe_run
from pytest_llmfault._analysis.wording import seconds
from pytest_llmfault._model.events import Attempt, Call, Departure, ToolRun
from pytest_llmfault._model.findings import Finding, Level
from pytest_llmfault._specs.rules import Rule

CANCEL_IGNORED = Rule(
    "cancel-ignored",
    "A call went on working after its caller had left.",
    "Let CancelledError and GeneratorExit through: catch Exception, not BaseException, and keep"
    " them out of retries and fallbacks. Cancel the call's own tasks in a `finally`, or start them"
    " in a TaskGroup.",
)
RULES = (CANCEL_IGNORED,)

_Work = Attempt | ToolRun


def check(analysis: Analysis) -> Iterator[Finding]:
    deserted = [(call, call.departure) for call in analysis.record.calls if call.departure]
    by_call: dict[int | None, list[_Work]] = defaultdict(list)
    everything: tuple[_Work, ...] = (*analysis.all_attempts, *analysis.record.tool_runs)
    for each in everything if deserted else ():
        by_call[each.call].append(each)
    for call, departure in deserted:
        work = by_call[call.number]
        work.sort(key=lambda each: each.start_order)
        if departure.noticed and (breach := _judge(call, departure, work, analysis)):
            yield breach


def _judge(
    call: Call[Any], departure: Departure, work: list[_Work], analysis: Analysis
) -> Finding | None:
    def broken(culprit: _Work, what: str, level: Level) -> Finding:
        return CANCEL_IGNORED.broken(
            (culprit,) if isinstance(culprit, Attempt) else (),
            expected=f"call {call.number} stops when its caller leaves, at {seconds(departure.at)}",
            observed=what.format(_named(culprit), seconds(culprit.started)),
            call=call,
            level=level,
        )

    # The first piece of work that each task or thread lost when the caller left.
    interrupted: dict[int, _Work] = {}
    for each in work:
        end = end_of(each)
        is_prompt = end.order > departure.order and end.time <= departure.at + analysis.tolerance
        if each.outcome == "cancelled" and is_prompt:
            interrupted.setdefault(each.actor, each)
    # A cancellation takes some turns of the loop to reach every task, so what began just then and
    # was cancelled at once is not new.
    new = [
        each
        for each in work
        if each.start_order > departure.order and interrupted.get(each.actor) is not each
    ]
    own = [each for each in new if each.start_order < call.end_order]
    if departure.how == "disconnected":
        # A server cancels nothing, so only a task that the framework cancelled had to stop.
        own = [each for each in own if each.actor in interrupted]
    # The call did not wait for a task that outlives it, such as a worker that serves every call.
    later = [each for each in own if each.actor in departure.survivors]
    later += (each for each in new if each.start_order > call.end_order)
    own = [each for each in own if each.actor not in departure.survivors]
    gave_way = is_interruption(call.raised)
    # A tool or a service that is used while the cancellation passes through may undo something.
    to_models = {attempt.number for attempt in call.attempts}
    asks = [each for each in own if isinstance(each, Attempt) and each.number in to_models]
    if defiant := (asks if gave_way else own):
        return broken(defiant[0], "it went on, and started {} at {}", "error")
    if own:
        return broken(own[0], "it started {} at {}, before it ended", "warning")
    if strays := [each for each in later if _job_of(each) not in _background_jobs(analysis)]:
        return broken(strays[0], "it ended, but started {} in the background at {}", "warning")
    # Nothing can stop a thread, and a tool is often best left to finish.
    for attempt in call.attempts:
        if _job_of(attempt) in _background_jobs(analysis):
            continue
        is_read = attempt.number in departure.awaited
        if is_read and end_of(attempt).time > call.ended + analysis.tolerance:
            return broken(attempt, "it ended, but {} went on in a task of its own", "warning")
    return None


@cached
def _background_jobs(analysis: Analysis) -> set[Hashable]:
    """The work that outlives a healthy call too, and so is not done for the caller."""
    healthy = analysis.control.record
    ends = {call.number: call.end_order for call in analysis.control.calls}
    everything: tuple[_Work, ...] = (*healthy.all_attempts, *healthy.tool_runs)
    return {
        _job_of(each)
        for each in everything
        if each.call in ends and end_of(each).order > ends[each.call]
    }


def _job_of(work: _Work) -> Hashable:
    if isinstance(work, ToolRun):
        return work.name
    return destination_of(work), work.site


def _named(work: _Work) -> str:
    return f"#{work.number}" if isinstance(work, Attempt) else f"the tool {describe_run(work)}"
