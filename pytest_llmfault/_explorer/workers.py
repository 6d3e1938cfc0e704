"""What a fork does: it plays one scenario, or one after another as they are sent to it."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from pytest_llmfault._explorer.executor import Executor, Job
from pytest_llmfault._explorer.module_state import ModuleState
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._simulation.forking.messages import message_from
from pytest_llmfault._simulation.forking.warming import FirstUses, Loaded
from pytest_llmfault._simulation.project import Listener
from pytest_llmfault._specs import Verdict
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Learned, Play
from pytest_llmfault._workspace import Workspace, is_private

__tracebackhide__ = True


class ForkReport(NamedTuple):
    """What a fork sends back, whether or not its scenario could be played."""

    ending: bytes  # the message that holds the observation and the verdict, or an exception
    learned: Learned
    first_uses: FirstUses
    changed_files: set[str]  # those that it has restored itself, and that other forks could see
    has_left_state: bool  # A later scenario in this fork might not start as this one did.


def request_for(play: Play, parent: Executor) -> bytes | None:
    """None if the scenario cannot be sent, and so needs a new fork, which inherits it."""
    settings = {key: value for key, value in vars(parent.conditions).items() if key != "simulation"}
    try:
        return pickle.dumps((play, settings, [id(reader) for reader in parent.readers]))
    except (pickle.PicklingError, AttributeError, TypeError):
        return None


class InFork(Executor):
    """Plays scenarios for `parent`, in a fork of its process."""

    def __init__(self, parent: Executor) -> None:
        super().__init__(parent.subject, parent.conditions)
        self.readers = parent.readers
        # The parent tells its own listener of each run.
        self.conditions.simulation.project = replace(self.project, listener=Listener())
        self._loaded = Loaded()
        self._changed_files: set[str] = set()

    def _has_left_state(self) -> bool:
        return False

    def _report(self, job: Job) -> bytes:
        ending = message_from(lambda: finish(self.run(job)))
        first_uses = self._loaded.take_new(self.conditions.simulation.provider.sources)
        changed, self._changed_files = self._changed_files, set()
        report = ForkReport(
            ending, self.subject.learned, first_uses, changed, self._has_left_state()
        )
        return pickle.dumps(report, pickle.HIGHEST_PROTOCOL)


class OneScenario(InFork):
    """Plays a job that it has inherited, and so can judge."""

    def answers(self, job: Job) -> Iterator[bytes]:
        yield self._report(job)

    @contextmanager
    def _open_workspace(self) -> Iterator[Workspace]:
        """The fork's own, which its parent restores."""
        yield Workspace.innermost()
        Workspace.innermost().raise_failure()


class ManyScenarios(InFork):
    """Plays the scenarios that are sent to it. Its parent judges them."""

    _state: ModuleState | None = None  # as the opening left it, if no factory resets it
    _has_started_a_program = False

    def answers(
        self, opening: Play, requests: Iterator[bytes], *, keeps_first_changes: bool
    ) -> Iterator[bytes]:
        """The `opening` comes first, for the application to do what it does only on first use."""
        readers = {id(reader): reader for reader in self.readers}
        report = self._report(Job(opening))
        if keeps_first_changes:
            self.redo_first_changes()
        if not self.subject.starts_afresh:
            owners = self.conditions.simulation.provider.sources.owners
            self._state = ModuleState(owners, vars(self.subject).values())
        yield report
        for request in requests:
            play, settings, reader_ids = pickle.loads(request)
            vars(self.conditions).update(settings)
            self.readers = [readers[each] for each in reader_ids]
            yield self._report(Job(play))

    async def run(self, job: Job) -> tuple[Observation, Verdict]:
        observation, verdict = await super().run(job)
        self._has_started_a_program |= bool(observation.record.programs)
        return observation, verdict

    def _has_left_state(self) -> bool:
        """What a subprocess writes stays in the overlay for as long as the fork lives."""
        if self._state is None:
            return False
        return self._has_started_a_program or self._state.may_have_changed()

    @contextmanager
    def _open_workspace(self) -> Iterator[Workspace]:
        workspace = self._new_workspace()
        try:
            with workspace:
                yield workspace
        finally:
            self._changed_files.update(path for path in workspace.changed if not is_private(path))
