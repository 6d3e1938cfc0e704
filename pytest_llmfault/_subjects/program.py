"""A subject that is started anew for each scenario, and then called."""

import asyncio
import functools
import inspect
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pytest_llmfault._clock import Stuck
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.scenarios import Action, Ask, replies_in
from pytest_llmfault._model.targets import Target
from pytest_llmfault._provider.exceptions import as_raised
from pytest_llmfault._provider.recorder import Recorder
from pytest_llmfault._reports.source import SourceWriter
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._subjects import actions, process_wide, served
from pytest_llmfault._subjects.actions import Invoke
from pytest_llmfault._subjects.leftovers import LeftoverTasks
from pytest_llmfault._subjects.subject import Conditions, OpenWorkspace, Play, RecorderMode, Subject
from pytest_llmfault._workspace import Workspace, WrittenFiles, uninterrupted

__tracebackhide__ = True

T = TypeVar("T")

_MOST_DEADLOCKS = 10  # in one scenario, whose teardown may run into more of them
_MOMENT = 1e-6  # Simulated time moves only when every task and thread waits.


class NeedsLoop(BaseException):
    """The program has turned out to be async, so its scenario starts again on an event loop.

    This is not an `Exception`, which would be captured as the outcome of a call.
    """


class _WrongLoop(BaseException):
    """`verify` met an async program on a running loop. As an `Exception`, it would be captured."""


@dataclass
class _PlayState:
    """How far one scenario has got."""

    play: Play
    simulation: Simulation
    on_loop: bool
    may_skip_rounds: bool
    played: list[Action] = field(default_factory=list)
    before_epilogue: Observation | None = None
    written: dict[str, str] = field(default_factory=dict)


