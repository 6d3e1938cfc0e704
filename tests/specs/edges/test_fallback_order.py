"""When the next target is required, forbidden or optional."""

import time

import pytest

from pytest_llmfault import faults
from pytest_llmfault.specs import Fallback
from tests.specs.apps import chain, claude, gpt, mini, sorry
from tests.specs.edges.support import (
    UNSEEN,
    asking,
    cancelled_after,
    cases,
    embed,
    in_turn,
    judged,
    on_a_thread,
    together,
    verdict,
)

TWO = "openai", "anthropic"
THREE = "openai", "anthropic", "openai/gpt-4o-mini"
MISSING, SKIPPED = ["fallback-missing"], ["fallback-skipped-target"]
DISORDER, NEEDLESS = ["fallback-out-of-order"], ["fallback-after-success"]
HIDDEN = ["fallback-after-permanent"]
STOP = {"permanent": "stop"}


@pytest.fixture(autouse=True)
def _later(llmfault):
    time.sleep(1000)


@cases(
    ("options", "app", "script", "rules"),
    {
        "the first is asked twice": ({}, in_turn(gpt, gpt), [], UNSEEN),
        "a second is asked after a pause": ({}, in_turn(gpt, 5, claude), [], NEEDLESS),
        "a listed permanent fault": ({"on": "auth_error"}, gpt, ["auth_error"], MISSING),
        "which outranks stop": (
            {"on": "auth_error", **STOP},
            chain(gpt, claude),
            ["auth_error"],
            [],
        ),
        "an unlisted one": ({"on": "hang", **STOP}, chain(gpt, claude), ["auth_error"], HIDDEN),
        "an overflow that on= leaves out": ({"on": "hang"}, gpt, ["context_overflow"], UNSEEN),
        "an allowed fault": ({}, gpt, ["stream_cut"], UNSEEN),
        "a request that is cancelled": ({}, in_turn(cancelled_after(5)), ["hang"], UNSEEN),
        "one that is left behind": ({}, in_turn(on_a_thread(gpt, 5)), ["hang"], UNSEEN),
        "a skip after a bad key": ({}, chain(gpt, mini), ["auth_error"], []),
        "the second comes late": ({}, in_turn(gpt, mini, 1, claude), ["overloaded"] * 2, DISORDER),
        "a call stays with its fallback": (
            {},
            in_turn(chain(gpt, claude), asking("next", claude)),
            ["unavailable"],
            [],
        ),
        "a stage of its own": ({}, in_turn(gpt, asking("next", mini)), [], UNSEEN),
        "an earlier request is no fallback": (
            {},
            in_turn(chain(gpt, claude), asking("next", gpt)),
            ["unavailable", "ok", "unavailable"],
            MISSING,
        ),
    },
)
def test_in_order(llmfault, options, app, script, rules):
    assert judged(llmfault, app, script, Fallback(*THREE, **options)) == rules


@cases(
    ("options", "app", "script", "rules"),
    {
        "any order": ({}, chain(claude, gpt), ["unavailable"], []),
        "the first is still owed": ({}, claude, ["unavailable"], MISSING),
        "all have failed": ({}, chain(claude, gpt), ["unavailable"] * 2, []),
        "one task asks on after an answer": ({}, in_turn(gpt, claude), [], NEEDLESS),
        "two tasks": ({}, together(gpt, in_turn(1, claude)), [], UNSEEN),
        "one task goes on after a bad key": (STOP, chain(gpt, claude), ["auth_error"], HIDDEN),
        "a racer does": (STOP, together(gpt, in_turn(1, claude)), ["auth_error"], []),
    },
)
def test_in_any_order(llmfault, options, app, script, rules):
    assert judged(llmfault, app, script, Fallback(*TWO, ordered=False, **options)) == rules


def test_a_race_that_one_target_wins_owes_no_third(llmfault):
    llmfault.outage(faults.latency(1), target="anthropic")
    llmfault.outage(faults.hang(), target="openai")
    llmfault.run(together(in_turn(1, gpt), claude), "hi")
    assert verdict(llmfault, Fallback(*THREE, ordered=False)) == []


@pytest.mark.parametrize(("delay", "rules"), [(0, DISORDER), (5, [])], ids=["race", "hedge"])
def test_a_hedge_is_a_fallback_and_a_race_is_not(llmfault, delay, rules):
    llmfault.outage("hang", target="openai")
    llmfault.run(together(gpt, in_turn(delay, claude)), "hi")
    assert verdict(llmfault, Fallback(*TWO)) == rules


@pytest.mark.parametrize(("pause", "rules"), [(0, NEEDLESS), (1, UNSEEN)])
def test_without_run_a_pause_may_begin_the_next_call(llmfault, pause, rules):
    in_turn(gpt, pause, claude)("hi")
    assert verdict(llmfault, Fallback(*TWO)) == rules


@pytest.mark.parametrize(("first", "rules"), [("openai", UNSEEN), ("openai/small", MISSING)])
def test_embeddings_belong_only_to_a_target_that_names_a_model(llmfault, first, rules):
    assert judged(llmfault, embed, ["unavailable"], Fallback(first, "anthropic")) == rules


def test_a_target_that_is_not_listed_is_not_judged(llmfault):
    spec = Fallback("openai/gpt-4o", "anthropic")
    assert judged(llmfault, chain(mini, sorry), ["unavailable"], spec) == UNSEEN


def test_a_target_that_is_asked_too_late_is_out_of_order_and_not_skipped(llmfault):
    app = in_turn(chain(gpt, mini), 1, claude)
    assert judged(llmfault, app, ["unavailable"], Fallback(*THREE)) == DISORDER


def test_a_skip_is_found_after_one_that_a_bad_key_allows(llmfault):
    spec = Fallback("openai", "anthropic", "openai/o3", "openai/gpt-4o-mini")
    assert judged(llmfault, chain(gpt, claude, mini), ["auth_error", "overloaded"], spec) == SKIPPED


def test_a_hedge_that_fails_owes_nothing_if_the_first_target_answers(llmfault):
    app = together(gpt, in_turn(5, claude))
    assert judged(llmfault, app, [faults.latency(10), "overloaded"], Fallback(*THREE)) == []


@pytest.mark.parametrize(("fate", "rules"), [(faults.latency(1), []), ("hang", MISSING)])
def test_racers_owe_the_third_target_only_if_both_fail(llmfault, fate, rules):
    llmfault.outage("hang", target="openai")
    llmfault.outage(fate, target="anthropic")
    llmfault.run(together(gpt, claude), "hi")
    assert verdict(llmfault, Fallback(*THREE, ordered=False)) == rules
