"""Default rules on how the application behaves around its requests."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import end_of, stalls, start_of
from pytest_llmfault._analysis.results import describe_status, has_failed, was_aborted
from pytest_llmfault._analysis.wording import (
    describe_error,
    describe_exit,
    describe_failure,
    seconds,
)
from pytest_llmfault._model.code import Raised
from pytest_llmfault._model.events import Attempt, Call, Event
from pytest_llmfault._model.findings import Cause, Finding
from pytest_llmfault._specs.rules import Rule, shown

NO_TIMEOUT = Rule(
    "no-timeout",
    "A request or a tool would have waited for ever.",
    "Give the client a timeout. Some frameworks switch the SDK's default off.",
    impact="high",
)
UNEXPECTED_ERROR = Rule(
    "unexpected-error",
    "A call ended in an error that points to a bug, not to the provider.",
    "Correct the line that raised it. Under faults a reply's content may be None, its choices may"
    " be missing, and an SDK's exception may have no status_code.",
    explained_by=(Cause("assertion-failed"),),
    impact="low",
    points_at="raise",
    may_be_sdk_default=True,
)
LOOP_BLOCKED = Rule(
    "loop-blocked",
    "A blocking sleep stopped the event loop, and every task on it.",
    "In async code use `await asyncio.sleep(...)`, the async client and async retry helpers.",
    points_at="blocking call",
)
STREAM_LEAKED = Rule(
    "stream-leaked",
    "A response was left open, and holds a connection.",
    "Read the stream in a `with` block, or close it in a `finally`.",
    "warning",
)
RULES = (NO_TIMEOUT, UNEXPECTED_ERROR, LOOP_BLOCKED, STREAM_LEAKED)
# An application that crashed on a bug, or never stopped waiting, could not retry or fall back.
NEVER_GOT_THERE = (
    Cause(UNEXPECTED_ERROR.id),
    Cause(NO_TIMEOUT.id),
    Cause("assertion-failed"),
    Cause("call-stuck"),
)
# No timer fires while the event loop is blocked, so a time limit is missed.
TIMERS_BLOCKED = Cause(LOOP_BLOCKED.id, "search")
_ENDS_OF_ITERATION = (StopIteration, StopAsyncIteration)


def check(analysis: Analysis) -> Iterator[Finding]:
    for event in analysis.record.events:
        yield from _endless_wait(event, analysis)
    for attempt in analysis.record.all_attempts:
        yield from _leaked_stream(attempt, analysis)
    for call in analysis.record.calls:
        yield from _unexpected_error(call, analysis)
    for block in analysis.record.blocked_loops:
        yield LOOP_BLOCKED.broken(
            (),
            expected="a wait that lets other tasks run",
            observed=f"a blocking sleep of {seconds(block.seconds)}, at {seconds(block.at)}",
            call=block.call,
            site=block.site,
        )


def loop_ran_freely(analysis: Analysis) -> tuple[Cause, ...]:
    """What a missed time limit can rule out if nothing blocked the event loop."""
    return () if analysis.record.blocked_loops else (TIMERS_BLOCKED,)


def _leaked_stream(attempt: Attempt, analysis: Analysis) -> Iterator[Finding]:
    call = analysis.call_of(attempt)
    if call is None or attempt.closed:
        return
    still_read = attempt.outcome == "pending" and (stalls(attempt) or attempt.status is None)
    if not still_read or (call.caller_exit and attempt.number in call.caller_exit.unread):
        yield STREAM_LEAKED.broken(
            (attempt,),
            expected=f"the response to #{attempt.number} is closed when its call ends",
            observed="it is still open",
        )


def _endless_wait(event: Event, analysis: Analysis) -> Iterator[Finding]:
    # If the application moved on while the event hung on a thread, it did give the event up.
    if not event.endless or event.ended is None or analysis.let_go(event) < end_of(event):
        return
    name, observed = event.label, f"still waiting after {seconds(event.ended - event.started)}"
    if isinstance(event, Attempt):
        name = describe_failure(event)
        observed += ", when the simulation reset the connection"
    yield NO_TIMEOUT.broken(
        shown(event), expected=f"a timeout that ends {name}", observed=observed, call=event.call
    )


def describe_ending(call: Call[Any]) -> str:
    """How a failed call ended."""
    if call.snapshot.exit_status is not None:
        return f"call {call.number} {describe_exit(call)}"
    if call.raised is None:
        return f"call {call.number} answered with {describe_status(call.snapshot)}"
    return f"call {call.number} raised {describe_error(call.raised)}"


def _unexpected_error(call: Call[Any], analysis: Analysis) -> Iterator[Finding]:
    # Cleaning up after a caller that left may run into a bug as well.
    if not has_failed(call) or (
        was_aborted(call) and not (call.caller_exit and bug_in(call.raised))
    ):
        return
    error = call.raised
    if bug := bug_in(error):
        if any(
            run.fault and run.raised and run.raised.identity == bug.identity
            for run in analysis.record.tool_runs
        ):
            return  # the test injected it
        error, expected = bug, "a result, or an exception that is raised on purpose"
    elif call.end_order < analysis.first_trouble and not _is_turned_away(call):
        expected = "a result, since no fault had fired"
    else:
        return
    met = sorted([*call.attempts[-1:], *analysis.service_failures(call)], key=start_of)
    yield UNEXPECTED_ERROR.broken(
        met[-1:],
        expected=expected,
        observed=describe_ending(replace(call, raised=error)),
        call=call,
        site=error.site if error else None,
        impact=None if analysis.troubles else "high",  # Healthy calls fail, as when they overlap.
        error=error.name if error else "",
    )


def _is_turned_away(call: Call[Any]) -> bool:
    """A service may refuse a later request on purpose, as a duplicate or as one too many."""
    return call.number > 1 and not call.raised and 400 <= (call.snapshot.status or 0) < 500


def bug_in(error: Raised | None) -> Raised | None:
    """The exception, or one inside it, if that points to a mistake in the code."""
    if error is None:
        return None
    if error.members:
        return next(filter(None, map(bug_in, error.members)), None)
    cause = error.cause
    if error.classes[0] == "builtins.RuntimeError" and cause and cause.is_a(*_ENDS_OF_ITERATION):
        # Python wraps one that leaves a generator or a coroutine, and so does a careful `except`.
        return bug_in(cause) if error.message.endswith(f" raised {cause.name}") else None
    if error.is_a(*_ENDS_OF_ITERATION) and error.origin_module == "unittest.mock":
        return None  # The test's own mock has run out of side effects.
    is_mistake = error.is_a(AttributeError, TypeError, LookupError, NameError, *_ENDS_OF_ITERATION)
    # An exception class that the application defines is raised on purpose.
    return error if is_mistake and error.is_built_in else None