class Program(Subject):
    """A new kind of program implements `name`, `start` and `printed`.

    `play` is a coroutine so that `verify` and `averify` can share all that is built on it. It
    suspends only on a loop that is running already. Otherwise `finish` runs it, with no loop.
    """

    server_port: int | None = None  # set if it asks our server from this process

    @abstractmethod
    async def start(self, simulation: Simulation, exits: AsyncExitStack, on_loop: bool) -> Invoke:
        """Builds a fresh instance, leaves its teardown on `exits`, and returns what calls it.

        Timelines show the `__name__` of what it returns. Whether that is async is found out.
        It may suspend only `on_loop`. If it has to otherwise, it sets `learned.starts_async` and
        raises `NeedsLoop`.
        """

    @abstractmethod
    def printed(self, source: SourceWriter, statements: Callable[[str], list[str]]) -> list[str]:
        """The lines of a reproduction that do what `start` does, and then use the program.

        `statements` takes an expression for what `start` returns, and gives the lines that use it.
        """

    def as_argument(self, source: SourceWriter) -> str:
        """The expression that a printed test gives to `verify` for this program."""
        return source.write(self, "make_app")

    def ask_through_server(self, port: int) -> None:
        self.server_port, self.keeps_real_time = port, True
        self.can_overlap = self.can_cancel = False

    def uses_loop(self, conditions: Conditions) -> bool:
        learned = self.learned
        return conditions.on_running_loop or learned.starts_async or bool(learned.calls_async)

    def shared_objects(self, conditions: Conditions) -> list[object]:
        setup = conditions.simulation.shared_setup
        return [self, *((call.args, call.keywords) for _, call in setup)]

    @contextmanager
    def searching(self, conditions: Conditions) -> Iterator[None]:
        # One loop for all scenarios: a module's semaphore or client is tied to the first it meets.
        self._loop_runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._is_interrupted = False
        self._leftovers = LeftoverTasks(self.learned.tasks_per_instance)
        # This workspace is for what the application does between scenarios, or as its loop closes.
        with Workspace(lambda: self.shared_objects(conditions), is_search=True):
            try:
                yield
            finally:
                self._loop_runner.close()

    async def play(
        self, play: Play, conditions: Conditions, open_workspace: OpenWorkspace
    ) -> Observation:
        work = functools.partial(self._play, play, conditions, open_workspace)
        if conditions.on_running_loop:
            return await work(on_loop=True)
        if not self.uses_loop(conditions):
            with suppress(NeedsLoop):
                return await work(on_loop=False)
        _refuse_running_loop()
        return self._run_on_own_loop(work(on_loop=True))

    def _run_on_own_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """A deadlock stops the loop with the scenario's task still waiting, to be cancelled."""
        task = self._loop_runner.get_loop().create_task(work)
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
            self._is_interrupted = False  # The explorer may go on, to make a partial report.
            with suppress(BaseException):
                task.result()
            raise KeyboardInterrupt
        return task.result()

    async def _play(
        self, play: Play, conditions: Conditions, open_workspace: OpenWorkspace, on_loop: bool
    ) -> Observation:
        simulation = conditions.simulation.nested(
            play.scenario.seed, conditions.ignore, conditions.tolerated_defects
        )
        may_skip_rounds = not (play.every_round or conditions.exhaustive)
        progress = _PlayState(play, simulation, on_loop, may_skip_rounds)
        failed_assertion = record = None
        unjudgeable = ""
        try:
            with open_workspace() as workspace, simulation:
                simulation.mark_repeated()
                if conditions.usual_requests:
                    simulation.provider.runaways.expect(conditions.usual_requests)
                simulation.provider.runaways.most_rounds = play.most_rounds
                made_up = replies_in(play.scenario.actions, conditions.replies)
                simulation.provider.replies.made_up_rules = made_up
                _set_up_recorder(simulation.recorder, play.recording)
                if play.prepare:
                    play.prepare()
                if play.delay and simulation.options.virtual_time:
                    await actions.wait(play.delay, simulation, on_loop)
                earlier_tasks = asyncio.all_tasks() if on_loop else set()
                with _reading_files(progress), self._server_for(simulation):
                    await self._start_and_use(progress)
                if on_loop and (left := asyncio.all_tasks() - earlier_tasks):
                    record = simulation.provider.record()
                    self._leftovers.add(left, play.scenario.actions, record.now)
                    await _let_tasks_settle(simulation)
        except served.OutOfTime:
            unjudgeable = "it was stopped, since it took too long in real time"
        except (HarnessError, Stuck):
            if simulation.provider.record().halt is None:
                raise
        except AssertionError as error:
            failed_assertion = as_raised(error, simulation.provider.sources)
            if failed_assertion.site is None:
                raise
        finally:
            if simulation.has_started:
                self._note_side_effects(simulation, workspace)
        record = record or simulation.provider.record()
        return Observation(
            scenario=play.scenario.followed_by(progress.play.epilogue),
            played=tuple(progress.played),
            record=replace(record, failed_assertion=failed_assertion),
            before_epilogue=progress.before_epilogue,
            skipped_rounds=simulation.provider.clock.has_skipped_rounds,
            written=progress.written,
            unjudgeable=unjudgeable,
        )

    def _server_for(self, simulation: Simulation) -> AbstractContextManager[None]:
        if self.server_port is None:
            return nullcontext()
        return served.serving_this_process(simulation.provider, self.server_port)

    def _note_side_effects(self, simulation: Simulation, workspace: Workspace) -> None:
        learned, provider = self.learned, simulation.provider
        learned.undeclared = provider.services.undeclared | learned.undeclared
        learned.refused_hosts.update(provider.outside.refused)
        learned.refused_programs.update(provider.outside.refused_programs)
        learned.matched_patterns |= provider.replies.matched
        if recorded := provider.replies.recorded:
            learned.played_a_recording |= any(recorded.used.values())
        learned.changes_files |= bool(workspace.changed)

    async def _start_and_use(self, progress: _PlayState) -> None:
        async with AsyncExitStack() as exits:
            invoke = await self.start(progress.simulation, exits, progress.on_loop)
            try:
                await self._take_actions(progress, invoke)
            except (
                NeedsLoop,
                KeyboardInterrupt,
                asyncio.CancelledError,
                served.OutOfTime,
            ) as error:
                if self._is_interrupted or not isinstance(error, asyncio.CancelledError):
                    # The teardown comes first. If this exception were thrown into a generator that
                    # built the program, the code after its `yield` would be skipped.
                    with suppress(Exception):
                        await exits.aclose()
                raise
            with uninterrupted():
                await exits.aclose()

    async def _take_actions(self, progress: _PlayState, invoke: Invoke) -> None:
        scenario, epilogue = progress.play.scenario, progress.play.epilogue
        simulation = progress.simulation
        for index, planned in enumerate(scenario.actions + epilogue):
            if index == len(scenario.actions):
                record, needs_epilogue = simulation.provider.record(), progress.play.needs_epilogue
                progress.before_epilogue = Observation(
                    scenario=scenario, played=tuple(progress.played), record=record
                )
                if progress.play.recording == "lines after a fault":
                    simulation.recorder.switch_off()
                if needs_epilogue and not needs_epilogue(record):
                    progress.play = progress.play._replace(epilogue=())
                    return
            action = actions.resolved(planned, simulation)
            progress.played.append(action)
            watched = self._watching_first_call(invoke, progress.on_loop)
            skips_rounds = progress.may_skip_rounds and not actions.is_precise(planned)
            with self._watching_for_borrowing(action, simulation):
                await actions.take(action, simulation, watched, progress.on_loop, skips_rounds)

    def _watching_for_borrowing(
        self, action: Action, simulation: Simulation
    ) -> AbstractContextManager[None]:
        def note(what: str) -> None:
            self.learned.borrows = what

        if not self.can_overlap or not isinstance(action, Ask):
            return nullcontext()
        return process_wide.watching_for_borrowing(simulation.provider, note)

    def _watching_first_call(self, invoke: Invoke, on_loop: bool) -> Invoke:
        """Only its result tells whether `lambda prompt: agent.ask(prompt)` is async."""
        if self.learned.calls_async is not None:
            return invoke

        @functools.wraps(invoke, updated=())
        def watched(prompt: str) -> Any:
            self.learned.calls_async = False
            value = invoke(prompt)
            is_async = inspect.isawaitable(value) or isinstance(value, AsyncIterator)
            self.learned.calls_async = is_async
            if is_async and not on_loop:
                if inspect.iscoroutine(value):
                    value.close()
                _refuse_running_loop()
                raise NeedsLoop
            return value

        watched.__name__ = getattr(invoke, "__name__", type(invoke).__name__)
        return watched


@contextmanager
def _reading_files(progress: _PlayState) -> Iterator[None]:
    if not progress.play.reads_files:
        yield
        return
    with WrittenFiles() as files:
        try:
            yield
        finally:
            progress.written = files.read()


def _set_up_recorder(recorder: Recorder, recording: RecorderMode) -> None:
    if recording == "nothing":
        recorder.switch_off()
    elif recording == "errors":
        recorder.record_errors()
    elif recording != "handlers":
        recorder.record_lines(waits_for_a_fault=recording == "lines after a fault")


def _refuse_running_loop() -> None:
    if asyncio._get_running_loop():
        raise _WrongLoop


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


async def _let_tasks_settle(simulation: Simulation) -> None:
    """A task that is ready to run would go on in the next scenario, and take its faults.

    Once it has ended or waits, the clock can deal with it. What it does until then is not judged.
    """
    errors = len(simulation.provider.errors)
    simulation.heal(Target())
    await asyncio.sleep(_MOMENT)
    del simulation.provider.errors[errors:]
