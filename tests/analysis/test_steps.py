"""Which attempts are retries, which are fallbacks, and which only look like them."""

import pytest

from pytest_llmfault import faults
from tests.analysis.histories import (
    CLAUDE,
    DOWN,
    analyse,
    call,
    numbers,
    send,
    table,
    together,
    wait,
)

FAIL, OK, PAUSE = send(DOWN), send(), wait(1)
BAD_KEY = send(faults.auth_error(), key_digest=1)


def at(time):
    return {"sent_at": time}


# Each step is a list of legs, and each leg a list of attempts.
STEPS = table(
    retry=([call(FAIL, PAUSE, OK)], [[[1, 2]]]),
    retry_at_once=([call(FAIL, OK)], [[[1, 2]]]),
    fallback=([call(FAIL, send(to=CLAUDE))], [[[1], [2]]]),
    fallback_with_its_own_system_prompt=(
        [call(FAIL, send(to=CLAUDE, system="Be brief"))],
        [[[1], [2]]],
    ),
    chain_retried_as_a_whole=([call(FAIL, send(DOWN, CLAUDE), PAUSE, OK)], [[[1, 3], [2]]]),
    second_opinion=([call(OK, send(to=CLAUDE))], [[[1]], [[2]]]),
    same_again_after_an_answer=([call(OK, OK)], [[[1]], [[2]]]),
    other_prompt=([call(FAIL, PAUSE, send(prompt="other"))], [[[1]], [[2]]]),
    other_call=([call(FAIL), PAUSE, call(OK)], [[[1]], [[2]]]),
    other_option=([call(FAIL, PAUSE, send(body={"max_tokens": 5}))], [[[1, 2]]]),
    new_timestamp=(
        [call(send(DOWN, body=at("10:00:00")), PAUSE, send(body=at("10:00:01")))],
        [[[1, 2]]],
    ),
    other_key_after_a_401=([call(BAD_KEY, send(key_digest=2))], [[[1]], [[2]]]),
    other_key_after_a_503=([call(FAIL, send(key_digest=2))], [[[1, 2]]]),
    other_thread_after_a_pause=([call(FAIL, PAUSE, send(actor=1))], [[[1, 2]]]),
    other_thread_at_once=([call(FAIL, send(actor=1))], [[[1]], [[2]]]),
    race=([call(together(send(DOWN, takes=1), send(to=CLAUDE, takes=2, actor=1)))], [[[1]], [[2]]]),
    no_call_and_a_pause=([FAIL, PAUSE, OK], [[[1, 2]]]),
    no_call_and_no_pause=([FAIL, OK], [[[1]], [[2]]]),
    no_call_but_the_sdk_says_so=([FAIL, send(sdk_retry=1)], [[[1, 2]]]),
)


@pytest.mark.parametrize(("events", "expected"), **STEPS)
def test_steps(events, expected):
    steps = analyse(*events).steps
    assert [[numbers(leg.attempts) for leg in step.sequences] for step in steps] == expected


WAITS = table(
    none=([OK], []),
    growing=([FAIL, wait(1), FAIL, wait(2), OK], [1, 2]),
    from_the_end_of_the_failure=([send(DOWN, takes=5), wait(1), OK], [1]),
    not_before_a_fallback=([FAIL, wait(3), send(to=CLAUDE)], []),
)


@pytest.mark.parametrize(("events", "expected"), **WAITS)
def test_waits(events, expected):
    assert analyse(call(*events)).waits == expected


BATCHES = table(
    plain_retry=(call(FAIL, OK), False),
    a_list_shows_nothing=(call(FAIL, OK, returns=[None, "a"]), False),
    asked_again_after_an_answer=(call(OK, FAIL, OK), True),
)


@pytest.mark.parametrize(("event", "in_doubt"), **BATCHES)
def test_a_resend_at_once_is_no_retry_in_what_may_be_a_batch(event, in_doubt):
    assert any(leg.resends for leg in analyse(event).sequences) is not in_doubt
