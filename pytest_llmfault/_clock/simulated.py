"""The simulated clock, as the harness sees it."""

import asyncio
import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Thread, get_ident

from pytest_llmfault._model.errors import HarnessError

from . import (
    executors,
    forks,
    greenlets,
    inspection,
    locks,
    loops,
    patching,
    shims,
    waits,
    watchdog,
)
from .base import NS, Aborted, Clock, Stuck, to_ns
from .loop_timers import end_provider_wait
from .nesting import current, pop, process, push
from .real import RealClock, in_trio, real_time
from .scheduler import LOCK, Interruption, Kind, Participant, Scheduler
from .unwinding import THREAD_END
from .wall import WallTime


@functools.cache
def _install() -> None:
    _check_private_names()
    for module in (shims, patching, inspection, greenlets):
        module.install()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=forks.before_fork, after_in_child=_return_to_real_time)


def _check_private_names() -> None:
    """Refuse a Python that lacks a name which we read but do not patch."""
    loop, executor = asyncio.BaseEventLoop(), ThreadPoolExecutor()
    names = [
        (threading, "_active"),
        (threading.Condition(), "_waiters _lock _is_owned _release_save _acquire_restore"),
        (threading.Thread(), f"_daemonic _invoke_excepthook {THREAD_END}"),
        (executor, "_max_workers _threads"),
        (asyncio.futures, "_set_result_unless_cancelled"),
        (loop, "_ready _scheduled _stopping _thread_id _timer_cancelled_count"),
        (loops.SupportedLoop, "_make_self_pipe _write_to_self"),
        (asyncio.TimerHandle, "_args _callback _cancelled _scheduled _when"),
    ]
    with contextlib.closing(loop):
        for owner, attributes in names:
            for attribute in attributes.split():
                patching.private(owner, attribute)


def _return_to_real_time() -> None:
    forks.after_fork_in_child()
    if process.active is not None:  # A clock that the child opens must not run backwards.
        process.reached = max(process.reached, process.active.monotonic())
    process.active = None
    LOCK._at_fork_reinit()  # type: ignore[attr-defined]
    waits.leftovers.clear()
    locks.forget()
    watchdog.forget()


def is_from_earlier_clock(thread: Thread) -> bool:
    """Whether the thread was started under a clock other than the one that is open."""
    is_ours = process.active is not None and thread in process.active.started
    return hasattr(thread, "_llmfault_joiners") and not is_ours


def work_is_left() -> bool:
    """Whether a closed clock left a thread running, or work in an executor's queue."""
    return bool(waits.leftovers or executors.unfinished)


