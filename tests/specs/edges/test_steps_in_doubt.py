"""A request that follows a bad one is held against the application only if it is surely a retry."""

import time
from contextlib import suppress

import openai
import pytest

from pytest_llmfault import faults
from pytest_llmfault.specs import Backoff, Retry
from tests.specs.apps import chain, claude, create, gpt, retrying, sdk_retrying, sorry, user
from tests.specs.edges.support import (
    DOWN,
    UNSEEN,
    asking,
    cancelled_after,
    cases,
    in_turn,
    judged,
    on_a_thread,
    together,
    verdict,
)

RETRIED = ["permanent-retried"]
BAD = faults.bad_request(times=None)
ONCE = chain(gpt, sorry)


@pytest.fixture(autouse=True)
def _later(llmfault):
    time.sleep(1000)


def with_system(text, ask=gpt):
    return lambda prompt: ask([{"role": "system", "content": text}, *user(prompt)])


@cases(
    ("app", "rules"),
    {
        "at once, in one call": (in_turn(gpt, gpt), RETRIED),
        "with another system prompt": (in_turn(with_system("a"), 1, with_system("b")), []),
        "back to the first one": (
            in_turn(with_system("a"), 1, with_system("b"), 1, with_system("a")),
            RETRIED,
        ),
        "on a new thread, after a pause": (in_turn(on_a_thread(gpt), 1, on_a_thread(gpt)), RETRIED),
        "on a new thread, at once": (together(gpt, in_turn(1e-5, gpt)), []),
        "whatever the result's length": (lambda p: [in_turn(gpt, 1, gpt)(p), "b"], RETRIED),
    },
)
def test_the_same_request_again(llmfault, app, rules):
    assert judged(llmfault, app, [BAD]) == rules


@pytest.mark.parametrize(("prompts", "rules"), [(["a", "a"], []), (["a", "b"], RETRIED)])
def test_a_repeated_argument_is_a_batch(llmfault, prompts, rules):
    llmfault.inject(BAD)
    llmfault.run(lambda prompts: in_turn(gpt, 1, gpt)(prompts[0]), prompts=prompts)
    assert verdict(llmfault) == rules


@pytest.mark.parametrize(
    ("second", "rules"), [(gpt, []), (asking("other"), RETRIED)], ids=["votes", "two questions"]
)
def test_a_function_that_was_seen_to_vote_is_a_batch(llmfault, second, rules):
    def ask(prompt):
        return in_turn(gpt, second if prompt == "healthy" else gpt)(prompt)

    llmfault.run(ask, "healthy")
    assert judged(llmfault, ask, [BAD]) == rules


def test_a_retry_that_worked_is_no_vote(llmfault):
    assert judged(llmfault, in_turn(gpt, gpt), ["bad_request"]) == RETRIED


def test_a_request_after_an_answer_begins_a_new_step(llmfault):
    llmfault.inject(faults.unavailable(), target="openai")
    llmfault.run(in_turn(gpt, claude, 5, gpt), "hi")
    assert llmfault.history.waits == []


def test_a_batch_is_held_to_the_sdks_retries(llmfault):
    llmfault.inject(faults.quota_exhausted())
    llmfault.run(lambda prompts: in_turn(sdk_retrying, gpt)("a"), ["a", "a"])
    assert verdict(llmfault) == ["sdk-retried-permanent"]


def test_a_batch_cannot_show_too_many_or_too_few(llmfault):
    llmfault.inject(DOWN)
    llmfault.run(lambda prompts: in_turn(*[gpt, 1] * 11)("a"), ["a", "a"])
    assert verdict(llmfault) == []
    assert verdict(llmfault, Retry(2)) == []
    assert verdict(llmfault, Retry(20)) == []


@pytest.mark.parametrize(
    ("status", "waits"), [(401, []), (402, []), (403, []), (404, []), (429, []), (400, [1])]
)
def test_another_key_is_no_retry_if_the_key_may_be_to_blame(llmfault, status, waits):
    llmfault.inject(faults.http(status))
    llmfault.run(in_turn(gpt, 1, lambda prompt: gpt(prompt, api_key="another dummy")), "hi")
    assert llmfault.history.waits == waits


def test_a_task_that_goes_on_by_itself_is_not_retried_by_another(llmfault):
    llmfault.inject(faults.unavailable(times=2))
    llmfault.run(together(in_turn(gpt, 5, gpt), in_turn(1, gpt, 7, gpt)), "hi")
    assert llmfault.history.waits == [5, 7]


def test_a_slow_request_is_not_retried_by_one_that_began_with_it(llmfault):
    llmfault.outage("hang")
    llmfault.run(together(gpt, gpt), "hi")
    assert verdict(llmfault, Retry(1)) == []


