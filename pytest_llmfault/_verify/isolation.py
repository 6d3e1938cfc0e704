"""Plays each scenario in a fork of the process as it was before the first call."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from textwrap import indent
from typing import Any, Self

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.scenarios import Action, Scenario
from pytest_llmfault._model.services import Undeclared
from pytest_llmfault._reports import plain
from pytest_llmfault._simulation.forking import threads
from pytest_llmfault._simulation.forking.children import NAP, ChildLost, Children
from pytest_llmfault._simulation.forking.parcels import Parcels
from pytest_llmfault._simulation.forking.warming import Imports, Warmer
from pytest_llmfault._simulation.project import Listener
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._verify.factories import Shape
from pytest_llmfault._verify.runner import Play, Run, Runner, finish
from pytest_llmfault._workspace import Workspace, is_overlaid, use_overlay

__tracebackhide__ = True

_MOST_STACK_LINES = 24
_BUILD_INSIDE = "build or reset the application's state inside make_app()"


def obstacle(simulation: Simulation) -> str | None:
    """Why the scenarios of this simulation cannot be isolated, and what to do about it."""
    if not hasattr(os, "fork"):
        return f"this platform has no fork. Run the test on Linux, or {_BUILD_INSIDE}"
    if not simulation.is_active:
        return "the LLMFault is not active. Call verify() inside its `with` block"
    if (cassette := simulation.provider.cassette) and cassette.records:
        return "each fork would pay for its own recordings, and lose them. Record first"
    simulation.provider.clock.advance(0)  # A thread that has just been started gets its turn.
    if missed := threads.missed_threads(simulation.provider):
        return (
            f"a fork would lack these threads: {', '.join(missed)}. Start them in make_app(), in a"
            f" lifespan or on first use, and not at import. Or else {_BUILD_INSIDE}"
        )
    return None


@dataclass
class _Parcel:
    """What a fork sends back: how its scenario ended, and what its runner learned."""

    ending: Run | BaseException
    is_async: bool
    has_called: bool
    shape: Shape
    imports: Imports
    changes_files: bool
    refused_hosts: set[str]
    refused_programs: set[str]
    undeclared: dict[str, Undeclared]


class _Lost(Exception):
    """Unlike a `HarnessError`, no explorer takes this for a scenario that it can do without."""


class IsolatedRunner(Runner):
    is_isolated = True

    def __init__(
        self, simulation: Simulation, make_app: Callable[..., Any], workers: int = 1
    ) -> None:
        super().__init__(simulation, make_app)
        self._workers = workers
        self._children = Children(workers)
        self._expected: dict[Play, None] = {}
        self._parcels = Parcels()
        self._warmer = Warmer()
        self._executors = threads.executors_with_threads()
        self._modules: set[str] = set()

    def __enter__(self) -> Self:
        super().__enter__()
        self._exits.callback(self._children.forget)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        ours = HarnessError(str(error)) if isinstance(error, _Lost) else None
        super().__exit__(kind, ours or error, traceback)
        if ours:
            raise ours from None

    @contextmanager
    def _workspace(self) -> Iterator[Workspace]:
        """The fork's own, which its parent restores."""
        yield Workspace.innermost()
        Workspace.innermost().raise_failure()

    def unisolated(self) -> Runner:
        """A runner whose scenarios share a process. It is for use within `holds_in_fork`."""
        runner = Runner(self.simulation, self.factory.make_app)
        runner.ignore, runner.factory = self.ignore, self.factory
        runner.tolerated_defects = self.tolerated_defects
        runner.is_async, runner._has_called = self.is_async, self._has_called
        return runner

    def holds_in_fork(self, work: Callable[[], bool]) -> bool:
        """What `work` returns in a fork. False if it raises."""

        def attempt() -> bytes:
            self._settle_in()
            return b"yes" if work() else b"no"

        self._children.forget()
        with suppress(ChildLost), self.simulation.provider.clock.real_work():
            return self._children.run(attempt) == b"yes"
        return False

    def expect(self, plays: Iterable[Play]) -> None:
        if self._workers > 1:  # With one, a scenario has a database or a server to itself.
            self._children.forget()
            self._expected = dict.fromkeys(plays)

    async def play(
        self,
        scenario: Scenario,
        epilogue: tuple[Action, ...] = (),
        prepare: Callable[[], object] | None = None,
    ) -> Run:
        try:
            with self.simulation.provider.clock.real_work():
                data = self._wait_for((scenario, epilogue), prepare)
        except ChildLost as lost:
            raise _Lost(_explain(lost, (*scenario.actions, *epilogue))) from None
        parcel: _Parcel = self._parcels.unpack(data)
        self.is_async, self._has_called = parcel.is_async, parcel.has_called
        self.factory.shape = parcel.shape
        self.changes_files |= parcel.changes_files or bool(self._children.changed_files)
        self.refused_hosts |= parcel.refused_hosts
        self.refused_programs |= parcel.refused_programs
        self.undeclared = parcel.undeclared | self.undeclared
        if isinstance(parcel.ending, BaseException):
            raise parcel.ending
        self._warmer.warm(parcel.imports, parcel.ending.record.attempts)
        self.simulation.project.listener.run_ended(parcel.ending.record, [])
        return parcel.ending

    def _wait_for(self, play: Play, prepare: Callable[[], object] | None) -> bytes:
        children, key = self._children, (play, prepare)
        self._expected.pop(play, None)
        children.gather(0)
        while (data := children.take(key)) is None:
            if key not in children and children.has_room:
                self._start(play, prepare)
            self._start_expected()
            children.gather(NAP)
        self._start_expected()
        return data

    def _start_expected(self) -> None:
        while self._expected and self._children.has_room:
            del self._expected[play := next(iter(self._expected))]
            self._start(play, None)

    def _start(self, play: Play, prepare: Callable[[], object] | None) -> None:
        if len(self._modules) != len(sys.modules):
            self._modules = set(sys.modules)
        self._children.start((play, prepare), lambda: self._play_in_fork(play, prepare))

    def _settle_in(self) -> None:
        """Makes a new fork fit for work."""
        if is_overlaid():  # as an audit is
            use_overlay()
        for executor in self._executors:
            threads.revive(executor)
        self.simulation.project = replace(self.simulation.project, listener=Listener())

    def _play_in_fork(self, play: Play, prepare: Callable[[], object] | None) -> bytes:
        self._settle_in()
        ending: Run | BaseException
        try:
            ending = finish(Runner.play(self, *play, prepare))
        except BaseException as error:
            ending = error
        imports = Imports.since(self._modules, self.simulation.provider.sources)
        learned = self.is_async, self._has_called, self.factory.shape
        parcel = _Parcel(
            ending,
            *learned,
            imports,
            self.changes_files,
            self.refused_hosts,
            self.refused_programs,
            self.undeclared,
        )
        return self._parcels.pack(parcel)


def _explain(lost: ChildLost, actions: Iterable[Action]) -> str:
    how, stacks = lost.args
    lines = [f"The process that played a scenario {how}. The scenario was:"]
    lines += (f"    {plain(repr(action))[:200]}" for action in actions)
    if stacks:
        shown = map(plain, stacks.splitlines()[:_MOST_STACK_LINES])
        lines += ["  It was at:", indent("\n".join(shown), "    ")]
    return "\n".join(lines)
