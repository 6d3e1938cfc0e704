"""The simulated clock, as the harness sees it."""

import asyncio
import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from threading import get_ident

from . import alarms, executors, loops, probes, shims, threads, waits, watchdog
from .base import ENDED, Aborted, Clock
from .nesting import current, pop, process, push
from .participants import NS, Kind, Participant
from .real import RealClock, in_trio, real_time
from .scheduler import LOCK, Scheduler
from .timeline import end_provider_wait
from .wall import WallTime


@functools.cache
def _install() -> None:
    for module in (shims, threads, executors, loops, alarms, probes):
        module.install()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_return_to_real_time)


def _return_to_real_time() -> None:
    process.active = None
    LOCK._at_fork_reinit()  # type: ignore[attr-defined]
    waits.leftovers.clear()
    watchdog.forget()


def work_is_left() -> bool:
    """With no clock open: whether one left a thread at work, or a job in an executor's queue."""
    return bool(waits.leftovers or executors.unfinished)


class SimulatedClock(Clock):
    """Time that jumps ahead whenever all of the test's threads and tasks are waiting.

    `on_error` gets the message for anything that cannot be simulated, on any thread, and must not
    block. `on_blocked_loop` gets the length of each `time.sleep` on a running event loop.
    """

    def __init__(
        self, *, on_error: Callable[[str], None], on_blocked_loop: Callable[[float], None]
    ) -> None:
        self._wall = WallTime()
        self._successor: RealClock | None = None
        self._scheduler = Scheduler(
            on_error=on_error,
            on_blocked_loop=on_blocked_loop,
            on_jump=self._wall.move_to,
            watch=watchdog.watch,
        )

    @property
    def now(self) -> float:
        """Simulated seconds since the clock started."""
        return self._successor.now if self._successor else self._scheduler.now / NS

    def hand_over(self) -> RealClock:
        """Go on in real time from `now`, for good. Waits under way run out in real time."""
        successor = RealClock(self.now).__enter__()
        with LOCK:
            self._successor = successor
            pop(self._scheduler)
        self._wall.stop()
        return successor

    def wait(self, seconds: float) -> None:
        with self._provider_wait():
            waits.sleep(seconds, Kind.PROVIDER)

    async def await_(self, seconds: float) -> None:
        with self._provider_wait() as scheduler:
            self._refuse(scheduler, _foreign_loop())
            loop = asyncio.get_running_loop()
            future = loop.create_future()
            timer = loop.call_later(seconds, end_provider_wait, future)
            try:
                await future
            finally:
                timer.cancel()

    def check_caller(self) -> None:
        me = self._join()
        me.made_request = True
        me.scheduler.note_request()
        self._refuse(me.scheduler, _foreign_loop() or _mocked_sleep())

    def abort(self, reason: str) -> None:
        self._scheduler.abort(reason)

    def park(self) -> None:
        if get_ident() != self._scheduler.test.ident:
            waits.park()

    @contextlib.contextmanager
    def real_work(self) -> Iterator[None]:
        scheduler = self._scheduler
        with LOCK:
            scheduler.real_work += 1
        try:
            yield
        finally:
            with LOCK:
                scheduler.real_work -= 1
                scheduler.dispatch()

    def _advance(self, seconds: float) -> None:
        if self._successor:
            self._successor.advance(seconds)
            return
        if not self._entered or self._scheduler.closed:
            raise RuntimeError("the clock is not running: advance it inside the test")
        self._join().scheduler.note_request()
        waits.sleep(seconds, Kind.SLEEP)

    def _join(self) -> Participant:
        """The calling thread as a participant of the innermost clock, adopted if need be."""
        scheduler = process.active
        if scheduler is None or scheduler.closing or self._scheduler.closed:
            waits.unwind(ENDED)
        me = scheduler.participants.get(get_ident())
        if me is None:
            if get_ident() in waits.leftovers:
                waits.unwind(ENDED)
            with LOCK:
                me = None if scheduler.closed else scheduler.adopt(get_ident())
        return me or waits.unwind(ENDED)

    @contextlib.contextmanager
    def _provider_wait(self) -> Iterator[Scheduler]:
        scheduler = self._join().scheduler
        scheduler.note_request()
        with LOCK:
            scheduler.provider_waits += 1
        try:
            yield scheduler
        finally:
            with LOCK:
                scheduler.provider_waits -= 1

    def _refuse(self, scheduler: Scheduler, cause: str | None) -> None:
        if cause is not None:
            raise Aborted(scheduler.report(cause))

    def _start(self) -> None:
        _install()
        shims.restore()
        if (me := current()) is not None and me.scheduler.ready:
            waits.sleep(0, Kind.TURN)  # a thread that has yet to start could not be woken later
        self._scheduler.perf_counter_base = math.ceil(real_time.perf_counter())
        self._wall.start()
        with LOCK:
            push(self._scheduler)

    def _stop(self) -> None:
        if self._successor:
            self._successor.__exit__()
            return
        scheduler = self._scheduler
        try:
            self._unwind_leftovers()
        finally:
            with LOCK:
                self._mark_leftovers()
                pop(scheduler)
            self._wall.stop()

    def _unwind_leftovers(self) -> None:
        scheduler = self._scheduler
        with LOCK:
            scheduler.begin_closing()
            others = scheduler.ready or len(scheduler.running) > 1
            timelines = list(scheduler.loops)
        for timeline in timelines:
            timeline.abandon()
        if others and process.active is scheduler:
            waits.sleep(0, Kind.TURN)

    def _mark_leftovers(self) -> None:
        """Threads that are still at work are stopped at their next sleep or request."""
        busy = [p for p in self._scheduler.running if p.disposable and p.ident is not None]
        frames = sys._current_frames() if busy else {}
        for participant in busy:
            ident = participant.ident or 0
            if ident in frames and not probes.waits_for_work(frames[ident]):
                waits.leftovers[ident] = participant


def _foreign_loop() -> str | None:
    loop = asyncio._get_running_loop()
    if loop is None:
        return "Simulated time does not work under trio, only asyncio." if in_trio() else None
    if isinstance(loop, loops.SupportedLoop):
        return None
    name = f"{type(loop).__module__}.{type(loop).__qualname__}"
    return f"Simulated time does not work on {name}, only on asyncio's selector event loop."


def _mocked_sleep() -> str | None:
    name = shims.mocked_sleep()
    return name and (
        f"{name} is mocked, so the application's waits cannot be measured. "
        "Remove the mock: simulated sleeps take no real time."
    )
