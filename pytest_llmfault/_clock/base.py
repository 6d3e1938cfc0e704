"""What the real and the simulated clock have in common."""

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Self

#: Inherited by the threads that a participant starts and the work items that it submits.
lineage: ContextVar[object | None] = ContextVar("llmfault_lineage", default=None)

ENDED = "the test ended while this code was still at work"


class Aborted(BaseException):
    """Unwinds the application. Not an `Exception`, so that retry loops let it through."""


class Clock(ABC):
    """The time that a test runs in."""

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

    @abstractmethod
    def wait(self, seconds: float) -> None:
        """Block on the provider's behalf."""

    @abstractmethod
    async def await_(self, seconds: float) -> None:
        """Suspend the current task on the provider's behalf."""

    @abstractmethod
    def check_caller(self) -> None:
        """Take the calling thread in, and raise `Aborted` if its time cannot be kept."""

    @abstractmethod
    def abort(self, reason: str) -> None:
        """Make current and later sleeps raise `Aborted(reason)`."""

    @abstractmethod
    def park(self) -> None:
        """Block the calling thread for good, unless it is the test's own."""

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
