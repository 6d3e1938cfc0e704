"""What a breaker counts, when it must probe, and what it excuses."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

import pybreaker
import pytest

from pytest_llmfault.specs import Breaker, Fallback, Retry
from tests.specs.apps import (
    ERRORS,
    async_gpt,
    chain,
    claude,
    gpt,
    mini,
    retrying,
    sdk_retrying,
    sorry,
)
from tests.specs.edges.support import UNSEEN, asking, cases, embed, in_turn, on_a_thread, verdict

SPEC = Breaker("openai", fail_max=2, reset_timeout=60)
CHAIN = Fallback("openai", "anthropic")
EARLY, LATE = ["breaker-opened-early"], ["breaker-opened-late"]
PROBED, NO_PROBE = ["breaker-probed-early"], ["breaker-probe-missing"]
FAULTS = {
    "F": "unavailable",
    "A": "auth_error",
    "B": "bad_request",
    "O": "context_overflow",
    "E": "empty_reply",
    "H": "hang",
}


def guarded(ask=gpt, **changes):
    return pybreaker.CircuitBreaker(**{"fail_max": 2, "reset_timeout": 60, **changes})(ask)


def drive(llmfault, app, story, target="openai", run=True):
    """A number is a wait, S is a healthy call, and another letter a call that meets that fault."""
    for move in story.split():
        if not move.isalpha():
            time.sleep(float(move))
            continue
        if move != "S":
            llmfault.outage(FAULTS[move], target=target)
        prompt = f"question {len(llmfault.history.calls)} {len(llmfault.history.attempts)}"
        if run:
            llmfault.run(app, prompt)
        else:
            app(prompt)
        llmfault.heal()


@cases(
    ("changes", "story", "rules"),
    {
        "a probe on time": ({"reset_timeout": 59.9995}, "F F F 59.9996 S", []),
        "one that is early": ({"reset_timeout": 59}, "F F F 59.99 S", PROBED),
        "a refusal on time": ({"reset_timeout": 61}, "F F 60 F", []),
        "one that is late": ({"reset_timeout": 61}, "F F 60.01 F", NO_PROBE),
        "unseen, and past half the timeout": ({"reset_timeout": 1}, "F F 31 S", PROBED),
        "unseen, and sooner": ({"fail_max": 9}, "F F 30 S", LATE),
        "seen open, however soon": ({"reset_timeout": 1}, "F F F 2 S", PROBED),
        "a success resets the count": ({}, "F S F S F F F", []),
        "a bad key may count": ({}, "A A S", []),
        "or reset it": ({"exclude": [lambda error: error.status_code == 401]}, "F A F F F", []),
        "an overflow should not": ({}, "O O S", ["breaker-counts-caller-error"]),
        "nor one among real failures": ({}, "B F S", ["breaker-counts-caller-error"]),
        "a bad reply may reset the count": ({}, "F E F F F", []),
    },
)
def test_the_count_and_the_timer(llmfault, changes, story, rules):
    drive(llmfault, chain(guarded(lambda p: gpt(p) or "No.", **changes), claude), story)
    assert verdict(llmfault, SPEC) == rules


def test_two_failures_after_it_closed_are_an_early_opening(llmfault):
    breaker = pybreaker.CircuitBreaker(fail_max=3, reset_timeout=60)
    app = chain(breaker(gpt), claude)
    drive(llmfault, app, "F F F F 60 S")
    breaker.fail_max = 2
    drive(llmfault, app, "F F F")
    assert verdict(llmfault, replace(SPEC, fail_max=3)) == EARLY


def test_on_chooses_what_must_count(llmfault):
    drive(llmfault, chain(gpt, claude), "A A A")
    assert verdict(llmfault, SPEC) == UNSEEN
    assert verdict(llmfault, replace(SPEC, on="auth_error")) == LATE


@pytest.mark.parametrize(
    ("counts", "rules"), [("steps", []), ("sdk_calls", []), ("attempts", LATE)]
)
def test_the_sdks_retries_count_only_as_attempts(llmfault, counts, rules):
    drive(llmfault, chain(guarded(sdk_retrying), claude), "F F F")
    assert verdict(llmfault, replace(SPEC, counts=counts)) == rules


def test_asking_again_after_a_bad_reply_may_lie_outside_the_breaker(llmfault):
    def checked(prompt):
        if not (reply := gpt(prompt)):
            raise TimeoutError
        return reply

    once = guarded(checked)
    drive(llmfault, chain(once, in_turn(1, once), claude), "E E")
    assert verdict(llmfault, SPEC) == []


def test_a_request_left_on_a_thread_may_count_at_once(llmfault):
    drive(llmfault, chain(guarded(on_a_thread(gpt, 5)), claude), "H H H 60 S")
    assert verdict(llmfault, SPEC, CHAIN) == []


def test_a_request_after_its_call_has_ended_is_no_probe(llmfault):
    drive(llmfault, chain(guarded(), claude), "F F F")
    drive(llmfault, in_turn(on_a_thread(in_turn(5, gpt), 1)), "S 10")
    assert verdict(llmfault, SPEC) == []


def test_a_call_may_have_been_let_through_before_the_breaker_opened(llmfault):
    failures = []

    def ask(prompt):
        if len(failures) >= 2:
            return claude(prompt)
        time.sleep(10)
        return chain(gpt, lambda prompt: failures.append(prompt) or claude(prompt))(prompt)

    llmfault.outage(target="openai")
    llmfault.load(ask, clients=3, ramp=3)
    llmfault.run(ask, "one more")
    assert verdict(llmfault, SPEC) == []


def test_but_not_for_its_later_requests(llmfault):
    llmfault.outage(target="openai")
    llmfault.run(in_turn(gpt, asking("two"), asking("three")), "one")
    assert verdict(llmfault, SPEC) == LATE


@pytest.mark.parametrize(("fail_max", "rules"), [(1, EARLY), (2, []), (3, LATE)])
def test_without_run_the_fallback_shows_a_refusal(llmfault, fail_max, rules):
    drive(llmfault, chain(guarded(fail_max=fail_max), claude), "F F F", run=False)
    assert verdict(llmfault, SPEC) == rules


@pytest.mark.parametrize(("fail_max", "rules"), [(1, EARLY), (2, []), (3, LATE)])
def test_a_breaker_on_the_second_target(llmfault, fail_max, rules):
    app = chain(gpt, guarded(claude, fail_max=fail_max), sorry)
    drive(llmfault, app, "F S F F", target=None)
    assert verdict(llmfault, replace(SPEC, target="anthropic")) == rules


@pytest.mark.parametrize(("fault", "rules"), [("B", UNSEEN), ("F", EARLY)])
def test_a_call_that_need_not_fall_back_was_not_refused(llmfault, fault, rules):
    second = guarded(claude, fail_max=1)
    app = chain(retrying(gpt, [], when=bool), second, sorry)
    drive(llmfault, app, f"F {fault}", target=None)
    assert verdict(llmfault, replace(SPEC, target="anthropic")) == rules


def test_a_fault_that_was_seen_to_lead_to_the_target_must_again(llmfault):
    app = chain(gpt, guarded(claude, fail_max=1), sorry)
    drive(llmfault, app, "A A", target=None)
    assert verdict(llmfault, replace(SPEC, target="anthropic", on="auth_error")) == EARLY


def test_another_function_is_not_refused_by_it(llmfault):
    drive(llmfault, chain(gpt, sorry), "F")
    drive(llmfault, claude, "S")
    assert verdict(llmfault, SPEC) == UNSEEN


def test_calls_that_show_nothing_do_not_hide_a_later_refusal(llmfault):
    app = chain(guarded(fail_max=1), sorry)
    llmfault.outage()
    for prompt in "one", "one", "two":
        llmfault.run(app, prompt)
    assert verdict(llmfault, SPEC) == EARLY


def test_a_refusal_before_any_failure_has_another_reason(llmfault):
    app = guarded()
    for prompt in "short", "a prompt that is too long to send", "brief":
        llmfault.run(lambda p: app(p) if len(p) < 9 else sorry(p), prompt)
    assert verdict(llmfault, SPEC) == UNSEEN


def test_a_refusal_cannot_be_placed_while_a_request_is_under_way(llmfault):
    def one_at_a_time(prompt):
        return sorry(prompt) if "client 2" in prompt else gpt(prompt)

    drive(llmfault, one_at_a_time, "F")
    llmfault.simulate(latency=5)
    llmfault.load(one_at_a_time, clients=2, ramp=2)
    assert verdict(llmfault, SPEC) == UNSEEN


@cases(
    ("app", "counts", "rules"),
    {
        "inside the retries it ends them": (lambda: retrying(guarded()), "sdk_calls", []),
        "outside them it cannot": (
            lambda: guarded(retrying(gpt, [1])),
            "steps",
            ["retry-too-few-attempts"] * 2,
        ),
    },
)
def test_which_retries_an_opening_excuses(llmfault, app, counts, rules):
    drive(llmfault, chain(app(), claude), "F F F")
    assert verdict(llmfault, replace(SPEC, counts=counts), Retry(3)) == rules


def test_a_probe_may_have_a_single_try(llmfault):
    breaker = pybreaker.CircuitBreaker(fail_max=2, reset_timeout=60)
    ask = breaker(lambda p: (retrying(gpt) if breaker.current_state == "closed" else gpt)(p))
    drive(llmfault, chain(ask, claude), "F F F 60 F")
    assert verdict(llmfault, SPEC, Retry(3)) == []


def test_it_excuses_no_skip_once_it_has_closed(llmfault):
    drive(llmfault, chain(guarded(), claude), "F F F 60 S S")
    drive(llmfault, claude, "S")
    assert verdict(llmfault, SPEC, CHAIN) == ["fallback-skipped-target"]


def test_nor_one_from_before_it_went_wrong(llmfault):
    drive(llmfault, claude, "S")
    drive(llmfault, chain(guarded(fail_max=1), claude), "F F")
    assert verdict(llmfault, SPEC, CHAIN) == [*EARLY, "fallback-skipped-target"]


def test_nor_a_skip_of_a_provider_that_has_not_failed(llmfault):
    drive(llmfault, chain(guarded(), sorry), "F F F")
    assert verdict(llmfault, SPEC, CHAIN) == ["fallback-missing"] * 3


def test_it_excuses_each_model_of_its_provider(llmfault):
    breaker = pybreaker.CircuitBreaker(fail_max=2, reset_timeout=60)
    drive(llmfault, chain(breaker(gpt), breaker(mini), claude), "F F")
    models = Fallback("openai/gpt-4o", "openai/gpt-4o-mini", "anthropic")
    assert verdict(llmfault, SPEC, models) == []


def test_even_one_that_was_never_reached(llmfault):
    breaker = pybreaker.CircuitBreaker(fail_max=1, reset_timeout=60)
    drive(llmfault, chain(breaker(gpt), breaker(mini), claude), "F F")
    models = Fallback("openai/gpt-4o", "openai/gpt-4o-mini", "anthropic")
    assert verdict(llmfault, replace(SPEC, fail_max=1), models) == []


def test_a_breaker_on_one_model_excuses_no_other(llmfault):
    drive(llmfault, chain(guarded(fail_max=1), claude), "F F", target="openai/gpt-4o")
    spec = replace(SPEC, target="openai/gpt-4o", fail_max=1)
    models = Fallback("openai/gpt-4o", "openai/gpt-4o-mini", "anthropic")
    assert verdict(llmfault, spec, models) == ["fallback-skipped-target"] * 2


@cases(
    ("app", "prompt"),
    {
        "another function": (lambda ask: sorry, "new"),
        "a prompt that a cache may know": (lambda ask: ask, "question 0 0"),
    },
)
def test_which_idle_calls_owe_no_fallback(llmfault, app, prompt):
    guard, seen = chain(guarded(), claude), set()

    def ask(prompt):
        return sorry(prompt) if prompt in seen else seen.add(prompt) or guard(prompt)

    drive(llmfault, ask, "F F F")
    llmfault.run(app(ask), prompt)
    assert verdict(llmfault, SPEC, CHAIN) == []


def test_three_probes_must_succeed(llmfault):
    drive(llmfault, chain(guarded(success_threshold=3), claude), "F F F 60 S S F F")
    assert verdict(llmfault, replace(SPEC, success_threshold=3)) == []


def test_a_refusal_comes_after_the_targets_before_it_have_failed(llmfault):
    app = chain(gpt, guarded(claude, reset_timeout=99), sorry)
    drive(llmfault, app, "F F 50 H", target=None)
    assert verdict(llmfault, replace(SPEC, target="anthropic")) == NO_PROBE


@pytest.mark.parametrize(("other", "fault"), [(embed, "ok"), (mini, "unavailable")])
def test_a_look_up_or_a_failed_first_step_is_no_refusal(llmfault, other, fault):
    def ask(prompt):
        return chain(gpt if prompt == "first" else other, sorry)(prompt)

    llmfault.inject("unavailable", fault)
    for prompt in "first", "second":
        llmfault.run(ask, prompt)
    assert verdict(llmfault, replace(SPEC, target="openai/gpt-4o")) == UNSEEN


def test_a_batch_cannot_show_that_it_opened_late(llmfault):
    llmfault.outage()
    llmfault.run(lambda prompts: in_turn(gpt, gpt, gpt)(prompts[0]), ["a", "a", "a"])
    assert verdict(llmfault, SPEC) == UNSEEN
    assert verdict(llmfault, replace(SPEC, counts="attempts")) == LATE


@pytest.mark.parametrize(("story", "rules"), [("F F", []), ("F F F", ["fallback-missing"])])
def test_a_provider_is_excused_until_it_is_seen_to_have_no_breaker(llmfault, story, rules):
    guard = guarded()
    drive(llmfault, chain(guard, claude, sorry), story, target=None)
    drive(llmfault, chain(guard, sorry), "F", target=None)
    assert verdict(llmfault, SPEC, CHAIN) == rules


@pytest.mark.parametrize(("other", "fault"), [(embed, "ok"), (mini, "unavailable")])
def test_a_refusal_is_found_after_a_call_that_began_elsewhere(llmfault, other, fault):
    guard = guarded(fail_max=1)

    def ask(prompt):
        return chain(other if prompt == "second" else guard, sorry)(prompt)

    llmfault.inject("unavailable", fault)
    for prompt in "first", "second", "third":
        llmfault.run(ask, prompt)
    assert verdict(llmfault, replace(SPEC, target="openai/gpt-4o")) == EARLY


@pytest.mark.parametrize(("ending", "rules"), [([], EARLY), ([sorry], UNSEEN)])
def test_a_call_with_no_arguments_was_refused_only_if_it_failed(llmfault, ending, rules):
    app = chain(guarded(fail_max=1), *ending)
    llmfault.outage()
    for _ in range(2):
        llmfault.run(lambda: app("hi"))
    assert verdict(llmfault, SPEC) == rules


@cases(("leaves", "rules"), {"the caller leaves": (True, []), "it stays": (False, LATE)})
def test_a_call_that_is_cancelled_between_retries_need_not_count(llmfault, leaves, rules):
    async def ask(prompt):
        with suppress(*ERRORS):
            return await async_gpt(prompt)
        await asyncio.sleep(2)
        return await async_gpt(prompt)

    llmfault.outage("unavailable")
    llmfault.run(ask, "one")
    if leaves:
        llmfault.cancel(1)
    llmfault.run(ask, "two")
    llmfault.run(ask, "three")
    assert verdict(llmfault, SPEC) == (rules or UNSEEN)
