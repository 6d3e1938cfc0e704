"""The blocking operations that every patched wait is built from."""

import asyncio
import threading
from threading import get_ident
from typing import NoReturn

from . import alarms
from .base import ENDED, Aborted
from .nesting import current, process
from .participants import NS, Kind, Participant, Waiter, to_ns
from .real import real_time
from .scheduler import LOCK, Scheduler
from .unwinding import park_thread, silence_thread

#: Participants that were still running when their clock closed, by thread identifier.
leftovers: dict[int, Participant] = {}

# A thread that swallows this many `Aborted` will never leave.
_MAX_ABORTS = 1000

# A busy wait is this many readings of a clock that stands still, and then this much CPU time.
_SPIN_READS, _SPIN_SECONDS = 50_000, 3.0

# So many zero sleeps at one instant, each after a reading of it, wait for the instant to pass.
_NUDGE_YIELDS = 2000


class Signal:
    """A one-time wake-up for the thread that made it, whichever clock that is under by then."""

    __slots__ = ("_ident", "_real", "fired", "waiter")

    def __init__(self) -> None:
        self.fired = False
        self.waiter: Waiter | None = None
        self._ident = get_ident()
        self._real: threading.Lock | None = None

    def release(self) -> None:
        """Wake the thread. Named as `Condition.notify` expects of its waiters."""
        with LOCK:
            if self.fired:
                return
            self.fired = True
            moved = adopt_woken(self._ident)
            if self._real is not None:
                self._real.release()
            elif self.waiter is not None:
                scheduler = self.waiter.participant.scheduler
                if moved or (scheduler.suspended and _is_active(self._ident)):
                    scheduler.resume(self.waiter)
                else:
                    scheduler.wake(self.waiter)
                    scheduler.dispatch()

    def wait(self, timeout: float | None, kind: Kind) -> bool:
        """Block until released, or for `timeout` seconds. Returns whether it was released."""
        left = None if timeout is None else to_ns(timeout)
        while (waiter := self._simulate(left, kind)) is not None:
            if waiter.error is not None:
                unwind(waiter.error)
            me = waiter.participant
            if left is not None:
                left -= me.scheduler.now - waiter.started
            if not waiter.released and not (alarms.ring_if_due(me) and left != 0):
                return self.fired
        if self._real is not None:
            self._real.acquire(timeout=-1 if left is None else left / NS)
        return self.fired

    def _simulate(self, length: int | None, kind: Kind) -> Waiter | None:
        waiter = None
        try:
            with LOCK:
                if self.fired:
                    return None
                me = current()
                if me is None:
                    self._real = threading.Lock()
                    self._real.acquire()
                    return None
                scheduler = me.scheduler
                deadline = None if length is None else scheduler.now + length
                waiter = self.waiter = Waiter(me, kind, alarms.sooner(me, deadline))
                scheduler.suspend(waiter)
            scheduler.block(waiter)
            return waiter
        finally:
            if waiter is not None and not waiter.resumed:  # Ctrl-C
                with LOCK:
                    scheduler.resume(waiter)


def _is_active(ident: int) -> bool:
    return process.active is not None and ident in process.active.participants


def adopt_woken(ident: int) -> bool:
    """Let a thread that a participant wakes take part. Returns whether it is new. Needs `LOCK`."""
    scheduler = process.active
    if scheduler is None or _is_active(ident) or not _is_active(get_ident()):
        return False
    leftovers.pop(ident, None)
    scheduler.adopt(ident)
    return True


def sleep(seconds: float, kind: Kind) -> None:
    """Let `seconds` pass for the calling thread."""
    Signal().wait(seconds, kind)


def unwind(reason: str) -> NoReturn:
    """Raise `Aborted`, or park a thread that keeps swallowing it."""
    me = current() or leftovers.get(get_ident())
    # A loop's thread is unwound once for each of its tasks.
    if me is not None and me is not me.scheduler.test and not asyncio._get_running_loop():
        me.aborts += 1
        if me.aborts > _MAX_ABORTS:
            park()
    raise Aborted(reason)


def as_leftover() -> Participant | None:
    """The calling thread's part in a clock that has closed, unless an open one knows it."""
    me = leftovers.get(get_ident())
    return me if me is not None and current() is None else None


def refuse_leftover() -> None:
    """Keep a thread that an earlier test left running from going on."""
    if as_leftover():
        unwind(ENDED)


def park() -> NoReturn:
    """Take the calling thread out of every clock, and block it for good."""
    me = current() or leftovers.get(get_ident())
    if me is not None and me.on_park is not None:
        me.on_park()
    end_thread(threading.current_thread())
    park_thread()


def end_thread(thread: threading.Thread) -> None:
    """Wake those who join the calling thread, and go on without it."""
    with LOCK:
        for signal in vars(thread).pop("_llmfault_joiners", ()):
            signal.release()
        leftovers.pop(get_ident(), None)
        while (me := current()) is not None:
            me.scheduler.leave(me)


def take_turn(me: Participant, turn: Waiter) -> None:
    """Give a participant that was announced earlier the calling thread, and wait for its turn."""
    scheduler = me.scheduler
    with LOCK:
        if scheduler.closed:
            if scheduler.closing:  # otherwise the test goes on, in real time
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
    """Count a look at a clock that has not moved, and end a loop that does nothing else."""
    reads = scheduler.idle_reads = scheduler.idle_reads + 1
    if reads < _SPIN_READS or reads % 1000:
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
