"""`history.metrics()` and `load`."""

import asyncio
import threading

import openai
import pytest

from fixtures import hardened_agent
from pytest_llmfault import faults
from tests.sdks import achat, chat, chat_stream, claude


def with_fallback(prompt):
    try:
        return chat(prompt, max_retries=0)
    except openai.APIError:
        return claude(prompt)


def test_a_healthy_history_raises_no_flag(llmfault):
    llmfault.simulate(latency=2)
    for prompt in "abc":
        llmfault.run(chat, prompt)
    metrics = llmfault.history.metrics()
    assert (metrics.calls, metrics.attempts, metrics.attempts_per_call) == (3, 3, 1)
    assert (metrics.p50, metrics.p99, metrics.healthy_p95) == (2, 2, 2)
    assert (metrics.retry_rate, metrics.fallback_rate, metrics.wasted_tokens) == (0, 0, 0)
    assert (metrics.peak_rps, metrics.peak_concurrency) == (1, 1)
    assert (metrics.tiers, metrics.flags, metrics.breaker_changes) == ({"full": 1}, [], [])


def test_an_empty_history(llmfault):
    metrics = llmfault.history.metrics()
    assert (metrics.calls, metrics.p95, metrics.attempts_per_call) == (0, None, None)
    assert "retry rate" in str(metrics)


@pytest.mark.parametrize(("retried", "flagged"), [(2, False), (3, True)])
def test_retry_rate(llmfault, retried, flagged):
    llmfault.inject(*[faults.rate_limit(retry_after=1, times=2), "ok"] * retried)
    for number in range(10):
        llmfault.run(chat, str(number))
    metrics = llmfault.history.metrics()
    assert metrics.retry_rate == retried / 10
    assert any("retry rate" in flag for flag in metrics.flags) == flagged


@pytest.mark.parametrize(("failures", "flagged"), [(1, False), (2, True)])
def test_fallback_rate(llmfault, failures, flagged):
    llmfault.inject(faults.unavailable(times=failures), target="openai")
    for number in range(10):
        llmfault.run(with_fallback, str(number))
    metrics = llmfault.history.metrics()
    assert (metrics.fallback_rate, metrics.breaker_changes) == (failures / 10, [])
    assert any("fallback rate" in flag for flag in metrics.flags) == flagged


@pytest.mark.parametrize(("slow", "flagged"), [(15, False), (16, True)])
def test_percentiles(llmfault, slow, flagged):
    llmfault.simulate(latency=10)
    llmfault.inject(faults.latency(slow), faults.latency(100))
    for number in range(20):
        llmfault.run(chat, str(number))
    metrics = llmfault.history.metrics()
    assert (metrics.p50, metrics.p95, metrics.p99) == (10, slow, 100)
    assert bool(metrics.flags) == flagged


def test_tokens_of_a_broken_reply_are_wasted(llmfault):
    llmfault.run(chat_stream)
    whole = llmfault.history.metrics().tokens
    llmfault.inject("server_error", "stream_cut")
    llmfault.run(chat_stream)
    metrics = llmfault.history.metrics()
    assert 0 < metrics.wasted_tokens == metrics.tokens - whole


def test_tokens_of_a_race_that_was_lost_are_wasted(llmfault):
    async def race():
        return (await asyncio.gather(achat(), achat(model="other")))[0]

    llmfault.run(race)
    metrics = llmfault.history.metrics()
    assert metrics.wasted_tokens == metrics.tokens / 2


def test_tiers(llmfault):
    agent = hardened_agent.Agent()
    llmfault.run(agent.ask, "known")
    llmfault.outage(target="openai/gpt-4o")
    llmfault.outage(target="anthropic/*sonnet*")
    llmfault.run(agent.ask, "for the small model")
    llmfault.outage()
    llmfault.run(agent.ask, "known")
    llmfault.run(agent.ask, "new")
    assert llmfault.history.metrics().tiers == {"full": 0.5, "cached": 0.25, "static": 0.25}
    claimed = llmfault.history.metrics(tier=lambda answer: answer.tier).tiers
    assert claimed == dict.fromkeys(["full", "reduced", "cached", "static"], 0.25)


def test_breaker_changes_are_inferred(llmfault):
    agent = hardened_agent.Agent()
    llmfault.outage(target="openai")
    calls = [llmfault.run(agent.ask, f"prompt {number}") for number in range(8)]
    llmfault.heal()
    llmfault.clock.advance(61)
    probe = llmfault.run(agent.ask, "probe")
    metrics = llmfault.history.metrics()
    assert metrics.breaker_changes == [
        (calls[4].attempts[-2].ended, "openai/gpt-4o", "open"),
        (probe.started, "openai/gpt-4o", "half-open"),
        (probe.ended, "openai/gpt-4o", "closed"),
    ]
    assert metrics.fallback_rate == 8 / 9


@pytest.mark.parametrize("ask", [chat, achat, lambda prompt: achat(prompt)])
def test_load(llmfault, ask):
    llmfault.simulate(latency=10)
    llmfault.run(ask, "before the load")
    metrics = llmfault.load(ask, clients=12, calls=2, ramp=6)
    assert (metrics.calls, metrics.attempts, metrics.tiers) == (24, 24, {"full": 1})
    assert (metrics.peak_rps, metrics.peak_concurrency, metrics.p99) == (2, 12, 10)
    assert llmfault.clock.now == 10 + 5.5 + 20
    assert len({call.args for call in llmfault.history.calls}) == 25
    assert not [thread for thread in threading.enumerate() if "llmfault-client" in thread.name]
    assert llmfault.check() == []


@pytest.mark.asyncio
async def test_aload_against_a_limit(llmfault):
    llmfault.simulate(rpm=10)
    metrics = await llmfault.aload(achat, clients=25)
    assert (metrics.attempts, metrics.p50, metrics.p99) == (45, 60, 120)
    with pytest.raises(AssertionError, match="aload"):
        llmfault.load(achat, clients=1)


@pytest.mark.parametrize("bad", [{"clients": 0}, {"calls": 1.5}, {"ramp": -1}])
def test_an_impossible_load_is_named(llmfault, bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        llmfault.load(chat, **{"clients": 1, **bad})


def test_tokens_by_model(llmfault):
    llmfault.inject("ok", "ok", "unavailable")
    for prompt in "abc":
        llmfault.run(with_fallback, prompt)
    metrics = llmfault.history.metrics()
    spent = [a.reply.usage for a in llmfault.history.attempts if a.reply]
    first, second, third = (usage.input_tokens + usage.output_tokens for usage in spent)
    expected = [("openai/gpt-4o", first + second), ("anthropic/claude-x", third)]
    assert list(metrics.tokens_by_model.items()) == expected
    assert metrics.tokens == first + second + third
    assert f"tokens by model  openai/gpt-4o {first + second}, anthropic/" in str(metrics)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_load_reads_the_tier_from_each_result(llmfault, is_async):
    def ask(prompt):
        return {"text": chat(prompt), "tier": "reduced" if "client 1" in prompt else "full"}

    load = (lambda *a, **k: asyncio.run(llmfault.aload(*a, **k))) if is_async else llmfault.load
    metrics = load(ask, clients=4, tier=lambda result: result["tier"])
    assert metrics.tiers == {"full": 0.75, "reduced": 0.25}
    with pytest.raises(TypeError, match="tier"):
        load(ask, clients=4, tier="full")
    assert len(llmfault.history.calls) == 4
