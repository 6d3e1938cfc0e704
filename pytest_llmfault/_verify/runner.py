"""Plays one scenario on a fresh application, in a simulation of its own."""

import asyncio
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, field, replace
from textwrap import fill
from typing import Any, Self, TypeVar

from pytest_llmfault._clock import Stuck
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.scenarios import (
    Action,
    Ask,
    AskTogether,
    Cancel,
    Heal,
    Inject,
    Outage,
    Scenario,
    Wait,
)
from pytest_llmfault._model.services import Undeclared
from pytest_llmfault._model.targets import Target
from pytest_llmfault._reports import plain
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._verify.factories import Factory, NeedsLoop
from pytest_llmfault._workspace import Workspace, uninterrupted

__tracebackhide__ = True

T = TypeVar("T")
_MOST_DEADLOCKS = 10  # in one scenario, whose teardown may run into more of them
_MOMENT = 1e-6  # Simulated time moves only when every task and thread waits.
Play = tuple[Scenario, tuple[Action, ...]]  # a scenario and its epilogue


@dataclass
class Run:
    """A scenario, and what came of it."""

    scenario: Scenario
    played: list[Action] = field(default_factory=list)  # with each wait as long as it proved to be
    record: Record = field(default_factory=Record)
    # The run as it was before its epilogue, if it had one and got that far.
    _body: "Run | None" = None

    @property
    def body(self) -> "Run":
        return self._body or self

    def compare_with(self, control: Record | None) -> None:
        for run in {id(run): run for run in (self, self.body)}.values():
            run.record = replace(run.record, control=control)


class Runner:
    """`play` is a coroutine so that `verify` and `averify` can share all that is built on it.

    It suspends only `on_running_loop`. Otherwise `finish` runs it, with no event loop.
    """

    is_isolated = False

    def __init__(
        self, simulation: Simulation, make_app: Callable[..., Any], *, on_running_loop: bool = False
    ) -> None:
        self.simulation = simulation
        self.factory = Factory(make_app)
        self.ignore: tuple[str, ...] = ()  # Ignoring `invalid-request` also changes the provider.
        self.tolerated_defects: tuple[str, ...] = ()
        self.on_running_loop = on_running_loop
        self.is_async = False  # known after the first call
        self.usual_requests = 0  # the most that a healthy call was seen to make
        self.changes_files = False
        self.refused_hosts: set[str] = set()
        self.refused_programs: set[str] = set()
        self.undeclared: dict[str, Undeclared] = {}  # by origin, from every scenario
        self._has_called = False
        self._is_interrupted = False
        self._exits = ExitStack()
        self._first_workspace: Workspace | None = None
        # One loop for all scenarios: a module's semaphore or client is tied to the first it meets.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    @property
    def uses_loop(self) -> bool:
        return self.on_running_loop or self.is_async or self.factory.is_async

    def __enter__(self) -> Self:
        # This one is for what the application does between scenarios, or as its loop closes.
        self._exits.enter_context(Workspace(self._roots, is_search=True))
        self._exits.callback(self._runner.close)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception):
            for note in self.notes():
                text = fill(plain(note), 96, break_long_words=False, break_on_hyphens=False)
                error.add_note(f"\n{text}")
        self._exits.__exit__(kind, error, traceback)

    def _roots(self) -> list[object]:
        """The objects, beside modules, that every scenario shares."""
        setup = self.simulation.shared_setup
        return [self.factory.make_app, *((call.args, call.keywords) for _, call in setup)]

    def _workspace(self) -> AbstractContextManager[Workspace]:
        workspace = Workspace(self._roots, can_redo=self._first_workspace is None)
        self._first_workspace = self._first_workspace or workspace
        return workspace

    def redo_first_changes(self) -> bool:
        """Gives later scenarios the files as the first left them. False if it changed none."""
        return self._first_workspace is not None and self._first_workspace.redo()

    def notes(self) -> list[str]:
        return [f"Not checked: {each}" for each in self.unchecked()]

    def unchecked(self) -> list[str]:
        advice = [each.advice for each in self.undeclared.values()]
        if self.refused_hosts and not self.simulation.project.confinement:
            advice.append(
                f"What follows a connection to {', '.join(sorted(self.refused_hosts))}. That was "
                "refused, since every scenario would repeat it. Simulate the host with "
                "llmfault.service(), or allow it with llmfault.confine(allow_hosts=[...])."
            )
        if self.refused_programs:
            advice.append(
                f"What follows from starting {', '.join(sorted(self.refused_programs))}. That was "
                "refused after a tool call that the simulation had made up, since it could not be "
                "undone. If it is harmless, call llmfault.confine(allow_subprocess=True) first."
            )
        return advice

    def expect(self, plays: Iterable[Play]) -> None:
        """Says what will be played next, for a runner that can begin with it sooner."""

    async def play(
        self,
        scenario: Scenario,
        epilogue: tuple[Action, ...] = (),
        prepare: Callable[[], object] | None = None,
    ) -> Run:
        """`prepare` is called in the scenario's simulation, before the application is built."""
        run = Run(replace(scenario, actions=scenario.actions + epilogue))
        work = functools.partial(self._play, run, scenario if epilogue else None, prepare)
        if self.on_running_loop:
            await work(on_loop=True)
        elif self.uses_loop:
            self._refuse_running_loop()
            self._run_on_own_loop(work(on_loop=True))
        else:
            with suppress(NeedsLoop, _TurnedAsync):
                await work(on_loop=False)
            if self.uses_loop:  # The first scenario must be played as the later ones will be.
                return await Runner.play(self, scenario, epilogue, prepare)
        return run

    def _run_on_own_loop(self, work: Coroutine[Any, Any, None]) -> None:
        """A deadlock stops the loop with the scenario's task still waiting, to be cancelled."""
        task = self._runner.get_loop().create_task(work)
        for _ in range(_MOST_DEADLOCKS):
            try:
                task.get_loop().run_until_complete(task)
            except Stuck:
                pass
            except KeyboardInterrupt:
                self._is_interrupted = True
            if not task.cancel():
                break
        if self._is_interrupted:
            with suppress(BaseException):
                task.result()
            raise KeyboardInterrupt
        task.result()

    async def _play(
        self, run: Run, body: Scenario | None, prepare: Callable[[], object] | None, on_loop: bool
    ) -> None:
        simulation = self.simulation.nested(run.scenario.seed, self.ignore, self.tolerated_defects)
        failed_assertion = record = None
        try:
            with self._workspace() as workspace, simulation:
                simulation.mark_repeated()
                if self.usual_requests:
                    simulation.provider.runaways.expect(self.usual_requests)
                if prepare:
                    prepare()
                earlier_tasks = asyncio.all_tasks() if on_loop else set()
                await self._use_application(run, body, simulation, on_loop)
                if on_loop and asyncio.all_tasks() - earlier_tasks:
                    record = simulation.provider.record()
                    await _let_tasks_settle(simulation)
        except (HarnessError, Stuck):
            if simulation.provider.record().halt is None:
                raise
        except AssertionError as error:
            if simulation.provider.sources.raised_at(error) is None:
                raise
            failed_assertion = error
        finally:
            if simulation.has_started:
                self.undeclared = simulation.provider.services.undeclared | self.undeclared
                self.refused_hosts.update(simulation.provider.outside.refused)
                self.refused_programs.update(simulation.provider.outside.refused_programs)
                self.changes_files |= bool(workspace.changed)
        run.record = replace(
            record or simulation.provider.record(), failed_assertion=failed_assertion
        )

    async def _use_application(
        self, run: Run, body: Scenario | None, simulation: Simulation, on_loop: bool
    ) -> None:
        async with AsyncExitStack() as exits:
            ask = await self.factory.build(
                exits, lambda: simulation.make_harness(simulation), on_loop
            )
            try:
                await self._take_actions(run, body, simulation, ask, on_loop)
            except (_TurnedAsync, KeyboardInterrupt, asyncio.CancelledError) as error:
                if self._is_interrupted or not isinstance(error, asyncio.CancelledError):
                    # Raised into the factory, it would skip the code after a bare `yield`.
                    with suppress(Exception):
                        await exits.aclose()
                raise
            with uninterrupted():
                await exits.aclose()

    async def _take_actions(
        self, run: Run, body: Scenario | None, simulation: Simulation, ask: Any, on_loop: bool
    ) -> None:
        for action in run.scenario.actions:
            if body and len(run.played) == len(body.actions):
                run._body = Run(body, list(run.played), simulation.provider.record())
            run.played.append(action := _resolved(action, simulation))
            await _act(action, simulation, self._watched(ask), on_loop)

    def _watched(self, ask: Callable[[str], Any]) -> Callable[[str], Any]:
        if self._has_called:
            return ask

        # Only its result tells whether `lambda prompt: agent.ask(prompt)` is async.
        @functools.wraps(ask, updated=())
        def watched(prompt: str) -> Any:
            self._has_called = True
            value = ask(prompt)
            self.is_async = inspect.isawaitable(value) or isinstance(value, AsyncIterator)
            if self.is_async and not self.on_running_loop and not self.factory.is_async:
                if inspect.iscoroutine(value):
                    value.close()
                self._refuse_running_loop()
                raise _TurnedAsync
            return value

        watched.__name__ = getattr(ask, "__name__", type(ask).__name__)
        return watched

    def _refuse_running_loop(self) -> None:
        if asyncio._get_running_loop():
            raise _WrongLoop


