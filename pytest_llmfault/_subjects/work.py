"""Measures how much work a run is, in a unit that does not depend on the machine or its load."""

import mmap
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

# The unit is one call of a function. These built-ins start a process, which costs far more.
_STARTS_A_PROCESS = frozenset({"fork", "fork_exec", "posix_spawn", "posix_spawnp", "system"})
_WORK_OF_A_PROCESS = 30_000
_WORK_OF_A_FORK, _MORE_FOR_EACH_MODULE = 60_000, 15  # Its memory is mapped anew, and then copied.


def work_of_a_fork() -> int:
    return rounded(_WORK_OF_A_FORK + _MORE_FOR_EACH_MODULE * len(sys.modules))


def rounded(work: int) -> int:
    """Keeps three binary digits, since two runs of one call differ by a few functions."""
    dropped = max(work.bit_length() - 3, 0)
    return work >> dropped << dropped


@contextmanager
def counting_work() -> Iterator[Callable[[], int]]:
    """Gives a function that tells the work so far, of this thread and of new threads and forks."""
    total = memoryview(mmap.mmap(-1, 8)).cast("q")  # Forks share this memory.

    def count(frame: FrameType, event: str, function: object) -> None:
        if event == "call":
            total[0] += 1
        elif event == "c_call":
            is_process = getattr(function, "__name__", "") in _STARTS_A_PROCESS
            total[0] += _WORK_OF_A_PROCESS if is_process else 1

    earlier = sys.getprofile(), threading.getprofile()
    sys.setprofile(count)
    threading.setprofile(count)
    try:
        yield lambda: total[0]
    finally:
        sys.setprofile(earlier[0])
        threading.setprofile(earlier[1])
