"""The blocking operations that every patched wait is built from."""

import asyncio
import threading
from threading import get_ident
from typing import NoReturn

from . import alarms
from .base import ENDED, NS, Aborted, real_acquire, to_ns
from .nesting import current, process
from .real import real_time
from .scheduler import LOCK, Kind, Participant, Scheduler, Waiter
from .unwinding import park_thread, silence_thread

#: Participants that were still running when their clock closed, by thread identifier.
leftovers: dict[int, Participant] = {}

# A thread that swallows this many `Aborted` will never leave.
_MAX_ABORTS = 1000

# A busy wait is this many readings of a clock that stands still, and then this much CPU time.
_SPIN_READS, _SPIN_SECONDS = 50_000, 3.0

# Code that reads the time and sleeps for zero seconds this often is waiting for the next instant.
_NUDGE_YIELDS = 2000


class Wakeup:
    """A one-time wake-up for the thread that made it, even if its clock has changed meanwhile."""

    __slots__ = ("_ident", "_is_waiting", "_left", "_real", "_turn", "fired", "waiter")

    def __init__(self, timeout: float | None = None) -> None:
        self.fired = False
        self.waiter: Waiter | None = None
        self._left = None if timeout is None else to_ns(timeout)
        self._ident = get_ident()
        self._real: threading.Lock | None = None
        self._turn: Waiter | None = None  # its first turn under the clock that adopts the thread
        self._is_waiting = False

    @property
    def timeout(self) -> float | None:
        """What is left of the timeout."""
        return None if self._left is None else self._left / NS

    def release(self) -> None:
        """Wake the thread. Named as `Condition.notify` expects of its waiters."""
        with LOCK:
            if not self.fired:
                is_adopted = adopt_woken(self._ident)
                if is_adopted and self._is_waiting:
                    self._turn = _queue_up(self._ident)
                self._fire(is_adopted)
                if self.waiter is not None:
                    self.waiter.participant.scheduler.dispatch()

    def wake(self) -> None:
        """`release` for a scheduler that is about to dispatch, on any thread. Needs `LOCK`."""
        if not self.fired:
            self._fire(_adopt(self._ident))

    def _fire(self, is_adopted: bool) -> None:
        self.fired = True
        if self._real is not None:
            self._real.release()
        elif self.waiter is not None:
            participant = self.waiter.participant
            scheduler = participant.scheduler
            scheduler.recall(participant)
            if is_adopted or (scheduler.suspended and _is_active(self._ident)):
                scheduler.resume(self.waiter)
            else:
                scheduler.wake(self.waiter)

    def wait(self, kind: Kind) -> bool:
        """Block until released, or until the timeout. Returns whether it was released."""
        self._is_waiting = True
        try:
            return self._wait(kind)
        finally:
            with LOCK:
                self._is_waiting = False
            if self._turn is not None:
                self._turn.participant.scheduler.block(self._turn)

    def _wait(self, kind: Kind) -> bool:
        if not self.simulate(kind):
            with LOCK:
                if self.fired:
                    return True
                self._real = threading.Lock()
                real_acquire(self._real)
            real_acquire(self._real, timeout=-1 if self._left is None else self._left / NS)
        return self.fired

    def simulate(self, kind: Kind) -> bool:
        """`wait`, for as long as the thread is under a clock. Returns whether the wait is over."""
        while (waiter := self._block(kind)) is not None:
            me = waiter.participant
            if waiter.error is not None:
                unwind(me.scheduler.exception(waiter.error))
            if self._left is not None:
                self._left = max(self._left - (me.scheduler.now - waiter.started), 0)
            if not waiter.released and not (alarms.ring_if_due(me) and self._left != 0):
                return True
        return self.fired

    def _block(self, kind: Kind) -> Waiter | None:
        waiter = None
        try:
            with LOCK:
                if self.fired or (me := current()) is None:
                    return None
                scheduler = me.scheduler
                deadline = None if self._left is None else scheduler.now + self._left
                waiter = self.waiter = Waiter(me, kind, alarms.sooner(me, deadline))
                scheduler.suspend(waiter)
            scheduler.block(waiter)
            return waiter
        finally:
            if waiter is not None and not waiter.resumed:  # The wait was interrupted, as by Ctrl-C.
                with LOCK:
                    scheduler.resume(waiter)