class _TurnedAsync(BaseException):
    """The first call needs an event loop. `run` would capture an `Exception`."""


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


async def _act(
    action: Action, simulation: Simulation, ask: Callable[[str], Any], on_loop: bool
) -> None:
    match action:
        case Inject(faults, target):
            simulation.inject(faults, simulation.target(target))
        case Outage(fault, target):
            simulation.outage(fault, simulation.target(target))
        case Heal(target):
            simulation.heal(simulation.target(target))
        case Cancel(after):
            simulation.cancel(after)
        case Wait(seconds) if on_loop:
            await asyncio.sleep(seconds)
        case Wait(seconds):
            simulation.provider.clock.advance(seconds)
        case Ask(prompt):
            await simulation.arun(ask, prompt) if on_loop else simulation.run(ask, prompt)
        case AskTogether(prompts) if on_loop:
            await asyncio.gather(*(simulation.arun(ask, prompt) for prompt in prompts))
        case AskTogether(prompts):
            with ThreadPoolExecutor(len(prompts)) as threads:
                list(threads.map(functools.partial(simulation.run, ask), prompts))


async def _let_tasks_settle(simulation: Simulation) -> None:
    """A task that is ready to run would go on in the next scenario, and take its faults.

    Once it has ended or waits, the clock can deal with it. What it does until then is not judged.
    """
    errors = len(simulation.provider.errors)
    simulation.heal(Target())
    await asyncio.sleep(_MOMENT)
    del simulation.provider.errors[errors:]


def _resolved(action: Action, simulation: Simulation) -> Action:
    """Turns a wait that counts from a target's last failure into one that counts from now."""
    if not isinstance(action, Wait) or not action.since:
        return action
    target, now = Target.parse(action.since), simulation.provider.clock.now
    failures = (
        attempt.ended or 0
        for attempt in simulation.provider.journal.attempts
        if attempt.outcome != "ok" and target.matches(attempt.request)
    )
    return Wait(max(round(max(failures, default=now) + action.seconds - now, 6), 0))
