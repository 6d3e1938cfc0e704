"""The default rule on calls whose caller went away."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.attempts import destination_of, end_of
from pytest_llmfault._analysis.results import is_interruption
from pytest_llmfault._analysis.tools import describe_event
from pytest_llmfault._analysis.wording import seconds
from pytest_llmfault._model.events import Attempt, Call, CallerExit, Event
from pytest_llmfault._model.findings import Finding, Level
from pytest_llmfault._specs.rules import Rule, shown

CANCEL_IGNORED = Rule(
    "cancel-ignored",
    "A call went on working after its caller had left.",
    "Let CancelledError and GeneratorExit through: catch Exception, not BaseException, and keep"
    " them out of retries and fallbacks. Cancel the call's own tasks in a `finally`, or start them"
    " in a TaskGroup.",
)
RULES = (CANCEL_IGNORED,)


def check(analysis: Analysis) -> Iterator[Finding]:
    for call in analysis.record.calls:
        if call.caller_exit and call.caller_exit.noticed:
            work = analysis.record.events_of(call)
            if finding := _judge(call, call.caller_exit, work, analysis):
                yield finding


def _judge(
    call: Call[Any], caller_exit: CallerExit, work: Sequence[Event], analysis: Analysis
) -> Finding | None:
    def broken(culprit: Event, what: str, level: Level) -> Finding:
        return CANCEL_IGNORED.broken(
            shown(culprit),
            expected=f"call {call.number} stops when its caller leaves, at "
            f"{seconds(caller_exit.at)}",
            observed=what.format(describe_event(culprit), seconds(culprit.started)),
            call=call,
            level=level,
        )

    # The first piece of work that each task or thread lost when the caller left.
    interrupted: dict[int, Event] = {}
    for event in work:
        end = end_of(event)
        is_prompt = (
            end.order > caller_exit.order and end.time <= caller_exit.at + analysis.tolerance
        )
        if event.outcome == "cancelled" and is_prompt:
            interrupted.setdefault(event.actor, event)
    # A cancellation takes some turns of the loop to reach every task, so what began just then and
    # was cancelled at once is not new.
    new = [
        event
        for event in work
        if event.start_order > caller_exit.order and interrupted.get(event.actor) is not event
    ]
    own = [event for event in new if event.start_order < call.end_order]
    if caller_exit.how == "disconnected":
        # A server cancels nothing, so only a task that the framework cancelled had to stop.
        own = [event for event in own if event.actor in interrupted]
    # The call did not wait for a task that outlives it, such as a worker that serves every call.
    later = [event for event in own if event.actor in caller_exit.survivors]
    later += (event for event in new if event.start_order > call.end_order)
    own = [event for event in own if event.actor not in caller_exit.survivors]
    gave_way = is_interruption(call.raised)
    # A tool or a service that is used while the cancellation passes through may undo something.
    asks = [event for event in own if event.dependency == "model"]
    if continued := (asks if gave_way else own):
        return broken(continued[0], "it went on, and started {} at {}", "error")
    if own:
        return broken(own[0], "it started {} at {}, before it ended", "warning")
    if strays := [event for event in later if _job_of(event) not in _background_jobs(analysis)]:
        return broken(strays[0], "it ended, but started {} in the background at {}", "warning")
    # Nothing can stop a thread, and a tool is often best left to finish.
    for attempt in call.attempts:
        if _job_of(attempt) in _background_jobs(analysis):
            continue
        is_read = attempt.number in caller_exit.awaited
        if is_read and end_of(attempt).time > call.ended + analysis.tolerance:
            return broken(attempt, "it ended, but {} went on in a task of its own", "warning")
    return None


@cached
def _background_jobs(analysis: Analysis) -> set[Hashable]:
    """The work that outlives a healthy call too, and so is not done for the caller."""
    healthy = analysis.control.record
    ends = {call.number: call.end_order for call in analysis.control.calls}
    return {
        _job_of(event)
        for event in healthy.events
        if event.call in ends and end_of(event).order > ends[event.call]
    }


def _job_of(event: Event) -> Hashable:
    if isinstance(event, Attempt):
        return destination_of(event), event.site
    return event.target
