"""What an executor needs of anything that it plays scenarios on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_llmfault._model.events import Record
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.reply_rules import ReplyRules
from pytest_llmfault._model.scenarios import Action, Scenario
from pytest_llmfault._model.services import Undeclared
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._workspace import Workspace

# What the recorder keeps. A test has it keep "handlers". With "lines" it keeps those too, and with
# "lines after a fault" it listens only from the first faulted request to the epilogue. With
# "errors" it keeps the lines, and each exception in the application.
RecorderMode = Literal["nothing", "handlers", "lines", "lines after a fault", "errors"]


class Play(NamedTuple):
    """One scenario to play."""

    scenario: Scenario
    epilogue: tuple[Action, ...] = ()
    # This is called in the scenario's simulation, before the subject is started.
    prepare: Callable[[], object] | None = None
    delay: float = 0  # the simulated seconds that pass before the subject is started
    recording: RecorderMode = "handlers"
    every_round: bool = False  # Workers that only poll miss none of their rounds in a long wait.
    # A call is stopped once so many healthy replies have brought it round to the same request.
    most_rounds: int = 500
    # Given the history so far, says whether the epilogue is to be played. None always plays it.
    needs_epilogue: Callable[[Record], bool] | None = None
    reads_files: bool = False  # Fills `Observation.written`.
    counts_work: bool = False  # Fills `Observation.work`.


@dataclass
class Learned:
    """What playing has shown about a subject. A fork sends this back with each observation."""

    starts_async: bool = False
    calls_async: bool | None = None  # None until the first call
    start_form: str = ""  # The subject's own note of how it started, for printing reproductions.
    changes_files: bool = False
    borrows: str = ""  # what a call replaces for a while, although the whole process shares it
    refused_hosts: set[str] = field(default_factory=set)
    refused_programs: set[str] = field(default_factory=set)
    undeclared: dict[str, Undeclared] = field(default_factory=dict)  # by origin
    matched_patterns: set[str] = field(default_factory=set)  # of the user's `reply_when`
    played_a_recording: bool = False  # of the user's `reply_from`
    tasks_per_instance: dict[Hashable, int] = field(default_factory=dict)  # by kind

    def add(self, other: "Learned") -> None:
        self.starts_async, self.calls_async = other.starts_async, other.calls_async
        self.start_form = other.start_form
        self.borrows = self.borrows or other.borrows
        self.changes_files |= other.changes_files
        self.refused_hosts |= other.refused_hosts
        self.refused_programs |= other.refused_programs
        self.matched_patterns |= other.matched_patterns
        self.played_a_recording |= other.played_a_recording
        self.tasks_per_instance |= other.tasks_per_instance
        self.undeclared = other.undeclared | self.undeclared


@dataclass
class Conditions:
    """What every scenario of one search is played under."""

    simulation: Simulation  # Each scenario's own simulation is nested in this one.
    ignore: tuple[str, ...] = ()  # Ignoring `invalid-request` also changes the provider.
    tolerated_defects: tuple[str, ...] = ()
    replies: ReplyRules = ()  # the made-up healthy replies that take the program furthest
    usual_requests: int = 0  # the most that a healthy call was seen to make
    exhaustive: bool = False  # Nothing is skipped as being like something else.
    on_running_loop: bool = False  # The search was awaited, and scenarios use the caller's loop.


# Begins the workspace of one scenario. Its changes to files are undone when the block ends.
OpenWorkspace = Callable[[], AbstractContextManager[Workspace]]


class Subject(ABC):
    """Most subjects are a `Program`, which has only to say how it is started and called."""

    # If False, every call gets the same input, and scenarios that need another are not tried.
    takes_prompts = True
    # False rules overlapping or cancelled calls out. With True, the survey tests whether they work.
    can_overlap = True
    can_cancel = True
    # Each scenario builds new state. If False, all of the subject's state is in its modules.
    starts_afresh = True
    # Each call is a new process, so that only files and servers carry anything to the next.
    calls_are_processes = False
    # It asks our server. So a scenario is one call, with no long wait.
    keeps_real_time = False

    def __init__(self) -> None:
        self.learned = Learned()

    @property
    @abstractmethod
    def name(self) -> str:
        """Tells its saved scenarios from those of another subject in the same test."""

    @abstractmethod
    async def play(
        self, play: Play, conditions: Conditions, open_workspace: OpenWorkspace
    ) -> Observation:
        """Plays the scenario on a fresh instance. Suspends only on the caller's running loop."""

    def shared_objects(self, conditions: Conditions) -> list[object]:
        """The objects, beside modules, that outlive a scenario, and may hold files open."""
        return [self]

    def searching(self, conditions: Conditions) -> AbstractContextManager[object]:
        """Surrounds all the scenarios of one search."""
        return nullcontext()
