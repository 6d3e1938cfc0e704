import asyncio
import contextlib
import time

import openai
import pytest

from pytest_llmfault import NotExercised, SpecViolation, faults
from pytest_llmfault.specs import Backoff, Retry
from tests.specs.apps import async_gpt, chain, claude, found, gpt, retrying, sdk_retrying

DOWN = faults.unavailable(times=None)
LIMIT = faults.rate_limit(retry_after=30)
DOUBLING = Retry(3, backoff=Backoff(1))
SDK = Backoff(0.5, max=8, scale=(0.75, 1))
EVERYTHING = retrying(gpt, when=lambda error: True)
CASES = {
    "as declared": (DOUBLING, retrying(gpt), [DOWN], []),
    "never": (Retry(3), gpt, [DOWN], ["retry-missing"]),
    "no retry is a policy": (Retry(1), gpt, [DOWN], []),
    "slow reply is a hang": (Retry(3), gpt, [faults.latency(99)], ["retry-missing"]),
    "too few": (Retry(4), retrying(gpt), [DOWN], ["retry-too-few-attempts"]),
    "too many": (Retry(2), retrying(gpt), [DOWN], ["retry-too-many-attempts"]),
    "multiplied": (Retry(3), retrying(sdk_retrying), [DOWN], ["retry-multiplied-by-sdk"]),
    "two layers declared": (Retry(9, backoff=Backoff(1)), retrying(sdk_retrying), [DOWN], []),
    "many declared": (Retry(12), retrying(gpt, [1] * 11), [DOWN], []),
    "permanent": (Retry(3), EVERYTHING, ["bad_request"], ["retry-permanent-fault"]),
    "permanent on purpose": (Retry(3, on="bad_request"), EVERYTHING, ["bad_request"], []),
    "flat": (DOUBLING, retrying(gpt, [1, 1]), [DOWN], ["retry-wait-too-short"]),
    "steep": (DOUBLING, retrying(gpt, [1, 3]), [DOWN], ["retry-wait-too-long"]),
    "jitter": (Retry(3, backoff=Backoff(1, jitter=1)), retrying(gpt, [1.5, 3]), [DOWN], []),
    "jitter above the cap": (
        Retry(3, backoff=Backoff(1, max=2, jitter=1)),
        retrying(gpt, [1.5, 3]),
        [DOWN],
        ["retry-wait-too-long"],
    ),
    "the SDK's backoff": pytest.param(
        Retry(3, backoff=SDK), sdk_retrying, [DOWN], [], marks=pytest.mark.current_sdks
    ),
    "not the SDK's backoff": (DOUBLING, sdk_retrying, [DOWN], ["retry-wait-too-short"]),
    "Retry-After replaces a wait": (DOUBLING, retrying(gpt), [LIMIT, DOWN], []),
    "Retry-After ignored": (DOUBLING, retrying(gpt, obey=False), [LIMIT], ["retry-after-ignored"]),
    "ignored on purpose": (Retry(3, retry_after=False), retrying(gpt, obey=False), [LIMIT], []),
    "Retry-After too long": (Retry(3), gpt, [faults.rate_limit(retry_after=61)], []),
    "Retry-After not too long": (Retry(3), gpt, [LIMIT], ["retry-missing"]),
    "told not to": (Retry(3), claude, [faults.http(500, headers={"x-should-retry": "false"})], []),
    "deadline near": (Retry(5, backoff=Backoff(1), deadline=6), retrying(gpt), [DOWN], []),
    "deadline past": (Retry(3, deadline=20), retrying(gpt), ["hang"], ["retry-past-deadline"]),
}


@pytest.mark.parametrize(("spec", "app", "script", "rules"), CASES.values(), ids=CASES)
def test_retry(llmfault, spec, app, script, rules):
    llmfault.inject(*script)
    llmfault.run(app, "hi")
    assert found(llmfault, spec) == rules


def test_another_targets_faults_are_no_evidence(llmfault):
    llmfault.inject(DOWN)
    llmfault.run(gpt, "hi")
    with pytest.raises(NotExercised, match="target='anthropic'"):
        llmfault.check(Retry(3, target="anthropic"))


def test_jitter_after_the_cap_is_told_how_to_declare_itself(llmfault):
    llmfault.inject(DOWN)
    llmfault.run(retrying(gpt, [1.5, 3]), "hi")
    with pytest.raises(SpecViolation) as raised:
        llmfault.check(Retry(3, backoff=Backoff(1, max=2, jitter=1)))
    declared = Backoff(1, max=2, jitter=1, scale=(1, 1.5))
    assert repr(declared) in raised.value.findings[0].fix
    llmfault.check(Retry(3, backoff=declared))
    with pytest.raises(SpecViolation) as raised:
        llmfault.check(Retry(3, backoff=Backoff(1, max=2, jitter=0.5)))
    assert "scale" not in raised.value.findings[0].fix


@pytest.mark.parametrize(("wait", "rules"), [(1, []), (7, ["retry-wait-too-long"])])
def test_a_retry_may_queue_behind_another_request(llmfault, wait, rules):
    async def ask(prompt, gate):
        with contextlib.suppress(openai.APIError):
            async with gate:
                return await async_gpt(prompt)
        await asyncio.sleep(wait)
        async with gate:
            return await async_gpt(prompt)

    async def both():
        gate = asyncio.Semaphore(1)
        return await asyncio.gather(ask("one", gate), ask("two", gate))

    llmfault.inject(faults.unavailable(), faults.latency(5))
    llmfault.run(both)
    assert llmfault.history.waits == [max(wait, 5)]
    assert found(llmfault, DOUBLING) == rules


@pytest.mark.parametrize(("wait", "rules"), [(30, []), (31, ["retry-wait-too-long"])])
def test_a_retry_may_wait_out_another_requests_retry_after(llmfault, wait, rules):
    llmfault.inject(LIMIT, faults.unavailable())
    llmfault.run(gpt, "one")
    llmfault.run(retrying(gpt, [wait]), "two")
    assert [rule for rule in found(llmfault, DOUBLING) if rule != "retry-missing"] == rules


@pytest.mark.parametrize(("failures", "rules"), [(1, []), (2, ["retry-missing"])])
def test_a_chain_that_is_retried_whole_may_end_at_an_earlier_target(llmfault, failures, rules):
    def ask(prompt):
        with contextlib.suppress(Exception):
            return chain(gpt, claude)(prompt)
        time.sleep(1)
        return gpt(prompt)

    llmfault.inject(faults.unavailable(times=failures), target="openai")
    llmfault.inject(DOWN, target="anthropic")
    llmfault.run(ask, "hi")
    assert found(llmfault, Retry(2)) == rules
