"""Plays scenarios in forks of the process as it was before the first call."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any, Self, TypeVar

from pytest_llmfault._explorer.executor import Executor, Job, Process
from pytest_llmfault._explorer.workers import (
    ForkReport,
    InFork,
    ManyScenarios,
    OneScenario,
    request_for,
)
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.scenarios import Action
from pytest_llmfault._model.snapshots import Reader
from pytest_llmfault._reports import plain
from pytest_llmfault._simulation.forking.children import NAP, Child, ChildLost, Children, Work
from pytest_llmfault._simulation.forking.messages import result_of
from pytest_llmfault._simulation.forking.warming import Warmer
from pytest_llmfault._simulation.forking.work import for_fork, in_fork
from pytest_llmfault._specs import Verdict
from pytest_llmfault._subjects.subject import Conditions, Play, Subject

__tracebackhide__ = True

T = TypeVar("T")

_MOST_STACK_LINES = 24
# A new shared fork is slow at first, so it is started only if each has more than this left to do.
_TASKS_PER_SHARED_FORK = 4


class _Lost(Exception):
    """Unlike a `HarnessError`, this is never taken for a scenario that a search can do without."""


@dataclass(eq=False)
class _Task:
    job: Job
    place: "_SharedFork | None" = None  # the fork that must play it
    is_started: bool = False
    is_judged: bool = False  # A fork that inherits its job has the judge. One that is sent it, not.
    outcome: ForkReport | ChildLost | None = None


@dataclass(eq=False)
class _SharedFork:
    """A fork that plays one scenario after another."""

    executor: "ForkExecutor"
    child: Child
    readers: list[Reader] = field(default_factory=list)  # those that existed when it was forked
    played: int = 0

    async def observe(self, play: Play) -> Observation:
        return self.executor._finish(_Task(Job(play), place=self))[0]


class ForkExecutor(Executor):
    """Plays up to `workers` scenarios side by side, each in a fork of its own.

    A fork costs several times as much as a scenario. So, given an `opening`, each worker is one
    fork, which plays that and then many scenarios. The caller must then watch its `processes` for
    leaked state. The very first scenario still has a fork of its own.
    """

    def __init__(
        self,
        subject: Subject,
        conditions: Conditions,
        workers: int = 1,
        *,
        opening: Play | None = None,
        own_networks: bool = False,
    ) -> None:
        super().__init__(subject, conditions)
        self.is_isolated, self.can_isolate = opening is None, opening is not None
        self._simulation = conditions.simulation
        self._workers, self._opening, self._own_networks = workers, opening, own_networks
        # Each call of a command has a limit of its own.
        self._children = Children(kills_slow=not self.subject.calls_are_processes)
        self._shared: dict[Child, _SharedFork] = {}
        self._busy: dict[Child, _Task | None] = {}  # None if nobody wants the result
        self._expected: dict[Job, _Task] = {}
        self._changed_files: set[str] = set()
        self._keeps_first_changes = False
        self._warmer = Warmer()

    def __enter__(self) -> Self:
        super().__enter__()
        self._exits.callback(self._end_forks)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not isinstance(error, _Lost):
            return super().__exit__(kind, error, traceback)
        ours = HarnessError(str(error))
        super().__exit__(HarnessError, ours, None)
        raise ours from None

    def expect(self, jobs: Iterable[Job]) -> None:
        if self._workers > 1:  # With one, no time would be saved.
            self._expected = {job: self._expected.get(job) or _Task(job) for job in jobs}

    async def run(self, job: Job) -> tuple[Observation, Verdict]:
        return self._finish(self._expected.pop(job, _Task(job)))

    def processes(self) -> Sequence[Process]:
        return [self] if self.is_isolated or not self._shared else list(self._shared.values())

    def redo_first_changes(self) -> bool:
        if self.is_isolated or self._keeps_first_changes or not self.subject.learned.changes_files:
            return False
        self._keeps_first_changes = True
        self._end_forks()
        return True

    def in_one_fork(self, work: Callable[[Executor], T]) -> T:
        """Gives `work` an executor whose scenarios all share a new fork, and so its state."""
        self._end_forks()
        return in_fork(self._simulation, lambda: work(InFork(self)))

    def _finish(self, task: _Task) -> tuple[Observation, Verdict]:
        try:
            with self._simulation.provider.clock.real_work():
                self._wait_for(task)
        except KeyboardInterrupt:
            self._end_forks()
            raise
        report, job = task.outcome, task.job
        if not isinstance(report, ForkReport):
            assert report
            raise _Lost(_explain(report, (*job.play.scenario.actions, *job.play.epilogue)))
        self.played += 1
        self.subject.learned.add(report.learned)
        self.subject.learned.changes_files |= bool(self._changed_files)
        observation, verdict = result_of(report.ending)
        self._warmer.warm(report.first_uses, observation.record.all_attempts)
        self.project.listener.run_ended(observation.record, [])
        if job.judge and not task.is_judged:
            verdict = job.judge(observation)
        return observation, verdict

    def _wait_for(self, task: _Task) -> None:
        known = set(map(id, self.readers))
        if any(not known.issubset(map(id, fork.readers)) for fork in self._shared.values()):
            self._end_forks()
        self._gather(task, 0)
        self._start_tasks(task)
        while task.outcome is None:
            self._gather(task, NAP)
            self._start_tasks(task)

    def _start_tasks(self, awaited: _Task) -> None:
        waiting = [task for task in (awaited, *self._expected.values()) if not task.is_started]
        while waiting and len(self._busy) < self._workers:
            task = waiting.pop(0)
            request = request_for(task.job.play, self) if self.played and self.can_isolate else None
            if request is None:
                self._start_own_fork(task)
            elif fork := self._idle_fork_for(task, awaited):
                task.is_started, task.is_judged = True, False
                self._busy[fork.child] = task
                fork.played += 1
                fork.child.ask(request)
            elif task.place is None or task.place.child not in self._shared:
                count = len(self._shared)
                if count >= self._workers or len(waiting) < count * _TASKS_PER_SHARED_FORK:
                    return
                self._start_shared_fork()

    def _idle_fork_for(self, task: _Task, awaited: _Task) -> _SharedFork | None:
        """A fork that is asked for by name plays nothing else meanwhile, since it is under test."""
        if task.place and task.place.child in self._shared:
            forks = [task.place]
        else:
            forks = [fork for fork in self._shared.values() if fork is not awaited.place]
        return next((fork for fork in forks if fork.child not in self._busy), None)

    def _start_own_fork(self, task: _Task) -> None:
        task.is_started = task.is_judged = True
        self._busy[self._fork(lambda requests: OneScenario(self).answers(task.job))] = task

    def _start_shared_fork(self) -> None:
        opening, keeps = self._opening, self._keeps_first_changes
        assert opening
        child = self._fork(
            lambda requests: ManyScenarios(self).answers(
                opening, requests, keeps_first_changes=keeps
            )
        )
        self._shared[child] = _SharedFork(self, child, list(self.readers))
        self._busy[child] = None

    def _fork(self, work: Work) -> Child:
        return self._children.start(for_fork(work, own_network=self._own_networks))

    def _gather(self, awaited: _Task, seconds: float) -> None:
        changes = []
        for child, answer in self._children.gather(seconds).items():
            task = self._busy.pop(child)
            if isinstance(answer, ChildLost):
                outcome: ForkReport | ChildLost = answer
                if self._shared.pop(child, None) and task is None:
                    self._isolate()  # Its successor could be lost in the same way, without end.
            else:
                outcome = report = result_of(answer)
                if child not in self._shared:
                    self._children.end(child)
                changes.append(report.changed_files | child.workspace.changed)
                if report.has_left_state:
                    self._isolate()
            if task:
                task.outcome = outcome
        for changed in changes:
            if self._workers > 1 and changed & self._changed_files:
                self._take_turns(awaited)
            self._changed_files |= changed
        if self.is_isolated:
            for child in self._shared.keys() - self._busy.keys():
                del self._shared[child]
                self._children.end(child)

    def _isolate(self) -> None:
        self.is_isolated, self.can_isolate = True, False

    def _take_turns(self, awaited: _Task) -> None:
        """Forks that change the same file may have seen each other's changes."""
        self._workers, self._expected = 1, {}
        self._busy = dict.fromkeys(self._busy)
        awaited.is_started, awaited.outcome = False, None

    def _end_forks(self) -> None:
        self._shared, self._busy = {}, {}
        self._expected = {job: _Task(job) for job in self._expected}
        self._children.end_all()


def _explain(lost: ChildLost, actions: Iterable[Action]) -> str:
    how, stacks = lost.args
    lines = [f"The process that played a scenario {how}. The scenario was:"]
    lines += (f"    {plain(repr(action))[:200]}" for action in actions)
    if stacks:
        shown = map(plain, stacks.splitlines()[:_MOST_STACK_LINES])
        lines += ["  It was at:", indent("\n".join(shown), "    ")]
    return "\n".join(lines)