def test_a_retry_at_once_after_a_cancellation_is_one(llmfault):
    llmfault.inject("hang")
    llmfault.run(in_turn(cancelled_after(5), cancelled_after(5)), "hi")
    assert llmfault.history.waits == [0]


def test_the_wait_after_a_request_that_was_left_behind_is_unknown(llmfault):
    llmfault.inject("hang")
    llmfault.run(in_turn(on_a_thread(gpt, 5), 1, gpt), "hi")
    assert llmfault.history.waits == []
    assert verdict(llmfault, Retry(1)) == ["retry-too-many-attempts"]


def test_without_run_two_calls_with_a_pause_may_be_two_steps(llmfault):
    llmfault.inject(BAD)
    ONCE("hi")
    time.sleep(1)
    ONCE("hi")
    assert verdict(llmfault) == []


def test_without_run_one_call_is_one_step(llmfault):
    llmfault.inject(BAD)
    in_turn(gpt, gpt)("hi")
    assert verdict(llmfault) == RETRIED


@pytest.mark.parametrize(("pause", "rules"), [(0, []), (1, RETRIED)])
def test_where_the_test_calls_the_sdk_only_a_pause_makes_a_retry(llmfault, pause, rules):
    llmfault.inject(BAD)
    send = openai.OpenAI(max_retries=0).chat.completions.create
    for _ in range(2):
        with suppress(openai.APIError):
            send(model="gpt-4o", messages=user("hi"))
        time.sleep(pause)
    assert verdict(llmfault) == rules


def test_one_tasks_error_may_have_ended_anothers_retries(llmfault):
    def ask(prompt):
        in_turn(on_a_thread(asking("other")))(prompt)
        return retrying(gpt)(prompt)

    assert judged(llmfault, ask, ["unavailable", "auth_error"], Retry(3)) == UNSEEN


def test_the_same_tasks_error_has_not(llmfault):
    def ask(prompt):
        in_turn(asking("other"))(prompt)
        return retrying(gpt)(prompt)

    assert judged(llmfault, ask, ["unavailable", "auth_error"], Retry(3)) == ["retry-missing"]


def test_a_crash_ends_the_retries(llmfault):
    app = in_turn(gpt, asking("other"))
    assert judged(llmfault, app, ["unavailable", "crash"], Retry(3)) == UNSEEN


def test_a_call_that_is_still_running_may_yet_retry(llmfault):
    llmfault.inject("unavailable")
    call = llmfault.run(lambda: ONCE("hi") and verdict(llmfault, Retry(3)))
    assert call.result() == UNSEEN


def test_a_healthy_reply_that_was_too_slow_may_be_retried(llmfault):
    llmfault.simulate(latency=9)
    llmfault.run(in_turn(cancelled_after(5), 1, cancelled_after(20)), "hi")
    assert llmfault.history.waits == [1]


@pytest.mark.parametrize("script", [[], [faults.latency(2)], ["max_tokens"]])
def test_a_stream_that_its_reader_closed_has_not_failed(llmfault, script):
    def peek(prompt):
        with create(prompt, stream=True) as stream:
            next(stream)
            time.sleep(1)

    llmfault.inject(*script)
    llmfault.run(in_turn(peek, 1, peek), "hi")
    assert llmfault.history.waits == []


def test_a_slow_call_serves_as_a_control(llmfault):
    app = in_turn(gpt, gpt)
    llmfault.inject(faults.latency(1))
    llmfault.run(app, "slow")
    assert judged(llmfault, app, [BAD]) == []


def test_a_task_that_is_seen_to_ask_twice_does_not_make_a_batch_of_another(llmfault):
    llmfault.inject("ok", "ok", BAD)
    llmfault.run(together(in_turn(gpt, gpt), in_turn(5, gpt, gpt)), "hi")
    assert verdict(llmfault) == RETRIED


def test_another_tasks_request_does_not_come_between_a_failure_and_its_retry(llmfault):
    llmfault.outage(target="anthropic")
    llmfault.inject("unavailable")
    llmfault.run(together(in_turn(gpt, 9, gpt), in_turn(1, claude)), "hi")
    spec = Retry(2, backoff=Backoff(1), target="openai")
    assert verdict(llmfault, spec) == ["retry-wait-too-long"]


def test_a_changed_request_may_be_a_retry_so_none_is_missing(llmfault):
    app = in_turn(with_system("a"), 1, with_system("b"))
    assert judged(llmfault, app, [DOWN], Retry(2)) == UNSEEN


def test_a_target_that_is_asked_after_a_retry_worked_is_no_fallback(llmfault):
    llmfault.inject("unavailable")
    llmfault.run(in_turn(retrying(gpt), claude), "hi")
    assert llmfault.history.metrics().fallback_rate == 0
