"""The stack of open clocks, of which only the innermost moves."""

import math
import threading
from threading import get_ident

from .real import real_monotonic
from .scheduler import GRID, Participant, Scheduler


class _ProcessClocks:
    """What all clocks of this process share."""

    #: The innermost open clock.
    active: Scheduler | None = None
    #: The latest monotonic reading of any closed clock, and the thread that closed it.
    reached = 0.0
    reached_on: int | None = None


process = _ProcessClocks()


def current() -> Participant | None:
    """The calling thread's part in the innermost clock that knows it."""
    scheduler = process.active
    while scheduler is not None:
        participant = scheduler.participants.get(get_ident())
        if participant is not None:
            return participant
        scheduler = scheduler.outer
    return None


def push(scheduler: Scheduler) -> None:
    """Make `scheduler` the active one, with the calling thread as its test thread."""
    outer = scheduler.outer = process.active
    start = max(real_monotonic(), process.reached)
    if outer is not None:
        outer.suspended = True
        start = max(start, outer.monotonic())
    scheduler.monotonic_base = math.ceil(start)
    scheduler.bind(scheduler.test, get_ident(), threading.current_thread())
    scheduler.running.add(scheduler.test)
    process.active = scheduler


def pop(scheduler: Scheduler) -> None:
    """Undo `push`, even if clocks are closed out of order."""
    # The next clock continues from this reading, because rate limiters and breakers may outlive
    # this clock. It starts again from real time only when readings would lose their precision.
    reached = max(process.reached, scheduler.monotonic())
    process.reached = reached if reached < GRID else 0.0
    process.reached_on = scheduler.test.ident
    inner = process.active
    if inner is scheduler:
        process.active = scheduler.outer
        if scheduler.outer is not None:
            scheduler.outer.suspended = False
    while inner is not None:
        if inner.outer is scheduler:
            inner.outer = scheduler.outer
        inner = inner.outer
    scheduler.close()
