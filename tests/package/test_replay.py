"""Any seed replays the same history."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings

from fixtures import hardened_agent, tutorial_agent
from pytest_llmfault import LLMFault, strategies
from tests.sdks import achat, chat


def on_threads(prompt):
    with ThreadPoolExecutor(3) as pool:
        return [
            job.exception() or job.result()
            for job in [pool.submit(chat, prompt + n) for n in "abc"]
        ]


async def as_tasks(prompt):
    return await asyncio.gather(*(achat(prompt + n) for n in "abc"), return_exceptions=True)


@pytest.mark.parametrize(
    "make_app",
    [
        hardened_agent.make_app,
        tutorial_agent.make_app,
        lambda: on_threads,
        # Older SDKs use anyio's workers, which an earlier test may have started outside any clock.
        pytest.param(lambda: as_tasks, marks=pytest.mark.current_sdks),
    ],
    ids=["hardened", "tutorial", "threads", "tasks"],
)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(plan=strategies.plans())
def test_a_plan_replays_the_same_history(make_app, plan):
    def history():
        with LLMFault() as harness:
            harness.inject(plan)
            harness.run(make_app(), "Hi")
        return [
            (a.request, a.fault, a.started, a.ended, a.outcome, a.reply)
            for a in harness.history.attempts
        ]

    assert history() == history()
