"""A call that is stopped on its way to a target does not show that a breaker refused it."""

import asyncio

import openai
import pytest

from pytest_llmfault import faults
from pytest_llmfault.specs import Breaker
from tests.specs.apps import user
from tests.specs.edges.support import UNSEEN, verdict

ON_MINI = Breaker("openai/gpt-4o-mini", fail_max=3, reset_timeout=45)


def trying(models, deadline=None, queueing=0):
    async def ask(prompt):
        async with openai.AsyncOpenAI(max_retries=0) as client, asyncio.timeout(deadline):
            await asyncio.sleep(queueing)
            for model in models:
                try:
                    return await client.chat.completions.create(model=model, messages=user(prompt))
                except openai.APIError:
                    await asyncio.sleep(2)
        return None

    return ask


@pytest.mark.parametrize("queueing", [0, 5], ids=["between two models", "before any request"])
@pytest.mark.parametrize("by_caller", [True, False], ids=["by its caller", "by its deadline"])
def test_a_cancelled_call(llmfault, by_caller, queueing):
    models = "gpt-4o", "gpt-4o-mini"
    llmfault.inject(faults.unavailable(times=2 if queueing else 3))
    llmfault.run(trying(models), "First")
    if by_caller:
        llmfault.cancel(1)
    assert llmfault.run(trying(models, None if by_caller else 1, queueing), "Second").error
    assert verdict(llmfault, ON_MINI) == UNSEEN
    assert llmfault.history.metrics().breaker_changes == []


def test_one_that_had_already_passed_the_target_over(llmfault):
    llmfault.inject("unavailable", "ok", "hang")
    llmfault.run(trying(["gpt-4o-mini", "gpt-4o"]), "First")
    llmfault.cancel(1)
    llmfault.run(trying(["gpt-4o"]), "Second")
    assert verdict(llmfault, ON_MINI) == ["breaker-opened-early"]
