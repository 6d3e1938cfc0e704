"""What spends a budget, and what a spent one excuses."""

import time

import pytest

from pytest_llmfault import faults
from pytest_llmfault.specs import Backoff, Budget, Fallback, Retry, Tools
from tests.specs.agents.loops import create, get, gets, loop, retried, watch
from tests.specs.apps import chain, chunks, claude, gpt, retrying, sdk_retrying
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

TOKENS, SECONDS = ["budget-tokens-exceeded"], ["budget-seconds-exceeded"]
NO_RETRY, NO_FALLBACK = "retry-missing", "fallback-missing"
TWICE = in_turn(gpt, asking("again"))


@pytest.fixture(autouse=True)
def _later(llmfault):
    """A limit counts from its call's start, which only shows if that is not 0."""
    time.sleep(1000)


def lapses(llmfault, *specs):
    """The findings of a policy of which some part may have had nothing to judge."""
    found = verdict(llmfault, *specs)
    return [] if found == UNSEEN else found


def test_to_reach_a_limit_exercises_it(llmfault):
    llmfault.run(in_turn(gpt, 10), "hi")
    spent = llmfault.history.metrics().tokens
    for reached, not_reached in [
        (Budget(attempts=1), Budget(attempts=2)),
        (Budget(tokens=spent), Budget(tokens=spent + 1)),
        (Budget(seconds=10), Budget(seconds=11)),
    ]:
        assert verdict(llmfault, reached) == []
        assert verdict(llmfault, not_reached) == UNSEEN


@pytest.mark.parametrize(("fault", "rules"), [("tool_loop", []), ("ok", UNSEEN)])
@pytest.mark.parametrize("limit", ["attempts", "seconds", "tool_calls"])
def test_so_does_stopping_a_loop_that_a_fault_began(llmfault, limit, fault, rules):
    llmfault.simulate(latency=1)
    llmfault.reply(gets("a"))
    app = loop(watch(llmfault), turns=2)
    script = [faults.tool_loop()] if fault == "tool_loop" else []
    assert judged(llmfault, app, script, Budget(**{limit: 99})) == rules


def test_a_loop_that_takes_no_time_shows_nothing_of_seconds(llmfault):
    app = loop(watch(llmfault), turns=1)
    assert judged(llmfault, app, ["tool_loop"], Budget(seconds=99)) == UNSEEN


def test_a_fault_with_no_loop_shows_nothing(llmfault):
    assert judged(llmfault, retrying(gpt), ["unavailable"], Budget(attempts=9)) == UNSEEN


@cases(
    ("app", "script", "rules"),
    {
        "a whole reply": (TWICE, [], TOKENS),
        "a bad reply": (TWICE, ["max_tokens"], TOKENS),
        "an error costs nothing": (TWICE, ["unavailable"], []),
        "nor a stream that broke off": (
            in_turn(lambda prompt: list(chunks(prompt)), asking("again")),
            ["stream_cut"],
            [],
        ),
        "a new thread, later": (in_turn(gpt, 1, on_a_thread(asking("again"))), [], TOKENS),
        "a new thread, at once": (in_turn(gpt, on_a_thread(asking("again"))), [], []),
        "three requests are one breach": (in_turn(TWICE, asking("more")), [], TOKENS),
    },
)
def test_what_spends_the_tokens(llmfault, app, script, rules):
    assert judged(llmfault, app, script, Budget(tokens=1)) == rules


def test_a_turn_on_a_new_thread_knew_of_the_turn_before(llmfault):
    llmfault.reply(gets("a"), "Done.")
    app = loop(watch(llmfault), send=on_a_thread(create))
    assert judged(llmfault, app, [], Budget(tokens=1)) == TOKENS


def test_the_sdk_may_retry_after_the_time_is_up(llmfault):
    assert judged(llmfault, sdk_retrying, ["hang"], Budget(seconds=5)) == []


@pytest.mark.parametrize(
    ("target", "rules"), [(None, SECONDS), ("tool/get", SECONDS), ("openai", [])]
)
def test_a_tool_that_is_run_unasked_is_new_work(llmfault, target, rules):
    app = in_turn(gpt, 6, llmfault.tool(get))
    assert judged(llmfault, app, [], Budget(seconds=5, target=target)) == rules


def test_tools_that_are_run_unasked_are_a_step_each(llmfault):
    tool = llmfault.tool(get)
    llmfault.run(lambda: [tool("a"), tool("b")])
    assert verdict(llmfault, Budget(tool_calls=2)) == []
    assert verdict(llmfault, Budget(tool_calls=1)) == ["budget-tool-calls-exceeded"]


