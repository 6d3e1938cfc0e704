"""Plays each scenario in a fork of the process as it was before the first call."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from textwrap import indent
from typing import Any, NamedTuple, Self, TypeVar

from pytest_llmfault._explorer.executor import Executor, Job
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.scenarios import Action
from pytest_llmfault._reports import plain
from pytest_llmfault._simulation.forking.children import NAP, ChildLost, Children
from pytest_llmfault._simulation.forking.messages import message_from, result_of
from pytest_llmfault._simulation.forking.warming import Imports, Warmer
from pytest_llmfault._simulation.forking.work import for_fork, in_fork
from pytest_llmfault._simulation.project import Listener
from pytest_llmfault._specs import Verdict
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Conditions, Learned, Subject
from pytest_llmfault._workspace import Workspace

__tracebackhide__ = True

T = TypeVar("T")

_MOST_STACK_LINES = 24


class _Report(NamedTuple):
    """What a fork sends back, whether or not its scenario could be played."""

    ending: bytes  # the message that holds the observation and the verdict, or an exception
    learned: Learned
    imports: Imports


class _Lost(Exception):
    """Unlike a `HarnessError`, this is never taken for a scenario that a search can do without."""


class ForkExecutor(Executor):
    is_isolated = True

    def __init__(self, subject: Subject, conditions: Conditions, workers: int = 1) -> None:
        super().__init__(subject, conditions)
        self._simulation = conditions.simulation
        self._workers = workers
        self._children = Children(workers)
        self._expected: dict[Job, None] = {}
        self._warmer = Warmer()
        self._modules: set[str] = set()

    def __enter__(self) -> Self:
        super().__enter__()
        self._exits.callback(self._children.forget)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not isinstance(error, _Lost):
            return super().__exit__(kind, error, traceback)
        ours = HarnessError(str(error))
        super().__exit__(HarnessError, ours, None)
        raise ours from None

    def expect(self, jobs: Iterable[Job]) -> None:
        if self._workers > 1:  # With one, a scenario has a database or a server to itself.
            self._children.forget()
            self._expected = dict.fromkeys(jobs)

    async def run(self, job: Job) -> tuple[Observation, Verdict]:
        try:
            with self._simulation.provider.clock.real_work():
                report: _Report = result_of(self._wait_for(job))
        except ChildLost as lost:
            raise _Lost(_explain(lost, (*job.play.scenario.actions, *job.play.epilogue))) from None
        self.subject.learned.add(report.learned)
        self.subject.learned.changes_files |= bool(self._children.changed_files)
        observation, verdict = result_of(report.ending)
        self._warmer.warm(report.imports, observation.record.attempts)
        self.project.listener.run_ended(observation.record, [])
        return observation, verdict

    def in_one_fork(self, work: Callable[[Executor], T]) -> T:
        """Gives `work` an executor whose scenarios all share one fork, and so its state."""

        def share() -> T:
            self._silence_listener()
            shared = Executor(self.subject, self.conditions)
            shared.readers = self.readers
            return work(shared)

        self._children.forget()
        return in_fork(self._simulation, share)

    @contextmanager
    def _open_workspace(self) -> Iterator[Workspace]:
        """The fork's own, which its parent restores."""
        yield Workspace.innermost()
        Workspace.innermost().raise_failure()

    def _wait_for(self, job: Job) -> bytes:
        children = self._children
        self._expected.pop(job, None)
        children.gather(0)
        while (message := children.take(job)) is None:
            if job not in children and children.has_room:
                self._start(job)
            self._start_expected()
            children.gather(NAP)
        self._start_expected()
        return message

    def _start_expected(self) -> None:
        while self._expected and self._children.has_room:
            job = next(iter(self._expected))
            del self._expected[job]
            self._start(job)

    def _start(self, job: Job) -> None:
        if len(self._modules) != len(sys.modules):
            self._modules = set(sys.modules)
        self._children.start(job, for_fork(lambda: self._run_in_fork(job)))

    def _run_in_fork(self, job: Job) -> _Report:
        self._silence_listener()
        ending = message_from(lambda: finish(Executor.run(self, job)))
        imports = Imports.since(self._modules, self._simulation.provider.sources)
        return _Report(ending, self.subject.learned, imports)

    def _silence_listener(self) -> None:
        """The parent tells its own listener of each run."""
        self._simulation.project = replace(self.project, listener=Listener())


def _explain(lost: ChildLost, actions: Iterable[Action]) -> str:
    how, stacks = lost.args
    lines = [f"The process that played a scenario {how}. The scenario was:"]
    lines += (f"    {plain(repr(action))[:200]}" for action in actions)
    if stacks:
        shown = map(plain, stacks.splitlines()[:_MOST_STACK_LINES])
        lines += ["  It was at:", indent("\n".join(shown), "    ")]
    return "\n".join(lines)
