"""The reproduction of a cancellation's bug fails on that bug, and passes once it is fixed."""

import asyncio
from contextlib import suppress

import hypothesis
import openai
import pytest

from pytest_llmfault import SpecViolation
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._model.scenarios import Ask, Cancel, Scenario
from tests.explorer.pasting import reproductions, run_pasted
from tests.specs.apps import ERRORS, async_gpt, user

DIRECTED = hypothesis.settings(database=None, phases=[])
SHRUNK = hypothesis.settings(database=None, phases=[hypothesis.Phase.shrink])


@pytest.fixture(autouse=True)
def _only_callers_who_leave(monkeypatch):
    async def attempt_some(explorer, scenarios):
        for scenario in scenarios:
            if sum(isinstance(action, Cancel) for action in scenario.actions) == 1:
                await explorer.attempt(scenario)

    monkeypatch.setattr(Explorer, "attempt_all", attempt_some)


class App:
    is_fixed = False

    def __init__(self):
        self.tasks = []

    def start(self, prompt):
        async def job():
            await asyncio.sleep(0.5)
            with suppress(*ERRORS):
                return await async_gpt(prompt)
            return "Sorry."

        self.tasks.append(asyncio.create_task(job()))
        return self.tasks[-1]


class FallsBack(App):
    async def __call__(self, prompt):
        try:
            return await self.first_try(prompt)
        except asyncio.CancelledError:
            if self.is_fixed:
                raise
            return await async_gpt(prompt)

    async def first_try(self, prompt):
        return await async_gpt(prompt)


class WaitsBeforeItAsks(FallsBack):
    async def first_try(self, prompt):
        await asyncio.sleep(3)
        return await async_gpt(prompt)


class Shields(App):
    async def __call__(self, prompt):
        task = self.start(prompt)
        return await (task if self.is_fixed else asyncio.shield(task))


class YieldsBeforeItAsks(App):
    async def __call__(self, prompt):
        task = self.start(prompt)
        try:
            yield ""
            yield await task
        finally:
            if self.is_fixed:
                task.cancel()


@pytest.mark.parametrize("app", [FallsBack, WaitsBeforeItAsks, Shields, YieldsBeforeItAsks])
@pytest.mark.parametrize("settings", [DIRECTED, SHRUNK], ids=["as found", "shrunk"])
def test_the_reproduction_passes_once_the_bug_is_fixed(llmfault, monkeypatch, app, settings):
    with pytest.raises(SpecViolation) as raised:
        llmfault.verify(app, strict=True, settings=settings)
    source = reproductions(raised.value)["cancel-ignored"]
    with pytest.raises(SpecViolation, match="cancel-ignored"):
        run_pasted(source)
    monkeypatch.setattr(app, "is_fixed", True)
    run_pasted(source)


def test_a_drawn_scenario_that_stops_at_a_cancel_is_completed(llmfault, monkeypatch):
    async def attempt_one(explorer, scenarios):
        await explorer.attempt(Scenario((Cancel(1), Ask("Hi"))))

    monkeypatch.setattr(Explorer, "attempt_all", attempt_one)
    with pytest.raises(SpecViolation) as raised:
        llmfault.verify(WaitsBeforeItAsks, settings=SHRUNK)
    monkeypatch.setattr(WaitsBeforeItAsks, "is_fixed", True)
    run_pasted(reproductions(raised.value)["cancel-ignored"])


class TitlesTheChatLater(App):
    async def __call__(self, prompt):
        async def title():
            await asyncio.sleep(2)
            with suppress(*ERRORS):
                await create(model="gpt-4o-mini", messages=user(f"A title for: {prompt}"))

        create = openai.AsyncOpenAI(timeout=30, max_retries=0).chat.completions.create
        self.tasks.append(asyncio.create_task(title()))
        return await async_gpt(prompt)


def test_a_job_that_outlives_every_call_may_outlive_a_cancelled_one(llmfault):
    coverage = llmfault.verify(TitlesTheChatLater, strict=True, settings=DIRECTED)
    assert "latency" in coverage.kinds
