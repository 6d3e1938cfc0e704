"""Which calls owe a log record, and which steps a restart may repeat."""

import logging
import time

import pybreaker
import pytest

from pytest_llmfault import faults
from pytest_llmfault.specs import Logged, Resume
from tests.specs.agents.loops import create, get, gets, loop, watch
from tests.specs.apps import chain, claude, gpt, retrying, sorry, user
from tests.specs.edges.support import (
    UNSEEN,
    asking,
    cases,
    in_turn,
    judged,
    on_a_thread,
    verdict,
)

log = logging.getLogger("app")
DEGRADED, FELL_BACK = ["logged-silent-degradation"], ["logged-silent-fallback"]
MODEL, TOOL = ["resume-model-step-repeated"], ["resume-tool-step-repeated"]


def warn(prompt):
    log.warning("The provider failed.")
    return sorry(prompt)


@cases(
    ("app", "script", "rules"),
    {
        "a retry that works": (retrying(gpt), ["unavailable"], UNSEEN),
        "a crash": (in_turn(gpt, asking("more")), ["unavailable", "crash"], UNSEEN),
        "a fragment with a notice": (lambda p: gpt(p) + " [cut]", ["max_tokens"], DEGRADED),
        "a flawed reply that may have been used": (
            lambda p: gpt(p) and "Yes.",
            ["invalid_json"],
            UNSEEN,
        ),
        "a reply, and then a failure": (
            lambda p: in_turn(gpt, asking("more"))(p) and "Yes.",
            ["ok", "unavailable"],
            DEGRADED,
        ),
        "no request, and no fault before": (sorry, [], UNSEEN),
    },
)
def test_which_calls_owe_a_record(llmfault, app, script, rules):
    assert judged(llmfault, app, script, Logged()) == rules


@pytest.mark.parametrize(("prompt", "rules"), [("new", DEGRADED), ("hi", [])])
def test_a_call_that_a_breaker_shut_out_owes_one_unless_a_cache_may_have_answered(
    llmfault, prompt, rules
):
    guarded = pybreaker.CircuitBreaker(fail_max=1)(gpt)
    llmfault.inject("unavailable")
    llmfault.run(chain(guarded, warn), "hi")
    llmfault.run(chain(guarded, sorry), prompt)
    assert verdict(llmfault, Logged()) == rules


@pytest.mark.parametrize(("when", "rules"), [(1, []), (9, DEGRADED)])
def test_a_record_of_no_call_counts_for_the_one_under_way(llmfault, when, rules):
    in_turn(on_a_thread(in_turn(when, warn), 0))("hi")
    llmfault.inject("unavailable")
    llmfault.run(in_turn(gpt, 5), "hi")
    time.sleep(10)
    assert verdict(llmfault, Logged()) == rules


def test_or_for_each_of_those_under_way(llmfault):
    in_turn(on_a_thread(in_turn(1, warn), 0))("hi")
    llmfault.outage()
    llmfault.load(in_turn(gpt, 5), clients=2)
    assert verdict(llmfault, Logged()) == []


@cases(
    ("app", "rules"),
    {
        "none": (in_turn(gpt, claude), FELL_BACK),
        "one from before": (in_turn(warn, gpt, claude), FELL_BACK),
        "one in between": (in_turn(gpt, warn, claude), []),
        "one of each": (in_turn(warn, warn, gpt, warn, claude), []),
    },
)
def test_without_run_a_fallback_needs_a_record_after_its_failure(llmfault, app, rules):
    llmfault.inject("unavailable")
    app("hi")
    assert verdict(llmfault, Logged()) == rules


def restarted(llmfault, before, after):
    assert llmfault.run(before, "hi").error is not None
    llmfault.run(after, "hi").result()
    return verdict(llmfault, Resume())


def briefed(system):
    return lambda prompt: gpt([{"role": "system", "content": system}, *user(prompt)])


@cases(
    ("before", "after", "rules"),
    {
        "the same": (briefed("a"), briefed("a"), MODEL),
        "another system prompt": (briefed("a"), briefed("b"), []),
        "another model": (gpt, claude, []),
    },
)
def test_which_question_is_the_same(llmfault, before, after, rules):
    llmfault.inject("ok", "crash")
    assert restarted(llmfault, in_turn(before, asking("more")), after) == rules


def test_a_reply_that_came_after_the_crash_was_never_received(llmfault):
    llmfault.inject(faults.latency(5), "crash")
    before = in_turn(on_a_thread(gpt, 1), asking("more"))
    assert restarted(llmfault, before, in_turn(9, gpt)) == []


@cases(
    ("before", "after", "rules"),
    {
        "once, and again at the start": ("tool", "tool model", TOOL),
        "once, and again after a request": ("tool", "model tool", []),
        "twice, as a poll is": ("tool tool", "tool model", []),
    },
)
def test_a_tool_that_is_run_unasked(llmfault, before, after, rules):
    moves = {"tool": llmfault.tool(get), "model": gpt}
    llmfault.inject("crash")
    before, after = ([moves[name] for name in story.split()] for story in (before, after))
    assert restarted(llmfault, in_turn(*before, gpt), in_turn(*after)) == rules


@pytest.mark.parametrize(("saves", "rules"), [(True, []), (False, TOOL)])
def test_the_second_of_twin_tool_calls_is_no_repeat_of_the_first(llmfault, saves, rules):
    replies, results = {}, {}

    def send(messages):
        if len(messages) not in replies:
            replies[len(messages)] = create(messages)
        return replies[len(messages)]

    def each(run, calls):
        for call in calls:
            if not saves or call.id not in results:
                results[call.id] = run(call)
            yield results[call.id]

    llmfault.reply(gets("a", "a"), "Done.")
    llmfault.inject("ok", "crash", target="tool")
    ask = loop(watch(llmfault), send=send, each=each)
    assert restarted(llmfault, ask, ask) == rules
