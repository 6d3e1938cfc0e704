"""Default rules on how the application behaves around its requests."""

from collections.abc import Iterator
from traceback import walk_tb
from typing import Any

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import end_of, stalls
from pytest_llmfault._checks.analysis.results import has_failed, http_status
from pytest_llmfault._checks.rules import Breach, Rule, describe_error, describe_failure, seconds
from pytest_llmfault._model.events import Call, Site
from pytest_llmfault._model.sources import source_of
from pytest_llmfault._wire import orphaned_tool_calls

NO_TIMEOUT = Rule(
    "no-timeout",
    "A request or a tool would have waited for ever.",
    "Give the client a timeout. Some frameworks switch the SDK's default off.",
)
UNEXPECTED_ERROR = Rule(
    "unexpected-error",
    "A call ended in an error that points to a bug, not to the provider.",
    "Mend the line that raised it. Under faults a reply's content may be None, its choices may be"
    " missing, and an SDK's exception may have no status_code.",
)
LOOP_BLOCKED = Rule(
    "loop-blocked",
    "A blocking sleep stopped the event loop, and every task on it.",
    "In async code use `await asyncio.sleep(...)`, the async client and async retry helpers.",
)
ORPHAN_TOOL_CALL = Rule(
    "orphan-tool-call",
    "A request holds a tool call without its result, which providers reject.",
    "Answer every tool call under its id, with an error message if the tool failed, or drop the"
    " assistant's turn from the conversation.",
)
STREAM_LEAKED = Rule(
    "stream-leaked",
    "A response was left open, and holds a connection.",
    "Read the stream in a `with` block, or close it in a `finally`.",
    "warning",
)
RULES = (NO_TIMEOUT, UNEXPECTED_ERROR, LOOP_BLOCKED, ORPHAN_TOOL_CALL, STREAM_LEAKED)


def check(analysis: Analysis) -> Iterator[Breach]:
    yield from _open_requests(analysis)
    yield from _endless_tools(analysis)
    yield from _orphans(analysis)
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


def blocked_loop(analysis: Analysis) -> tuple[str, ...]:
    """For the `unless` of a missed time limit: no timer fires while the loop is blocked."""
    return (LOOP_BLOCKED.id,) if analysis.record.blocked_loops else ()


def _open_requests(analysis: Analysis) -> Iterator[Breach]:
    for attempt in analysis.record.attempts:
        if attempt.endless and analysis.let_go(attempt) == end_of(attempt):
            waited = seconds(end_of(attempt).time - attempt.started)
            yield NO_TIMEOUT.broken(
                (attempt,),
                expected=f"a timeout that ends {describe_failure(attempt)}",
                observed=f"still waiting after {waited}, when the simulation reset the connection",
            )
        still_read = attempt.outcome == "pending" and (stalls(attempt) or attempt.status is None)
        if not attempt.closed and not still_read and analysis.call_of(attempt):
            yield STREAM_LEAKED.broken(
                (attempt,),
                expected=f"the response to #{attempt.number} is closed when its call ends",
                observed="it is still open",
            )


def _endless_tools(analysis: Analysis) -> Iterator[Breach]:
    for run in analysis.record.tool_runs:
        call = analysis.calls.get(run.call or 0)
        if not run.endless or run.end_order is None or run.ended is None:
            continue
        # One that was left hanging on a thread has been given up.
        attempts = call.attempts if call else analysis.record.attempts
        signs = [attempt.start_order for attempt in attempts if attempt.started > run.started]
        if min([*signs, call.end_order] if call else signs, default=0) > run.end_order:
            yield NO_TIMEOUT.broken(
                (),
                expected=f"a timeout that ends the tool {run.name}",
                observed=f"still waiting after {seconds(run.ended - run.started)}",
                call=run.call,
            )


def _orphans(analysis: Analysis) -> Iterator[Breach]:
    reported: set[str] = set()
    for leg in analysis.legs:
        # An orphan stays in the conversation, and so in every later request.
        if orphans := sorted(set(orphaned_tool_calls(leg.first.request)) - reported):
            reported.update(orphans)
            yield ORPHAN_TOOL_CALL.broken(
                (leg.first,),
                expected="a result for every tool call",
                observed=f"#{leg.first.number} has none for {', '.join(map(repr, orphans))}",
            )


def describe_ending(call: Call[Any]) -> str:
    """How a failed call ended."""
    if call.error is None:
        return f"call {call.number} answered with status {http_status(call.value)}"
    return f"call {call.number} raised {describe_error(call.error)}"


def _unexpected_error(call: Call[Any], analysis: Analysis) -> Iterator[Breach]:
    if not has_failed(call) or not isinstance(call.error, Exception | None):
        return
    if bug := _bug_in(call.error):
        if any(run.fault and run.error is bug for run in analysis.record.tool_runs):
            return  # the test injected it
        yield UNEXPECTED_ERROR.broken(
            call.attempts[-1:],
            expected="a result, or an exception that is raised on purpose",
            observed=f"call {call.number} raised {describe_error(bug)}",
            call=call,
            site=raised_at(bug),
        )
    elif call.end_order < analysis.first_trouble:
        yield UNEXPECTED_ERROR.broken(
            call.attempts[-1:],
            expected="a result, since no fault had fired",
            observed=describe_ending(call),
            call=call,
            site=raised_at(call.error) if call.error else None,
        )


def _bug_in(error: BaseException | None) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_bug_in, error.exceptions)), None)
    is_slip = isinstance(error, AttributeError | TypeError | LookupError | NameError)
    # A subclass of the application's own is raised on purpose.
    return error if is_slip and type(error).__module__ == "builtins" else None


def raised_at(error: BaseException) -> Site | None:
    """The innermost line of the traceback that is not in a library."""
    site = None
    for frame, line in walk_tb(error.__traceback__):
        file = source_of(frame.f_code.co_filename)
        if file and not file.startswith("<"):
            site = Site(file, line, frame.f_code.co_name)
    return site
