"""Who waits, and for what."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from .real import real_monotonic

if TYPE_CHECKING:
    from .scheduler import Scheduler

NS = 1_000_000_000


def to_ns(seconds: float) -> int | None:
    """A wait's length, or None for ever. A positive wait always moves time."""
    if seconds >= threading.TIMEOUT_MAX:
        return None
    return max(1, round(seconds * NS)) if seconds > 0 else 0


class Kind(enum.Enum):
    """Why a participant waits."""

    SLEEP = enum.auto()  # for time to pass
    PROVIDER = enum.auto()  # the same, on the provider's behalf
    EVENT = enum.auto()  # for another thread, perhaps with a timeout
    WORK = enum.auto()  # for something to do: such a thread may outlive the clock
    TURN = enum.auto()  # for the others to have run


class Alarm(NamedTuple):
    """The process's interval timer, as the test's thread has set it."""

    deadline: int
    interval: float


class EventLoop(Protocol):
    """What the scheduler asks of a participant's event loop."""

    def holds(self, *, is_sleep: bool) -> bool:
        """Whether real I/O should be given more time before a sleep, or a timeout, falls due."""

    def real_expiry(self, deadline: int) -> float:
        """When the loop's timeouts with this deadline would all have expired in real time."""

    def expects_io(self) -> bool:
        """Whether a socket or a subprocess has yet to answer."""

    def abandon(self) -> None:
        """Unwind the tasks that the test leaves behind."""


class Participant:
    """A thread, or an executor's work item, whose time is simulated."""

    def __init__(self, scheduler: Scheduler, *, adopted: bool = False) -> None:
        self.scheduler = scheduler
        self.adopted = adopted  # older than the clock, so not ours to end
        self.made_request = False
        self.aborts = 0
        self.ident: int | None = None
        self.thread: threading.Thread | None = None
        self.waiter: Waiter | None = None
        self.in_real_wait = False  # for a thread outside the clock, so it keeps its turn
        self.polled_process = False
        self.blocked_at: object = None  # where it last stood in a wait that the clock does not know
        self.blocked_for = 0.0
        self.on_park: Callable[[], None] | None = None  # set for work items alone

    @property
    def disposable(self) -> bool:
        """Whether the end of the test should end its work too."""
        return self is not self.scheduler.test and (self.made_request or not self.adopted)


class Waiter:
    """One wait of one participant."""

    __slots__ = (
        "deadline",
        "error",
        "gate",
        "is_sleep",
        "kind",
        "loop",
        "participant",
        "poke",
        "released",
        "resumed",
        "since",
        "started",
        "woken",
    )

    def __init__(self, participant: Participant, kind: Kind, deadline: int | None = None) -> None:
        self.participant = participant
        self.kind = kind
        self.deadline = deadline
        self.is_sleep = kind is Kind.SLEEP or kind is Kind.PROVIDER
        self.started = participant.scheduler.now
        self.since = real_monotonic()
        self.gate = threading.Lock()
        self.gate.acquire()
        self.loop: EventLoop | None = None
        self.poke: Callable[[], None] | None = None  # interrupts a block on more than the gate
        self.woken = False  # no longer waits for its deadline, only for its turn
        self.resumed = False
        self.released = False  # the clock closed: the rest of the wait is not its business
        self.error: str | None = None  # the reason to raise Aborted

    def real_expiry(self) -> float:
        """When, by the real clock, the timeouts that it stands for would expire. 0 for a sleep."""
        if self.deadline is None:
            return 0.0
        if self.loop is not None:
            return self.loop.real_expiry(self.deadline)
        return 0.0 if self.is_sleep else self.since + (self.deadline - self.started) / NS
