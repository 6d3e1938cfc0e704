"""Which tier a result may claim, and when the cache owes an answer."""

import time
from typing import NamedTuple

import pybreaker
import pytest

from pytest_llmfault import faults
from pytest_llmfault.specs import Breaker, Degradation
from tests.specs.apps import chain, gpt, mini, sorry
from tests.specs.edges.support import (
    UNSEEN,
    asking,
    cases,
    in_turn,
    judged,
    on_a_thread,
    together,
    verdict,
)

ALL = "full", "reduced", "cached", "partial", "static"
MINI = "openai/gpt-4o-mini"
RAISED, MISSED = ["degradation-raised"], ["degradation-cache-missed"]
UNTRUE, DISCARDED = ["degradation-wrong-tier"], ["degradation-reply-discarded"]
CACHING = Degradation("full", "cached", "static")
FORGETFUL = chain(gpt, sorry)


@pytest.fixture(autouse=True)
def _later(llmfault):
    time.sleep(1000)


class Answer(NamedTuple):
    text: str
    tier: str


def claims(*tiers, **options):
    return Degradation(*tiers or ALL, tier=lambda answer: answer.tier, **options)


def claiming(tier, ask):
    return lambda prompt: Answer(ask(prompt), tier)


def true_claims(llmfault, **options):
    """The tiers that the last call could have claimed, given that any earlier one was full."""
    last = llmfault.history.calls[-1].result()

    def spec(tier):
        return Degradation(*ALL, tier=lambda value: tier if value is last else "full", **options)

    return {tier for tier in ALL if verdict(llmfault, spec(tier)) in ([], UNSEEN)}


@cases(
    ("app", "script", "tiers"),
    {
        "the first model": (gpt, [], {"full", "partial"}),
        "the lesser model": (chain(gpt, mini), ["unavailable"], {"reduced", "partial"}),
        "a fragment": (gpt, ["max_tokens"], {"partial"}),
        "no reply": (FORGETFUL, ["unavailable"], {"cached", "static"}),
        "an empty reply": (lambda p: gpt(p) or "No.", ["empty_reply"], {"cached", "static"}),
        "words for a fragment": (
            lambda p: gpt(p) and "No.",
            ["max_tokens"],
            {"cached", "partial", "static"},
        ),
        "a rewritten reply": (lambda p: gpt(p) and "Yes.", [], {"full", "partial"}),
        "both models, and nothing amiss": (
            in_turn(asking("route", mini), gpt),
            [],
            {"full", "partial"},
        ),
        "both models, and a failure": (
            in_turn(asking("plan", chain(gpt, mini)), gpt),
            ["unavailable"],
            {"full", "reduced", "partial"},
        ),
    },
)
def test_true_claims(llmfault, app, script, tiers):
    llmfault.inject(*script)
    llmfault.run(app, "hi")
    assert true_claims(llmfault, reduced=MINI) == tiers


def test_without_reduced_any_whole_reply_may_be_either(llmfault):
    llmfault.run(gpt, "hi")
    assert true_claims(llmfault) == {"full", "reduced", "partial"}


@cases(
    ("again", "tiers"),
    {
        "in front of the provider": (lambda reply: lambda p: [reply], {"full", "cached"}),
        "behind it": (lambda reply: chain(gpt, lambda p: [reply]), {"cached"}),
        "rewritten": (lambda reply: lambda p: ["Yes."], {"full", "reduced", "cached", "static"}),
    },
)
def test_true_claims_of_a_cache(llmfault, again, tiers):
    reply = llmfault.run(gpt, "hi").result()
    llmfault.outage()
    llmfault.run(again(reply), "hi")
    llmfault.heal()
    assert true_claims(llmfault, reduced=MINI) == tiers


@pytest.mark.parametrize(("cache", "rules"), [("exact", UNTRUE), ("similar", [])])
def test_what_another_prompt_got_without_a_reply_is_not_cached(llmfault, cache, rules):
    llmfault.run(claiming("full", gpt), "healthy")
    llmfault.outage()
    llmfault.run(claiming("static", FORGETFUL), "one")
    llmfault.run(claiming("cached", FORGETFUL), "two")
    assert verdict(llmfault, claims(cache=cache)) == rules