class SimulatedClock(Clock):
    """Time that jumps ahead whenever all of the test's threads and tasks are waiting.

    `on_error` gets the message for anything that cannot be simulated, on any thread, and must not
    block. `on_blocked_loop` gets the length of each `time.sleep` on a running event loop.
    `on_stuck`, if given, gets each deadlock in place of `on_error`, before `Stuck` is raised.
    """

    def __init__(
        self,
        *,
        on_error: Callable[[str], None],
        on_blocked_loop: Callable[[float], None],
        on_stuck: Callable[[Stuck], None] | None = None,
    ) -> None:
        self._on_stuck = on_stuck or (lambda stuck: on_error(str(stuck)))
        self._pid = os.getpid()
        self._wall = WallTime()
        self._successor: RealClock | None = None
        self._new_scheduler = functools.partial(
            Scheduler,
            on_error=on_error,
            on_blocked_loop=on_blocked_loop,
            on_jump=self._wall.move_to,
            on_stuck=self._note_stuck,
            wake_lock_waiters=locks.wake_next,
        )
        self._scheduler = self._new_scheduler()

    def _note_stuck(self, stuck: Stuck) -> None:
        self.stuck = self.stuck or stuck
        self._on_stuck(stuck)

    @property
    def now(self) -> float:
        return self._successor.now if self._successor else self._scheduler.now / NS

    def hand_over(self) -> RealClock:
        """Switch permanently to real time, from `now`. Waits under way finish in real time."""
        successor = RealClock(self.now).__enter__()
        with LOCK:
            self._successor = successor
            self._pop()
        self._wall.stop()
        return successor

    def continue_in_fork(self) -> None:
        earlier = self._scheduler
        scheduler = self._scheduler = self._new_scheduler()
        self._pid = os.getpid()
        # Before Python 3.13, a fork's thread keeps the number that it had in the parent.
        vars(threading.current_thread())["_native_id"] = threading.get_native_id()
        with LOCK:
            locks.install()
            push(scheduler)
            scheduler.continue_from(earlier)
            watchdog.start()

    def interrupt_after(self, seconds: float, action: Callable[[], None]) -> None:
        scheduler = self._scheduler
        scheduler.interruption = Interruption(scheduler.now + (to_ns(seconds) or 0), action)

    @property
    def readings(self) -> int:
        return self._scheduler.idle_reads

    @contextlib.contextmanager
    def skipping_idle_rounds(self, seconds: float) -> Iterator[None]:
        scheduler = self._scheduler
        with LOCK:
            scheduler.note_request()
            scheduler.skips_until = scheduler.now + (to_ns(seconds) or 0)
        try:
            yield
        finally:
            scheduler.skips_until = None

    @property
    def has_skipped_rounds(self) -> bool:
        return self._scheduler.has_skipped

    def wait(self, seconds: float) -> None:
        with self._provider_wait():
            waits.sleep(seconds, Kind.PROVIDER)

    async def await_(self, seconds: float) -> None:
        with self._provider_wait() as scheduler:
            _refuse(scheduler, _foreign_loop())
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
        if me.idle_for:
            with LOCK:
                me.scheduler.recall(me)
        me.scheduler.note_request()
        _refuse(me.scheduler, _foreign_loop() or shims.mocked_sleep())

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
        if os.getpid() != self._pid:
            forks.refuse()
        scheduler = process.active
        if scheduler is None or scheduler.closing or self._scheduler.closed:
            waits.unwind()
        me = scheduler.participants.get(get_ident())
        if me is None:
            if get_ident() in waits.leftovers:
                waits.unwind()
            with LOCK:
                me = None if scheduler.closed else scheduler.adopt(get_ident())
        return me or waits.unwind()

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

    def _start(self) -> None:
        if library := greenlets.monkey_patcher():
            raise HarnessError(
                f"Simulated time does not work after {library}'s monkey patching. "
                "To run this test in real time, pass virtual_time=False."
            )
        self._pid = os.getpid()
        _install()
        shims.restore()
        if (me := current()) is not None and me.scheduler.ready:
            # Let the threads that have yet to start run first, since they could not be woken later.
            waits.sleep(0, Kind.TURN)
        self._scheduler.perf_counter_base = math.ceil(real_time.perf_counter())
        self._wall.start()
        with LOCK:
            if process.active is None:
                locks.install()
            push(self._scheduler)
            watchdog.start()

    def _pop(self) -> None:
        pop(self._scheduler)
        if process.active is None:
            locks.uninstall()

    def _stop(self) -> None:
        if self._successor:
            self._successor.__exit__()
            return
        try:
            if forks.made_request(self._scheduler):
                self._scheduler.report(forks.REFUSAL, advise=False)
            self._unwind_leftovers()
        finally:
            with LOCK:
                self._mark_leftovers()
                self._pop()
            self._wall.stop()

    def _unwind_leftovers(self) -> None:
        scheduler = self._scheduler
        with LOCK:
            scheduler.begin_closing()
            locks.wake_next()
            others = scheduler.ready or len(scheduler.running) > 1
            loop_timers = list(scheduler.loops)
        for timers in loop_timers:
            timers.abandon()
        if others and process.active is scheduler:
            waits.sleep(0, Kind.TURN)

    def _mark_leftovers(self) -> None:
        """Threads that are still at work are stopped at their next sleep or request."""
        scheduler = self._scheduler
        on_locks = [w.participant for w in scheduler.waiters() if w.kind is Kind.LOCK]
        for participant in (*scheduler.running, *scheduler.background, *on_locks):
            if participant.disposable and participant.ident is not None:
                waits.leftovers[participant.ident] = participant


def _refuse(scheduler: Scheduler, cause: str | None) -> None:
    if cause is not None:
        raise Aborted(scheduler.report(cause))


def _foreign_loop() -> str | None:
    loop = asyncio._get_running_loop()
    if loop is None:
        return "Simulated time does not work under trio, only asyncio." if in_trio() else None
    if isinstance(loop, loops.SupportedLoop):
        return None
    name = f"{type(loop).__module__}.{type(loop).__qualname__}"
    return f"Simulated time does not work on {name}, only on asyncio's selector event loop."
