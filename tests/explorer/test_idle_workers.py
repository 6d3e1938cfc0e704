"""Skipping the rounds of idle workers saves time, and changes no verdict."""

import asyncio
import time

import openai
import pytest

from pytest_llmfault import SpecViolation, faults
from pytest_llmfault._explorer.epilogues import LONG_PAUSE
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.explorer import Explorer, SearchMode
from pytest_llmfault._explorer.leaks import LeakWatch
from pytest_llmfault._model.scenarios import Ask, Inject, Scenario, Wait
from pytest_llmfault._specs import Policy
from pytest_llmfault._subjects.functions import as_program
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Conditions, Play
from tests.explorer.pasting import QUICK, reproductions, run_pasted

PERIOD = 10


class Gate:
    """Closes after a failure. A worker calls `on_round` every few seconds."""

    is_closed = False

    def close(self, error):
        self.is_closed = True

    def on_round(self):
        pass


class OpensAfterRounds(Gate):
    def close(self, error):
        self.is_closed, self.rounds_left = True, 300

    def on_round(self):
        if self.is_closed:
            self.rounds_left -= 1
            self.is_closed = self.rounds_left != 0


class OpensAtPolledDeadline(Gate):
    def close(self, error):
        self.is_closed, self.deadline = True, time.monotonic() + 7000

    def on_round(self):
        self.is_closed = self.is_closed and time.monotonic() < self.deadline


class OpensByTimestamp(Gate):
    deadline = 0

    def close(self, error):
        self.deadline = time.time() + 7000

    @property
    def is_closed(self):
        return time.time() < self.deadline


class StaysClosedAfterRateLimit(OpensAfterRounds):
    def close(self, error):
        super().close(error)
        if isinstance(error, openai.RateLimitError):
            self.rounds_left = -1


def app_behind(make_gate):
    async def make_app():
        client, gate = openai.AsyncOpenAI(timeout=30, max_retries=0), make_gate()

        async def work():
            while True:
                await asyncio.sleep(PERIOD)
                gate.on_round()

        async def ask(prompt):
            if gate.is_closed:
                return None
            try:
                messages = [{"role": "user", "content": prompt}]
                reply = await client.chat.completions.create(model="gpt-4o", messages=messages)
            except openai.APIError as error:
                gate.close(error)
                return None
            return reply.choices[0].message.content

        worker = asyncio.create_task(work())
        yield ask
        worker.cancel()

    return make_app


async def make_app_that_stays_closed():
    async for ask in app_behind(Gate)():
        yield ask


def explore(llmfault, make_gate, *scenarios):
    """The example of each rule that is broken."""
    program = as_program(app_behind(make_gate))
    with Executor(program, Conditions(llmfault._simulation)) as executor:
        mode = SearchMode(name="verify", shrinks_to_other_faults=False)
        explorer = Explorer(executor, Policy(), mode, LeakWatch())
        explorer.prompts = ("First question", "Second question")
        for actions in scenarios:
            finish(explorer.attempt(Scenario(actions)))
        finish(explorer.shrink_failures())
    return {bug.rule: trial.observation for bug, trial in explorer.failing_examples().items()}


def failed_call(fault):
    return Inject((fault,)), Ask("First question")


@pytest.mark.parametrize("gate", [OpensAfterRounds, OpensAtPolledDeadline, OpensByTimestamp])
def test_an_application_that_recovers_late_is_not_accused(llmfault, gate):
    assert explore(llmfault, gate, failed_call(faults.unavailable())) == {}


def test_a_smaller_example_that_only_skipping_makes_fail_is_not_shown(llmfault):
    real = Ask("Second question"), *failed_call(faults.rate_limit())
    found = explore(llmfault, StaysClosedAfterRateLimit, real, failed_call(faults.unavailable()))

    assert [fault.kind for fault in found["no-recovery"].scenario.faults] == ["rate_limit"]
    assert not found["no-recovery"].skipped_rounds


@pytest.mark.parametrize(
    ("play", "is_exhaustive", "skips"),
    [
        (Play(Scenario((LONG_PAUSE,))), False, True),
        (Play(Scenario((LONG_PAUSE,))), True, False),
        (Play(Scenario((LONG_PAUSE,)), every_round=True), False, False),
        (Play(Scenario((Wait(7200, since="openai"),))), False, False),
    ],
)
def test_which_waits_skip_rounds(llmfault, play, is_exhaustive, skips):
    rounds = []

    class Counting(Gate):
        def on_round(self):
            rounds.append(time.monotonic())

    conditions = Conditions(llmfault._simulation, exhaustive=is_exhaustive)
    with Executor(as_program(app_behind(Counting)), conditions) as executor:
        observation = finish(executor.observe(play))

    assert observation.skipped_rounds == skips
    assert len(rounds) < 100 if skips else len(rounds) >= 7200 / PERIOD - 1


def test_a_workers_handler_is_recorded_after_many_idle_rounds(llmfault):
    async def work():
        for _ in range(200):
            await asyncio.create_task(asyncio.sleep(1))
        client = openai.AsyncOpenAI(max_retries=0)
        try:
            await client.responses.create(model="gpt-4o", input="Hello")
        except openai.APIError:
            return

    llmfault.inject(faults.unavailable())
    asyncio.run(work())

    handlers = llmfault._simulation.provider.record().handlers
    assert [(run.kind, run.attempt) for run in handlers] == [("except", 1)]


@pytest.mark.slow
def test_the_reproduction_fails_until_the_bug_is_fixed(llmfault):
    with pytest.raises(SpecViolation) as caught:
        llmfault.verify(make_app_that_stays_closed, settings=QUICK)
    source = reproductions(caught.value)["no-recovery"]

    with pytest.raises(SpecViolation, match="no-recovery"):
        run_pasted(source)
    run_pasted(source, make_app_that_stays_closed=app_behind(OpensAfterRounds))
