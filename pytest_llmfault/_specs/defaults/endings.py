"""Default rules on calls that never end, or that end in one of the test's own assertions."""

import re
from collections.abc import Iterator
from math import inf

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.wording import count, describe_error, describe_trouble
from pytest_llmfault._model.code import Definition, Raised, Site
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.events import Attempt, Halt
from pytest_llmfault._model.findings import Cause, Finding
from pytest_llmfault._specs.defaults import retries
from pytest_llmfault._specs.rules import Rule, shown

_MOST_FRAMES = 4
# A loop that sends one request over and over breaks one of these.
_TOO_MANY_RETRIES = (
    *(retries.RETRY_STORM.id, retries.PERMANENT_RETRIED.id, "retry-permanent-fault"),
    *("retry-too-many-attempts", "retry-multiplied-by-sdk", "tools-too-many-attempts"),
)

CALL_STUCK = Rule(
    "call-stuck",
    "A call can never end: it is in a deadlock, or in a wait that nothing will wake.",
    "Release locks and permits in a `finally`, and have a worker that fails tell whoever waits for"
    " it. Give each wait a timeout.",
    impact="high",
)
ENDLESS_LOOP = Rule(
    "endless-loop",
    "A call kept making new requests, past any sensible limit.",
    "Limit the turns of a tool loop, and the rounds of fixing a request and sending it again.",
    explained_by=tuple(map(Cause, _TOO_MANY_RETRIES)),
    points_at="turn loop",
)
ASSERTION_FAILED = Rule(
    "assertion-failed",
    "An assertion in the test's own code failed.",
    "Correct the application, or the assertion if it does not hold under faults.",
    impact="high",
)
RULES = (CALL_STUCK, ENDLESS_LOOP, ASSERTION_FAILED)


def check(analysis: Analysis) -> Iterator[Finding]:
    record = analysis.record
    if (halt := record.halt) and halt.reason == "stuck":
        yield _stuck(halt, analysis)
    elif halt and analysis.trouble_before(halt.order):  # Otherwise our replies kept it going.
        yield _endless(halt, analysis)
    failed: list[tuple[Raised | None, int | None, float]] = [
        *(
            (call.raised, call.number, call.end_order)
            for call in record.calls
            if _is_a_failed_test(call.raised, call.definition)
        ),
        *(
            (run.raised, run.call, run.start_order)
            for run in record.tool_runs
            if _is_a_failed_test(run.raised)
        ),
        (record.failed_assertion, None, inf),
    ]
    for error, call, order in failed:
        if error and (site := error.site):
            cause = analysis.trouble_before(order)
            after = f"after {describe_trouble(cause)}, " if cause else ""
            yield ASSERTION_FAILED.broken(
                shown(cause),
                expected="every assertion holds",
                observed=f"{after}it raised {describe_error(error)}",
                call=call,
                site=site,
            )


def _is_a_failed_test(error: Raised | None, called: Definition | None = None) -> bool:
    """Whether the error is an assertion of the test's.

    An application or a library may well use `assert` to reject a bad reply. Where pytest has not
    marked the test's code, that code is the function which the test had us call. If that function
    is a closure, the test's code also includes the rest of its file.
    """
    if not error or not error.is_a(AssertionError) or error.is_a(HarnessError):
        return False
    if error.origin_role == "test":
        return True
    raised_in = error.origin
    if called is None or raised_in is None or called.file != raised_in.file:
        return False
    return called == raised_in or "<locals>" in called.qualname


def _stuck(halt: Halt, analysis: Analysis) -> Finding:
    cause = analysis.trouble_before(halt.order)
    calls = (
        call for call in analysis.record.calls if call.start_order < halt.order < call.end_order
    )
    stacks = list(dict.fromkeys(filter(None, halt.stacks)))
    waits = [
        " > ".join(f"{_file_name(s)}:{s.line} in {s.function}" for s in stack[-_MOST_FRAMES:])
        for stack in stacks[:_MOST_FRAMES]
    ]
    after = f"after {describe_trouble(cause)}, " if cause else ""
    return CALL_STUCK.broken(
        shown(cause),
        expected="the call ends",
        observed=f"{after}it waits at {', and at '.join(waits) or 'no line of the application'}",
        call=next(calls, None),
        site=stacks[0][-1] if stacks else None,
    )


def _endless(halt: Halt, analysis: Analysis) -> Finding:
    last = analysis.trouble_before(halt.order)
    assert last
    events = (
        analysis.record.all_attempts if isinstance(last, Attempt) else analysis.record.tool_runs
    )
    made = sum(event.call == last.call and event.start_order < halt.order for event in events)
    what = count(made, "request" if isinstance(last, Attempt) else "tool run")
    return ENDLESS_LOOP.broken(
        shown(last),
        expected=f"an end to the loop that {describe_trouble(last)} keeps going",
        observed=f"it was stopped after {what}",
        call=last.call,
    )


def _file_name(site: Site) -> str:
    return re.split(r"[/\\]", site.file)[-1]
