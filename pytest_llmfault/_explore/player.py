"""Plays one scenario on a fresh application, in a harness of its own."""

import asyncio
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pytest_llmfault._harness.harness import LLMFault
from pytest_llmfault._model.errors import HarnessError, Runaway
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.scenarios import (
    Action,
    Ask,
    AskTogether,
    Heal,
    Inject,
    Outage,
    Scenario,
    Wait,
)
from pytest_llmfault._model.targets import Target

__tracebackhide__ = True

T = TypeVar("T")

_SHAPE = "make_app() must take no arguments and return ask(prompt), as `lambda: Agent().ask` does."


@dataclass
class Run:
    """A scenario, and what came of it."""

    scenario: Scenario
    played: list[Action] = field(default_factory=list)  # with each wait as long as it proved to be
    record: Record = field(default_factory=Record)
    runaway: Runaway | None = None


class Player:
    """`play` is a coroutine so that `verify` and `averify` can share all that is built on it.

    It suspends only `on_running_loop`. Otherwise `finish` runs it, with no event loop.
    """

    def __init__(
        self, harness: LLMFault, make_app: Callable[[], Any], *, on_running_loop: bool = False
    ) -> None:
        if not callable(make_app):
            raise TypeError(f"{_SHAPE} Got {make_app!r}.")
        self.harness = harness
        self.make_app = make_app
        self.on_running_loop = on_running_loop
        self.is_async = False  # known after the first call
        self.awaits_factory = inspect.iscoroutinefunction(make_app)
        self._has_called = False
        # One loop for all scenarios: a module's semaphore or client is tied to the first it meets.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    @property
    def uses_loop(self) -> bool:
        return self.on_running_loop or self.is_async or self.awaits_factory

    def close(self) -> None:
        self._runner.close()

    async def play(self, scenario: Scenario) -> Run:
        if self.on_running_loop:
            return await self._play_on_loop(scenario)
        if self.uses_loop:
            self._refuse_running_loop()
            return self._runner.run(self._play_on_loop(scenario))
        with self._forked(scenario) as (fork, run):
            ask = self._checked(self._build())
            for action in _prepared(fork, run):
                if isinstance(action, Wait):
                    fork.clock.advance(action.seconds)
                else:
                    for prompt in _prompts(action):
                        fork.run(ask, prompt)
        return run

    async def _play_on_loop(self, scenario: Scenario) -> Run:
        with self._forked(scenario) as (fork, run):
            built = self._build()
            if inspect.isawaitable(built):
                self.awaits_factory, built = True, await built
            ask = self._checked(built)
            for action in _prepared(fork, run):
                if isinstance(action, Wait):
                    await asyncio.sleep(action.seconds)
                elif isinstance(action, Ask):
                    await fork.arun(ask, action.prompt)
                else:
                    await asyncio.gather(*(fork.arun(ask, prompt) for prompt in action.prompts))
        return run

    @contextmanager
    def _forked(self, scenario: Scenario) -> Iterator[tuple[LLMFault, Run]]:
        run = Run(scenario)
        try:
            with self.harness._fork(seed=scenario.seed) as fork:
                try:
                    yield fork, run
                finally:
                    run.record = fork._record()
        except Runaway as runaway:
            run.runaway = runaway

    def _build(self) -> Any:
        try:
            return self.make_app()
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:
                error.add_note(_SHAPE)
            raise

    def _checked(self, ask: Any) -> Callable[[str], Any]:
        if not callable(ask):
            if inspect.iscoroutine(ask):
                ask.close()
            raise TypeError(f"{_SHAPE} It returned {ask!r}.")
        if self._has_called:
            return ask  # type: ignore[no-any-return]

        # Only its result tells whether `lambda prompt: agent.ask(prompt)` is async.
        @functools.wraps(ask, updated=())
        def watched(prompt: str) -> Any:
            self._has_called = True
            value = ask(prompt)
            self.is_async = inspect.isawaitable(value) or isinstance(value, AsyncIterator)
            if self.is_async and not self.on_running_loop and not self.awaits_factory:
                self._refuse_running_loop(value)
            return value

        return watched

    def _refuse_running_loop(self, value: object = None) -> None:
        if asyncio._get_running_loop():
            if inspect.iscoroutine(value):
                value.close()
            raise _WrongLoop


class _WrongLoop(BaseException):
    """Not an `Exception`, which `run` would capture as the application's."""


def finish(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends."""
    try:
        work.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    except _WrongLoop:
        raise HarnessError(
            "verify() was given an async application while an event loop is running. "
            "Write `await llmfault.averify(...)` instead."
        ) from None
    raise AssertionError("a scenario suspended outside an event loop")


def _prepared(fork: LLMFault, run: Run) -> Iterator[Ask | AskTogether | Wait]:
    """Sets up the faults as their turns come, and yields the actions that take time."""
    for action in run.scenario.actions:
        if isinstance(action, Wait) and action.since:
            action = replace(action, seconds=_remaining(action, fork._record()), since=None)
        run.played.append(action)
        match action:
            case Inject(faults, target):
                fork.inject(*faults, target=target)
            case Outage(fault, target):
                fork.outage(fault, target=target)
            case Heal(target):
                fork.heal(target)
            case _:
                yield action


def _remaining(wait: Wait, record: Record) -> float:
    target = Target.parse(wait.since)
    failures = (
        attempt.ended or 0
        for attempt in record.attempts
        if attempt.outcome != "ok" and target.matches(attempt.request)
    )
    return max(round(max(failures, default=record.now) + wait.seconds - record.now, 6), 0)


def _prompts(action: Ask | AskTogether) -> tuple[str, ...]:
    return (action.prompt,) if isinstance(action, Ask) else action.prompts