def _is_active(ident: int) -> bool:
    return process.active is not None and ident in process.active.participants


def adopt_woken(ident: int) -> bool:
    """Adopt a thread that a participant wakes. Returns whether it is new. Needs `LOCK`."""
    return _is_active(get_ident()) and _adopt(ident)


def _adopt(ident: int) -> bool:
    scheduler = process.active
    if scheduler is None or _is_active(ident):
        return False
    leftovers.pop(ident, None)
    scheduler.adopt(ident)
    return True


def _queue_up(ident: int) -> Waiter:
    """Make a worker that has outlived its clock wait for its turn, as it did under that clock."""
    assert process.active is not None
    scheduler = process.active
    turn = Waiter(scheduler.participants[ident], Kind.TURN)
    scheduler.wake(turn)
    scheduler.suspend(turn)
    return turn


def sleep(seconds: float, kind: Kind) -> None:
    """Let `seconds` pass for the calling thread."""
    Wakeup(seconds).wait(kind)


def unwind(error: Aborted | None = None) -> NoReturn:
    """Raise `Aborted`, or park a thread that keeps swallowing it."""
    me = current_or_leftover()
    # An event loop's thread is not counted, since it is rightly unwound once for each of its tasks.
    if me is not None and me is not me.scheduler.test and not asyncio._get_running_loop():
        me.aborts += 1
        if me.aborts > _MAX_ABORTS:
            park()
    raise error or Aborted(ENDED)


def current_or_leftover() -> Participant | None:
    """The calling thread's part in an open clock, or else in one that has closed."""
    return current() or leftovers.get(get_ident())


def as_leftover() -> Participant | None:
    """The calling thread's part in a clock that has closed, unless an open one knows it."""
    me = leftovers.get(get_ident())
    return me if me is not None and current() is None else None


def refuse_leftover() -> None:
    """Keep a thread that an earlier test left running from going on."""
    if as_leftover():
        unwind()


def park() -> NoReturn:
    """Take the calling thread out of every clock, and block it permanently."""
    me = current_or_leftover()
    if me is not None and me.on_park is not None:
        me.on_park()
    end_thread(threading.current_thread())
    park_thread()


def end_thread(thread: threading.Thread) -> None:
    """Wake the threads that are joining the calling thread, and take it out of every clock."""
    with LOCK:
        for wakeup in vars(thread).pop("_llmfault_joiners", ()):
            wakeup.release()
        leftovers.pop(get_ident(), None)
        while (me := current()) is not None:
            me.scheduler.leave(me)


def take_turn(me: Participant, turn: Waiter) -> None:
    """Bind a participant that was created earlier to the calling thread, and wait for its turn."""
    scheduler = me.scheduler
    with LOCK:
        if scheduler.closed:
            if scheduler.closing:  # Otherwise the test goes on, in real time.
                leftovers[get_ident()] = me
                silence_thread(threading.current_thread())
            return
        scheduler.bind(me, get_ident(), threading.current_thread())
    scheduler.block(turn)


def note_yield(scheduler: Scheduler, *, may_spin: bool = True) -> None:
    """Count a zero sleep, or a turn of an event loop that did not wait."""
    if scheduler.idle_reads > scheduler.reads_at_yield:
        scheduler.idle_yields += 1
        if scheduler.idle_yields == _NUDGE_YIELDS:
            scheduler.nudge()
    if may_spin:
        note_idle_read(scheduler)
    scheduler.reads_at_yield = scheduler.idle_reads


def note_idle_read(scheduler: Scheduler) -> None:
    """Count a reading of a clock that has not moved, and abort a loop that does nothing else."""
    reads = scheduler.idle_reads = scheduler.idle_reads + 1
    if reads < _SPIN_READS or reads % 1000:  # Reading the CPU time is too slow to do each time.
        return
    if reads == _SPIN_READS:
        scheduler.idle_reads_cpu = real_time.process_time()
    elif real_time.process_time() - scheduler.idle_reads_cpu > _SPIN_SECONDS:
        scheduler.idle_reads = 0
        raise Aborted(
            scheduler.fail(
                "A busy wait cannot be simulated: the code keeps checking the time, or yielding "
                "with sleep(0), and simulated time passes only while it sleeps or blocks."
            )
        )
