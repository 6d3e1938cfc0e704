"""A call that runs out of time before it asks a model has not been refused by a breaker."""

import asyncio

import openai
import pytest

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.breakers import breaker_changes


async def send(model, prompt):
    async with openai.AsyncOpenAI(max_retries=0) as client:
        messages = [{"role": "user", "content": prompt}]
        reply = await client.chat.completions.create(model=model, messages=messages)
        return reply.choices[0].message.content


async def chain(prompt, pause, skips_backup):
    try:
        return await send("gpt-4o", prompt)
    except openai.APIError:
        await asyncio.sleep(pause)
    if skips_backup:
        return "Sorry."
    try:
        return await send("gpt-4o-mini", prompt)
    except openai.APIError:
        return "Sorry."


async def with_timeout(work):
    async with asyncio.timeout(5):
        return await work


async def with_wait_for(work):
    return await asyncio.wait_for(work, 5)


def states_of_the_backup(llmfault, limit, *, pause, skips_backup):
    async def ask(prompt, pause=1, skips_backup=False):
        try:
            return await limit(chain(prompt, pause, skips_backup))
        except TimeoutError:
            return "Sorry."

    llmfault.outage(faults.unavailable())
    llmfault.run(ask, "Who signs for a parcel?")
    llmfault.run(ask, "Where is my refund?", pause, skips_backup)
    changes = breaker_changes(Analysis(llmfault._simulation.provider.record()))
    return [change.state for change in changes if change.target.endswith("mini")]


@pytest.mark.parametrize("limit", [with_timeout, with_wait_for])
def test_a_swallowed_deadline_is_no_open_breaker(llmfault, limit):
    assert states_of_the_backup(llmfault, limit, pause=9, skips_backup=False) == []


def test_a_skip_in_good_time_is_one(llmfault):
    assert states_of_the_backup(llmfault, with_timeout, pause=1, skips_backup=True) == ["open"]
