"""Plays a scenario on a subject, and hands back nothing but plain data."""

import math
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from textwrap import fill
from typing import Any, NamedTuple, Protocol, Self

from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.outside_hosts import host_of
from pytest_llmfault._model.snapshots import Reader
from pytest_llmfault._reports import plain
from pytest_llmfault._specs import Verdict
from pytest_llmfault._subjects.subject import Conditions, Play, Subject
from pytest_llmfault._subjects.work import counting_work
from pytest_llmfault._workspace import Interrupts, Workspace

__tracebackhide__ = True

Judge = Callable[[Observation], Verdict]


class Job(NamedTuple):
    """A scenario to play, and the checks to apply in the process that plays it."""

    play: Play
    judge: Judge | None = None


class Process(Protocol):
    """Where one scenario may leave state behind for the next."""

    played: int  # how many scenarios it has begun

    async def observe(self, play: Play) -> Observation: ...


class Executor:
    """Plays scenarios in this process, each in a workspace of its own."""

    is_isolated = False  # Each scenario has a process of its own.
    can_isolate = False  # It could be done, if state should leak.

    def __init__(self, subject: Subject, conditions: Conditions) -> None:
        self.subject, self.conditions = subject, conditions
        self.project = conditions.simulation.project
        # These read each result before it is let go. No other function of a result works later.
        self.readers: list[Reader] = []
        self.played = 0
        self._exits = ExitStack()
        self._first_workspace: Workspace | None = None

    def __enter__(self) -> Self:
        self._exits.enter_context(Interrupts(raises=math.inf).handling(signal.SIGTERM))
        self._exits.enter_context(self.subject.searching(self.conditions))
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception):
            for note in self.notes():
                text = fill(plain(note), 96, break_long_words=False, break_on_hyphens=False)
                error.add_note(f"\n{text}")
        self._exits.__exit__(kind, error, traceback)

    async def observe(self, play: Play) -> Observation:
        return (await self.run(Job(play)))[0]

    async def run(self, job: Job) -> tuple[Observation, Verdict]:
        """With no judge, the verdict is empty."""
        self.played += 1
        with counting_work() if job.play.counts_work else nullcontext(int) as work:
            observation = await self.subject.play(job.play, self.conditions, self._open_workspace)
            observation = replace(observation, work=work())
        verdict = job.judge(observation) if job.judge else Verdict()
        observation.release(self.readers)
        return observation, verdict

    def expect(self, jobs: Iterable[Job]) -> None:
        """Says what will be run next, for an executor that can begin with it sooner."""

    def processes(self) -> Sequence[Process]:
        return [self]

    def _open_workspace(self) -> AbstractContextManager[Workspace]:
        return self._new_workspace()

    def _new_workspace(self) -> Workspace:
        workspace = Workspace(
            lambda: self.subject.shared_objects(self.conditions),
            can_redo=self._first_workspace is None,
        )
        self._first_workspace = self._first_workspace or workspace
        return workspace

    def redo_first_changes(self) -> bool:
        """Gives later scenarios the files as the first left them. False if it changed none."""
        return self._first_workspace is not None and self._first_workspace.redo()

    def notes(self) -> list[str]:
        return [f"Not checked: {each}" for each in self.unchecked()]

    def unchecked(self) -> list[str]:
        """What the subject was kept from doing, and so what no scenario could show."""
        learned = self.subject.learned
        confinement = self.project.confinement
        # The audit has advice of its own for the hosts that it has refused.
        refused = learned.refused_hosts if confinement and confinement.is_audit else ()
        explained = {host.partition(":")[0] for host in refused}
        advice = [e.advice for e in learned.undeclared.values() if host_of(e) not in explained]
        if learned.refused_hosts and not self.project.confinement:
            advice.append(
                f"What follows a connection to {', '.join(sorted(learned.refused_hosts))}. That "
                "was refused, since every scenario would repeat it. Simulate the host with "
                "llmfault.service(), or allow it with llmfault.confine(allow_hosts=[...])."
            )
        if learned.refused_programs:
            advice.append(
                f"What follows from starting {', '.join(sorted(learned.refused_programs))}. That "
                "was refused after a reply that the simulation had made up, since it could not "
                "be undone. If it is harmless, call llmfault.confine(allow_subprocess=True) first."
            )
        return advice