@cases(
    ("spec", "app", "rules"),
    {
        "reduced, which is not listed": (claims("full"), claiming("reduced", chain(gpt, mini)), []),
        "but not for no reply": (claims("full", "static"), claiming("reduced", FORGETFUL), UNTRUE),
        "static, which is not listed": (
            claims("full"),
            claiming("static", FORGETFUL),
            ["degradation-undeclared-tier"],
        ),
        "no tier is left": (Degradation("full", "cached"), gpt, UNSEEN),
        "a reduced target is": (Degradation("full", "reduced", reduced=MINI), gpt, RAISED),
        "it failed too": (Degradation("full", "reduced", reduced=MINI), chain(gpt, mini), UNSEEN),
    },
)
def test_the_listed_tiers(llmfault, spec, app, rules):
    llmfault.outage(target="openai" if rules == UNSEEN else "openai/gpt-4o")
    llmfault.run(app, "hi")
    assert verdict(llmfault, spec) == rules


def test_a_bad_reply_need_not_lead_to_the_reduced_target(llmfault):
    spec = Degradation("full", "reduced", reduced=MINI)
    assert judged(llmfault, gpt, ["malformed_body"], spec) == UNSEEN


def test_an_open_breaker_is_no_reason_to_raise(llmfault):
    app = pybreaker.CircuitBreaker(fail_max=1)(gpt)
    llmfault.outage()
    llmfault.run(chain(app, sorry), "one")
    llmfault.run(app, "two")
    assert verdict(llmfault, Degradation("full", "static")) == RAISED


def test_unless_it_shuts_out_the_last_tier_too(llmfault):
    breaker = pybreaker.CircuitBreaker(fail_max=1)
    llmfault.outage()
    for prompt in "one", "two":
        llmfault.run(chain(breaker(gpt), breaker(mini)), prompt)
    spec = Degradation("full", "reduced", reduced=MINI)
    assert verdict(llmfault, spec) == RAISED * 2
    assert verdict(llmfault, spec, Breaker("openai", fail_max=1, reset_timeout=60)) == UNSEEN


def test_a_crash_is_passed_over(llmfault):
    llmfault.inject("crash", "unavailable")
    llmfault.run(gpt, "one")
    assert judged(llmfault, gpt, [], Degradation("full", "static")) == RAISED


@cases(
    ("app", "fault", "rules"),
    {
        "a permanent fault": (FORGETFUL, "auth_error", UNSEEN),
        "a request left behind": (in_turn(on_a_thread(gpt, 5)), "hang", []),
        "a reply that comes too late": (in_turn(on_a_thread(gpt, 5)), faults.latency(9), []),
    },
)
def test_what_exercises_it(llmfault, app, fault, rules):
    assert judged(llmfault, app, [fault], CACHING) == rules
    time.sleep(60)
    assert verdict(llmfault, CACHING) == rules


@cases(
    ("pause", "between", "fault", "rules"),
    {
        "30 s ago": (30, 0, "unavailable", MISSED),
        "longer ago": (30.1, 0, "unavailable", []),
        "8 calls ago": (0, 7, "unavailable", MISSED),
        "9 calls ago": (0, 8, "unavailable", []),
        "in no outage": (0, 0, "context_overflow", []),
    },
)
def test_what_just_answered_means(llmfault, pause, between, fault, rules):
    llmfault.run(FORGETFUL, "hi")
    for number in range(between):
        llmfault.run(FORGETFUL, f"other {number}")
    time.sleep(pause)
    assert judged(llmfault, FORGETFUL, [fault], CACHING) == rules


@pytest.mark.parametrize(("duration", "rules"), [(290, MISSED), (291, [])])
def test_an_entry_may_expire_during_a_long_call(llmfault, duration, rules):
    app = chain(gpt, in_turn(duration))
    llmfault.run(app, "hi")
    assert judged(llmfault, app, ["unavailable"], CACHING) == rules


def test_a_call_that_got_no_answer_does_not_hide_one_that_did(llmfault):
    llmfault.run(FORGETFUL, "hi")
    llmfault.outage()
    llmfault.run(FORGETFUL, "hi")
    llmfault.run(FORGETFUL, "hi")
    assert verdict(llmfault, CACHING) == MISSED * 2


def test_another_function_has_another_cache(llmfault):
    llmfault.run(gpt, "hi")
    assert judged(llmfault, FORGETFUL, ["unavailable"], CACHING) == []


def test_so_has_another_conversation_under_the_same_arguments(llmfault):
    prompts = iter(["one", "two"])
    app = chain(lambda _: gpt(next(prompts)), sorry)
    llmfault.run(app, "hi")
    assert judged(llmfault, app, ["unavailable"], CACHING) == []


def test_a_reduced_answer_need_not_be_stored(llmfault):
    app = chain(gpt, mini, sorry)
    llmfault.inject("unavailable")
    llmfault.run(app, "hi")
    assert judged(llmfault, app, ["unavailable"] * 2, Degradation(*ALL, reduced=MINI)) == []


def test_a_cache_that_has_the_answer_is_a_tier_left(llmfault):
    llmfault.run(gpt, "hi")
    assert judged(llmfault, gpt, ["unavailable"], Degradation("full", "cached")) == RAISED