@cases(
    ("budget", "rules"),
    {
        "no target": (Budget(attempts=1), []),
        "the provider": (Budget(attempts=1, target="openai"), [NO_FALLBACK]),
        "the model": (Budget(attempts=1, target="openai/gpt-4o"), [NO_FALLBACK]),
        "time, on the fallback": (Budget(seconds=1, target="anthropic"), [NO_RETRY]),
        "time, on its model": (Budget(seconds=1, target="*/claude*"), [NO_RETRY]),
        "time, on another model": (Budget(seconds=1, target="*/llama"), [NO_RETRY, NO_FALLBACK]),
        "time that the wait would spend": (Budget(seconds=40), [NO_FALLBACK]),
        "time to spare": (Budget(seconds=40.1), [NO_RETRY, NO_FALLBACK]),
        "tokens that the next request would spend": (Budget(tokens=2), []),
        "tokens to spare": (Budget(tokens=999), [NO_RETRY, NO_FALLBACK]),
        "tool calls": (Budget(tool_calls=1), [NO_RETRY, NO_FALLBACK]),
    },
)
def test_what_a_budget_excuses(llmfault, budget, rules):
    llmfault.inject("hang")
    llmfault.run(gpt, "hi")
    policy = Retry(3, backoff=Backoff(10)), Fallback("openai", "anthropic/claude-x")
    assert lapses(llmfault, *policy, budget) == rules


def test_a_budget_on_a_model_excuses_its_provider(llmfault):
    llmfault.inject("hang")
    llmfault.run(gpt, "hi")
    budget = Budget(seconds=1, target="anthropic/claude-x")
    assert lapses(llmfault, Fallback("openai", "anthropic"), budget) == []


def test_a_failed_request_and_the_next_may_both_be_charged(llmfault):
    llmfault.inject("ok", "unavailable")
    prompt = "word " * 400
    first = llmfault.run(gpt, prompt).attempts[0].reply.usage.input_tokens
    llmfault.run(gpt, prompt)
    assert lapses(llmfault, Retry(3), Budget(tokens=2 * first)) == []
    assert lapses(llmfault, Retry(3), Budget(tokens=2 * first + 1)) == [NO_RETRY]


def test_a_budget_spent_later_excuses_nothing_earlier(llmfault):
    app = chain(gpt, claude)
    assert judged(llmfault, app, ["unavailable"], Retry(3), Budget(attempts=2)) == [NO_RETRY]


def test_nor_a_late_retry(llmfault):
    policy = Retry(2, backoff=Backoff(1)), Budget(seconds=5)
    found = judged(llmfault, retrying(gpt, [5]), ["unavailable"], *policy)
    assert found == ["retry-wait-too-long"]


def test_nor_anything_without_run(llmfault):
    llmfault.inject("unavailable")
    in_turn(gpt)("hi")
    assert verdict(llmfault, Retry(3), Budget(attempts=1)) == [NO_RETRY]


@cases(
    ("budget", "rules"),
    {
        "each try may count": (Budget(tool_calls=2), []),
        "one to spare": (Budget(tool_calls=3), ["tools-too-few-attempts"]),
        "this tool's": (Budget(tool_calls=2, target="tool/get"), []),
        "another tool's": (Budget(seconds=1, target="tool/pay"), ["tools-too-few-attempts"]),
        "time for twice the last wait": (Budget(seconds=15), []),
        "time to spare": (Budget(seconds=15.1), ["tools-too-few-attempts"]),
    },
)
def test_what_excuses_the_retry_of_a_tool(llmfault, budget, rules):
    llmfault.reply(gets("a"), "Done.")
    llmfault.outage("tool_error")
    llmfault.run(loop(watch(llmfault), retried(waits=[5])), "hi")
    assert lapses(llmfault, Tools(max_attempts=3), budget) == rules


def test_only_the_last_reply_shows_that_a_loop_was_stopped(llmfault):
    llmfault.reply(gets("a"), "Done.")
    assert judged(llmfault, loop(watch(llmfault)), ["tool_loop"], Budget(attempts=9)) == UNSEEN


def test_the_sdk_may_retry_after_another_reply_has_spent_the_tokens(llmfault):
    llmfault.inject("hang", "ok", "ok")
    llmfault.run(together(sdk_retrying, in_turn(1, asking("other"))), "hi")
    assert verdict(llmfault, Budget(tokens=1)) == []
