"""A limiter that is still widening has recovered. One that stands still has not."""

import asyncio
import time

import hypothesis
import openai
import pytest

from pytest_llmfault import SpecViolation
from pytest_llmfault._explorer.explorer import Explorer
from tests.explorer.pasting import reproductions, run_pasted
from tests.specs.apps import ERRORS, user

DIRECTED = hypothesis.settings(database=None, phases=[])


@pytest.fixture(autouse=True)
def _only_an_outage_before_a_crowd(monkeypatch):
    async def attempt_one(explorer, scenarios):
        for scenario in [each for each in scenarios if "many failures" in each.clause][:1]:
            await explorer.attempt(scenario)

    monkeypatch.setattr(Explorer, "attempt_all", attempt_one)


class Additive:
    """Halves its limit on an error, and adds one for each success. It also has a cache."""

    def __init__(self):
        self.client = openai.AsyncOpenAI(timeout=30, max_retries=0)
        self.changed = asyncio.Condition()
        self.limit, self.running, self.successes, self.answers = 16, 0, 0, {}

    async def __call__(self, prompt):
        if prompt not in self.answers:
            await self.enter()
            try:
                reply = await self.client.chat.completions.create(
                    model="gpt-4o", messages=user(prompt)
                )
                self.answers[prompt] = reply.choices[0].message.content
                self.successes += 1
                self.limit = min(16, self.limit + self.increase())
            except ERRORS:
                self.limit = max(1, self.limit // 2)
                raise
            finally:
                self.running -= 1
                async with self.changed:
                    self.changed.notify_all()
        return self.answers[prompt]

    async def enter(self):
        async with self.changed:
            await self.changed.wait_for(lambda: self.running + 1 <= self.limit)
            self.running += 1

    def increase(self):
        return 1


class OnePerWindow(Additive):
    def increase(self):
        return 1 / self.limit


class OnePerFifty(Additive):
    def increase(self):
        return int(self.successes % 50 == 0)


class OnePerMinute(Additive):
    widened = float("-inf")

    def increase(self):
        if time.monotonic() < self.widened + 60:
            return 0
        self.widened = time.monotonic()
        return 1


class TurnsCallsAway(Additive):
    async def enter(self):
        if self.running >= self.limit:
            raise RuntimeError("too busy")
        self.running += 1


class SpacesItsRequests(OnePerWindow):
    free_at = 0

    async def enter(self):
        now = time.monotonic()
        self.free_at = max(now, self.free_at) + (16 - self.limit) / 10
        await asyncio.sleep(self.free_at - now)
        self.running += 1


class NeverWidens(Additive):
    def increase(self):
        return 0


class TurnsCallsAwayForEver(TurnsCallsAway, NeverWidens):
    pass


@pytest.mark.parametrize(
    "app", [Additive, OnePerWindow, OnePerFifty, OnePerMinute, TurnsCallsAway, SpacesItsRequests]
)
def test_a_limiter_that_widens_again_passes(llmfault, app):
    coverage = llmfault.verify(app, strict=True, settings=DIRECTED)
    assert "unavailable" in coverage.kinds


@pytest.mark.parametrize(
    ("app", "fixed"), [(NeverWidens, OnePerWindow), (TurnsCallsAwayForEver, TurnsCallsAway)]
)
def test_a_limiter_that_stays_narrow_fails(llmfault, app, fixed):
    with pytest.raises(SpecViolation) as raised:
        llmfault.verify(app, settings=DIRECTED)
    ((rule, source),) = reproductions(raised.value).items()
    assert rule == "no-recovery"
    with pytest.raises(SpecViolation, match=rule):
        run_pasted(source)
    run_pasted(source, **{app.__name__: fixed})
