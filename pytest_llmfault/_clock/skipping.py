"""How far time may leap in a long wait in which the application only polls.

Sixteen workers that poll each second wake 115,200 times in two hours. A timer promises only that
it will not fire early, so after a while theirs are left to fire late, as in a process that was
suspended. What counts as short follows from the timers that were really set: one is short once
there has been time for many of its length with no request and no tool run. Any other timer fires
at its own time, and the wait as a whole keeps its length.
"""

from collections.abc import Iterable
from typing import NamedTuple

# A poller has this many rounds on time after the last request. That is enough for one that does
# something once a minute by counting seconds.
_FIRST_ROUNDS = 64
# It has this many on time before the wait ends, to act on whatever has expired meanwhile.
_LAST_ROUNDS = 4
# A poller that keeps a fixed rate makes up all the rounds that it has missed, at one instant.
# Many more than this would be taken for a busy wait.
_MOST_ROUNDS_MISSED = 20_000


class Span(NamedTuple):
    """When a timer was set and when it is due, in nanoseconds."""

    started: int
    deadline: int

    @property
    def length(self) -> int:
        return self.deadline - self.started


class Lull(NamedTuple):
    """The part of a long wait that follows its latest request or tool run, in nanoseconds."""

    passed: int
    left: int

    def may_delay(self, timer: Span) -> bool:
        length = timer.length
        return length * _FIRST_ROUNDS <= self.passed and length * _LAST_ROUNDS <= self.left

    def longest_leap(self, now: int, timers: Iterable[Span]) -> int:
        """Leaps grow from the lull's start and shrink towards its end, so that there are many."""
        leap, rounds_per_ns = min(self.passed, self.left // 2), 0.0
        for timer in timers:
            if self.may_delay(timer):
                rounds_per_ns += 1 / timer.length
            else:
                leap = min(leap, timer.deadline - now)
        if leap * rounds_per_ns > _MOST_ROUNDS_MISSED:
            return int(_MOST_ROUNDS_MISSED / rounds_per_ns)
        return leap