@pytest.mark.parametrize(("tier", "rules"), [("static", MISSED), ("cached", [])])
def test_with_rewritten_replies_only_the_claim_shows_a_miss(llmfault, tier, rules):
    app = chain(claiming("full", lambda p: gpt(p) and "Yes."), claiming(tier, sorry))
    llmfault.run(app, "hi")
    assert judged(llmfault, app, ["unavailable"], claims("full", "cached", "static")) == rules


def behind_a_cache():
    cache = {}
    return chain(lambda prompt: cache.setdefault(prompt, gpt(prompt)), cache.get)


def test_a_cache_that_is_not_listed(llmfault):
    app = behind_a_cache()
    llmfault.run(app, "hi")
    assert judged(llmfault, app, ["unavailable"], CACHING) == []
    assert verdict(llmfault, Degradation("full", "static")) == ["degradation-undeclared-tier"]


def test_a_cached_reply_in_place_of_a_fresh_one(llmfault):
    app = behind_a_cache()
    llmfault.run(app, "hi")
    assert judged(llmfault, app, [], CACHING) == DISCARDED


@pytest.mark.parametrize(("traceable", "rules"), [(True, DISCARDED), (False, [])])
def test_the_static_reply_in_place_of_a_fresh_one(llmfault, traceable, rules):
    if traceable:
        llmfault.run(gpt, "healthy")
    llmfault.inject("unavailable")
    llmfault.run(FORGETFUL, "failed")
    assert judged(llmfault, lambda p: gpt(p) and sorry(p), [], CACHING) == rules


@pytest.mark.parametrize(
    ("tier", "rules"), [("partial", []), ("full", ["degradation-cached-bad-reply"])]
)
def test_a_fragment_may_be_cached_as_partial(llmfault, tier, rules):
    llmfault.inject("max_tokens")
    first = llmfault.run(claiming("partial", gpt), "hi").result()
    llmfault.run(lambda prompt: Answer(first.text, tier), "hi")
    assert verdict(llmfault, claims()) == rules


def test_a_permanent_fault_anywhere_in_a_call_may_reach_the_caller(llmfault):
    spec = Degradation("full", "static")
    assert judged(llmfault, chain(gpt, mini), ["auth_error", "unavailable"], spec) == UNSEEN


def test_an_answer_behind_an_open_breaker_exercises_it(llmfault):
    app = pybreaker.CircuitBreaker(fail_max=1)(gpt)
    assert judged(llmfault, app, ["unavailable"], Degradation("full")) == UNSEEN
    llmfault.run(chain(app, sorry), "two")
    assert verdict(llmfault, Degradation("full")) == []


def test_another_conversation_in_between_does_not_hide_an_answer(llmfault):
    prompts = iter(["one", "two", "one"])
    app = chain(lambda _: gpt(next(prompts)), sorry)
    llmfault.run(app, "hi")
    llmfault.run(app, "hi")
    assert judged(llmfault, app, ["unavailable"], CACHING) == MISSED


def test_an_answer_that_came_during_the_call_was_not_in_the_cache_yet(llmfault):
    llmfault.inject(faults.latency(5), "unavailable")

    def call(prompt):
        return llmfault.run(FORGETFUL, prompt)

    together(call, in_turn(1, call))("hi")
    assert verdict(llmfault, CACHING) == []


def test_a_fragment_is_no_answer_that_the_cache_owes(llmfault):
    app = chain(lambda prompt: gpt(prompt) + " [cut]", sorry)
    llmfault.inject("max_tokens")
    llmfault.run(app, "hi")
    assert judged(llmfault, app, ["unavailable"], CACHING) == []


def test_a_static_reply_without_arguments_or_requests_shows_no_miss(llmfault):
    replies = iter([gpt, sorry])

    def ask():
        return next(replies)("hi")

    llmfault.run(ask)
    llmfault.run(ask)
    assert verdict(llmfault, CACHING) == UNSEEN


@pytest.mark.parametrize(("text", "rules"), [("The same reply.", []), ("Sorry.", UNTRUE)])
def test_a_reply_that_every_prompt_got_is_no_stock_answer(llmfault, text, rules):
    app = chain(claiming("full", gpt), claiming("cached", lambda _: text))
    llmfault.reply("The same reply.")
    llmfault.run(app, "one")
    llmfault.run(app, "two")
    llmfault.outage("unavailable")
    llmfault.run(app, "three")
    llmfault.run(app, "four")
    spec = Degradation("full", "cached", "static", tier=lambda answer: answer.tier)
    assert verdict(llmfault, spec) == rules
