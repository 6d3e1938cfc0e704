"""What counts as a retry, and what only looks like one."""

import asyncio
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import openai
import pytest

from pytest_llmfault import faults, specs
from tests.specs.apps import async_gpt, chain, claude, found, gpt, retrying, sorry


def test_waits_are_exact_without_run(llmfault):
    llmfault.inject(faults.rate_limit(retry_after=30, times=2))
    retrying(gpt)("hi")
    assert llmfault.history.waits == [30, 30]


def test_calling_twice_without_run_is_no_retry(llmfault):
    llmfault.inject(faults.auth_error(), faults.rate_limit(retry_after=30))
    for _ in range(2):
        with pytest.raises(openai.APIError):
            gpt("hi")
    gpt("hi")
    assert llmfault.history.waits == []
    assert found(llmfault) == []


def test_two_calls_are_never_confused(llmfault):
    llmfault.inject(faults.auth_error())
    llmfault.run(gpt, "hi")
    time.sleep(1)
    llmfault.run(gpt, "hi")
    assert llmfault.history.waits == []


def test_a_shortened_prompt_is_a_new_step(llmfault):
    llmfault.inject(faults.context_overflow())
    llmfault.run(chain(gpt, lambda prompt: gpt(prompt[:4])), "a long prompt")
    assert found(llmfault) == []


@pytest.mark.parametrize("failures", [1, 3])
def test_a_batch_of_one_prompt_holds_no_retry(llmfault, failures):
    def batch():
        return [chain(gpt, sorry)("hi") for _ in range(3)]

    llmfault.run(batch)
    llmfault.inject(faults.bad_request(times=failures))
    llmfault.run(batch)
    assert found(llmfault) == []


def test_a_batch_that_runs_the_chain_for_each_item_holds_no_retry(llmfault):
    def batch():
        return [chain(retrying(gpt), claude, sorry)("hi") for _ in range(2)]

    llmfault.run(batch)
    llmfault.outage(faults.rate_limit(retry_after=7))
    llmfault.run(batch)
    assert found(llmfault, specs.Retry(3, target="openai")) == []


def test_a_slow_answer_shows_a_batch_too(llmfault):
    llmfault.inject(faults.latency(5), faults.bad_request(times=2))
    llmfault.run(lambda: " ".join(chain(gpt, sorry)("hi") for _ in range(3)))
    assert found(llmfault) == []


def test_one_reply_split_into_a_list_is_no_batch(llmfault):
    llmfault.reply("red\nblue")
    llmfault.inject(faults.rate_limit(retry_after=7))
    llmfault.run(lambda: retrying(gpt, obey=False)("hi").splitlines())
    assert found(llmfault) == ["retry-after-ignored"]


def test_concurrent_like_prompts_keep_their_own_retries(llmfault):
    async def ask(wait):
        try:
            return await async_gpt("hi")
        except openai.APIError:
            await asyncio.sleep(wait)
            return await async_gpt("hi")

    async def batch():
        return await asyncio.gather(ask(1), ask(5))

    llmfault.inject(faults.unavailable(times=2))
    llmfault.run(batch)
    assert llmfault.history.waits == [1, 5]


def test_a_retry_after_the_applications_own_timeout_is_one(llmfault):
    async def ask(prompt):
        for wait in (1, 2, 0):
            try:
                return await asyncio.wait_for(async_gpt(prompt), 10)
            except TimeoutError:
                await asyncio.sleep(wait)
        return None

    llmfault.inject(faults.hang(times=2))
    llmfault.run(ask, "hi")
    assert llmfault.history.waits == [1, 2]
    assert found(llmfault, specs.Retry(3, backoff=specs.Backoff(1)), specs.Timeouts(read=10)) == []


def test_a_request_left_in_a_thread_was_given_up(llmfault):
    pool = ThreadPoolExecutor()

    def impatient(prompt):
        return pool.submit(gpt, prompt, timeout=None).result(10)

    llmfault.inject(faults.hang())
    llmfault.run(chain(impatient, claude), "hi")
    policy = specs.Fallback("openai", "anthropic"), specs.Timeouts(read=10, total=10)
    assert found(llmfault, *policy) == []
    pool.shutdown()
    assert llmfault.history.attempts[0].endless
    assert found(llmfault, *policy) == []


REBUILT = {
    "the time": lambda: {"instructions": f"It is {datetime.now():%H:%M:%S}."},
    "a trace id": lambda: {"user": str(uuid.uuid4())},
    "metadata": lambda: {"metadata": {"at": str(random.random())}},
    "an option": lambda: {"max_output_tokens": 100 + int(time.monotonic()) % 100},
}


@pytest.mark.current_sdks
@pytest.mark.parametrize("wait", [0, 2])
@pytest.mark.parametrize("extras", REBUILT.values(), ids=REBUILT)
def test_a_body_that_is_built_anew_for_each_try(llmfault, extras, wait):
    client = openai.OpenAI(max_retries=0)

    def ask(prompt):
        own = {"metadata": {"id": uuid.uuid4().hex}} | extras()
        return client.responses.create(model="gpt-4o", input=prompt, **own).output_text

    llmfault.inject(faults.rate_limit(retry_after=30))
    llmfault.run(retrying(ask, [wait], obey=False), "hi")
    assert found(llmfault) == ["retry-after-ignored"]
