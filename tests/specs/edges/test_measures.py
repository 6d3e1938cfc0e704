"""The figures of `history.metrics()`, at the edges of their definitions."""

import time

import pybreaker
import pytest

from pytest_llmfault import faults
from tests.specs.apps import chain, chunks, claude, gpt, retrying, sorry
from tests.specs.edges.support import asking, cases, in_turn, on_a_thread, together


@cases(
    ("app", "script", "tier"),
    {
        "a rewritten reply": (lambda p: gpt(p) and "Yes.", [], "full"),
        "rewritten after a retry": (lambda p: retrying(gpt)(p) and "Yes.", ["overloaded"], "full"),
        "a reply, then a failure": (
            lambda p: in_turn(gpt, asking("more"))(p) and "Yes.",
            ["ok", "unavailable"],
            "partial",
        ),
        "a fragment": (gpt, ["max_tokens"], "partial"),
        "a reply that came too late": (in_turn(on_a_thread(gpt, 1)), [faults.latency(5)], "static"),
        "no request for a new prompt": (sorry, [], "static"),
    },
)
def test_the_tier_of_a_call(llmfault, app, script, tier):
    llmfault.inject(*script)
    llmfault.run(app, "hi")
    time.sleep(10)
    assert llmfault.history.metrics().tiers == {tier: 1}


def test_no_request_for_a_known_prompt_may_be_a_cache(llmfault):
    llmfault.run(gpt, "hi")
    llmfault.run(sorry, "hi")
    assert llmfault.history.metrics().tiers == {"full": 0.5, "cached": 0.5}


def test_percentiles_are_by_nearest_rank(llmfault):
    for seconds in range(100, 0, -1):
        llmfault.run(time.sleep, seconds)
    metrics = llmfault.history.metrics()
    assert (metrics.p50, metrics.p95, metrics.p99) == (50, 95, 99)


def test_the_healthy_p95_is_too(llmfault):
    for seconds in range(1, 21):
        llmfault.run(in_turn(seconds, gpt), f"question {seconds}")
    assert llmfault.history.metrics().healthy_p95 == 19


@pytest.mark.parametrize(("gap", "peak"), [(0.999, 2), (1, 1)])
def test_a_second_holds_its_start_and_not_its_end(llmfault, gap, peak):
    llmfault.run(in_turn(gpt, gap, asking("more")), "hi")
    metrics = llmfault.history.metrics()
    assert (metrics.peak_rps, metrics.peak_concurrency) == (peak, 1)


@cases(
    ("app", "calls", "flagged"),
    {
        "retries in a fifth": (retrying(gpt, [0]), 5, False),
        "retries in more": (retrying(gpt, [0]), 4, True),
        "fallbacks in a tenth": (chain(gpt, claude), 10, False),
        "fallbacks in more": (chain(gpt, claude), 9, True),
    },
)
def test_a_rate_is_flagged_above_its_limit(llmfault, app, calls, flagged):
    llmfault.inject("unavailable")
    for number in range(calls):
        llmfault.run(app, f"question {number}")
    assert len(llmfault.history.metrics().flags) == flagged


@pytest.mark.parametrize(("seconds", "flagged"), [(15, False), (15.1, True)])
def test_so_is_a_p95_half_as_long_again_as_the_healthy_one(llmfault, seconds, flagged):
    llmfault.run(in_turn(10, gpt), "healthy")
    llmfault.inject(faults.latency(seconds))
    llmfault.run(gpt, "slow")
    assert len(llmfault.history.metrics().flags) == flagged


def test_a_broken_stream_wastes_its_input_and_what_it_had_written(llmfault):
    llmfault.reply("word " * 100)
    usage = llmfault.run(gpt, "hi").attempts[0].reply.usage
    llmfault.inject(faults.stream_cut(after=2))
    shown = "".join(llmfault.run(chunks, "hi").value)
    written = round(usage.output_tokens * len(shown) / 500)
    assert 0 < written < usage.output_tokens
    assert llmfault.history.metrics().wasted_tokens == usage.input_tokens + written


@cases(
    ("app", "wasted"),
    {
        "the loser of a race": (together(gpt, claude), True),
        "a step on the way": (in_turn(gpt, asking("more")), False),
    },
)
def test_which_whole_replies_are_wasted(llmfault, app, wasted):
    llmfault.run(app, "hi")
    assert bool(llmfault.history.metrics().wasted_tokens) == wasted


def test_a_breaker_that_fails_its_first_probe(llmfault):
    app = chain(pybreaker.CircuitBreaker(fail_max=1, reset_timeout=60)(gpt), claude)
    llmfault.outage(target="openai", duration=100)
    for number in range(6):
        llmfault.run(app, f"question {number}")
        time.sleep(30)
    assert [(at, state) for at, _, state in llmfault.history.metrics().breaker_changes] == [
        (0, "open"),
        (60, "half-open"),
        (60, "open"),
        (120, "half-open"),
        (120, "closed"),
    ]


def test_a_target_that_has_recovered_is_not_shut_out(llmfault):
    app = chain(lambda prompt: claude(prompt) if prompt == "third" else gpt(prompt), claude)
    llmfault.inject("unavailable")
    for prompt in "first", "second", "third":
        llmfault.run(app, prompt)
    assert llmfault.history.metrics().breaker_changes == []


def test_an_empty_history(llmfault):
    metrics = llmfault.history.metrics()
    assert (metrics.retry_rate, metrics.peak_rps, metrics.peak_concurrency) == (0, 0, 0)
    assert (metrics.p50, metrics.attempts_per_call, metrics.flags) == (None, None, [])
