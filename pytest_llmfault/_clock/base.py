"""What the real and the simulated clock have in common."""

import inspect
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from traceback import StackSummary
from typing import Literal, NamedTuple, Self

from pytest_llmfault._safety.text import SafeMessage

#: The threads that a participant starts and the work that it submits inherit this variable.
lineage: ContextVar[object | None] = ContextVar("llmfault_lineage", default=None)

#: `Lock.acquire` as it is while no clock is open.
real_acquire = inspect.unwrap(type(threading.Lock()).acquire)

NS = 1_000_000_000  # nanoseconds in a second
ENDED = "the test ended while this code was still at work"


def to_ns(seconds: float) -> int | None:
    """A wait's length in nanoseconds, or None for ever. A positive wait always moves time."""
    if seconds >= threading.TIMEOUT_MAX:
        return None
    return max(1, round(seconds * NS)) if seconds > 0 else 0


def divide_up(dividend: int, divisor: int) -> int:
    """Divide and round up, without the error that floats would bring."""
    return -(-dividend // divisor)


class Aborted(SafeMessage):
    """Unwinds the application. Not an `Exception`, so that retry loops let it through."""


class Stack(NamedTuple):
    """Where one thread or task waits."""

    kind: Literal["thread", "task"]
    name: str
    frames: StackSummary  # outermost first, without the clock's own


class Stuck(Aborted):
    """The test can never go on: a deadlock, or a wait that nothing will wake.

    `stacks` has the waiting tasks first, then other threads, and the test's own thread last.
    """

    def __init__(self, message: str, stacks: tuple[Stack, ...] = ()) -> None:
        super().__init__(message)
        self.stacks = stacks


class Clock(ABC):
    """The time that a test runs in."""

    #: The first deadlock under this clock, even if the application swallowed the exception.
    stuck: Stuck | None = None
    _entered = False

    @property
    @abstractmethod
    def now(self) -> float:
        """Seconds since the clock started."""

    def advance(self, seconds: float) -> None:
        """Let `seconds` pass. Waits of other threads that fall due meanwhile end in order."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"seconds must be finite and not negative, got {seconds!r}")
        self._advance(seconds)

    def skipping_idle_rounds(self, seconds: float) -> AbstractContextManager[None]:
        """Surrounds a wait of `seconds`, in which timers that only poll may fire late."""
        return nullcontext()

    @property
    def has_skipped_rounds(self) -> bool:
        """Whether `skipping_idle_rounds` has made any timer late."""
        return False

    @property
    def readings(self) -> int:
        """A number that changes when code reads the time, as far as the clock can tell."""
        return 0

    @abstractmethod
    def continue_in_fork(self) -> None:
        """Lets the clock go on in a new fork, with the calling thread as the only one."""

    @abstractmethod
    def interrupt_after(self, seconds: float, action: Callable[[], None]) -> None:
        """Takes the action when that time has passed, even if the test's thread is waiting."""

    @abstractmethod
    def wait(self, seconds: float) -> None:
        """Block on the provider's behalf."""

    @abstractmethod
    async def await_(self, seconds: float) -> None:
        """Suspend the current task on the provider's behalf."""

    @abstractmethod
    def check_caller(self) -> None:
        """Make the calling thread a participant. Raise `Aborted` if it cannot be simulated."""

    @abstractmethod
    def abort(self, reason: str) -> None:
        """Make current and later sleeps raise `Aborted(reason)`."""

    @abstractmethod
    def park(self) -> None:
        """Block the calling thread permanently, unless it is the test's thread."""

    @abstractmethod
    def real_work(self) -> AbstractContextManager[None]:
        """Keep time from jumping while real I/O is done."""

    @abstractmethod
    def _advance(self, seconds: float) -> None: ...

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _stop(self) -> None: ...

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a clock can be entered only once")
        self._entered = True
        self._start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} now={self.now:g}>"
