"""The traffic as a circuit breaker sees it."""

import pytest

from pytest_llmfault import faults
from pytest_llmfault._analysis.breakers import Settled, breaker_changes, find_events
from pytest_llmfault._model.targets import Target
from tests.analysis.histories import CLAUDE, DOWN, analyse, call, send, table, wait

FAIL, OK, BACKUP = send(DOWN), send(), send(to=CLAUDE)
STACKED = call(FAIL, send(DOWN, sdk_retry=1), wait(1), OK)
FAILED, PASSED = ["Passed", "failure"], ["Passed", "success"]

EVENTS = table(
    steps=([STACKED], "steps", PASSED),
    sdk_calls=([STACKED], "sdk_calls", FAILED + PASSED),
    attempts=([STACKED], "attempts", FAILED + FAILED + PASSED),
    callers_error=([call(send(faults.bad_request()))], "steps", ["Passed", "either"]),
    new_prompt_not_sent=([call(FAIL), call(prompt="new")], "steps", [*FAILED, "Refused"]),
    known_prompt_not_sent=([call(FAIL), call()], "steps", FAILED),
    diverted=([call(FAIL, BACKUP), call(BACKUP)], "steps", [*FAILED, "Refused"]),
)


@pytest.mark.parametrize(("events", "counts", "expected"), **EVENTS)
def test_events(events, counts, expected):
    found = find_events(analyse(*events), Target("openai"), counts, None)
    assert [e.tally if isinstance(e, Settled) else type(e).__name__ for e in found] == expected


OPENING = [call(FAIL), wait(1), call(prompt="refused"), wait(9)]
CHANGES = table(
    never_refuses=([call(FAIL), call(OK)], []),
    opens=(OPENING, [(0, "open")]),
    closes=([*OPENING, call(send(takes=1))], [(0, "open"), (10, "half-open"), (11, "closed")]),
    reopens=(
        [*OPENING, call(FAIL), call(prompt="again")],
        [(0, "open"), (10, "half-open"), (10, "open")],
    ),
)


@pytest.mark.parametrize(("events", "expected"), **CHANGES)
def test_changes(events, expected):
    assert [(change.at, change.state) for change in breaker_changes(analyse(*events))] == expected
