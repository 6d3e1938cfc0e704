"""One asyncio event loop under one simulated clock."""

from __future__ import annotations

import asyncio
import heapq
import inspect
import itertools
import math
from typing import Any, NamedTuple
from weakref import WeakSet, ref

from . import alarms, inspection, waits
from .awaiting import Future, has_main_task, woken_by
from .base import ENDED, NS, Aborted, Stack, to_ns
from .channels import Channel, Timeout
from .loop_io import RealIO
from .real import real_monotonic
from .scheduler import LOCK, Kind, Participant, Scheduler, Waiter
from .skipping import Span
from .unwinding import silence_loop

# A loop that never runs out of callbacks lets other threads run this often.
_TURN_ITERATIONS = 256
# Cancelled timers are dropped when the heap has doubled, and grown by this many more.
_SPARE_TIMERS = 256
# `asyncio.sleep` ends with this callback. `simulated` checks that it exists.
_end_sleep = getattr(asyncio.futures, "_set_result_unless_cancelled", None)


def end_provider_wait(future: asyncio.Future[None]) -> None:
    """The timer callback that ends a provider's wait, and identifies the timer as such a wait."""
    if not future.done():
        future.set_result(None)


def _is_sleep(handle: Any) -> bool:
    callback = handle._callback
    return callback is end_provider_wait or callback is _end_sleep


def _abort_sleep(future: asyncio.Future[Any], reason: str) -> None:
    if not future.done():
        future.set_exception(Aborted(reason))


class _Timer(NamedTuple):
    deadline: float
    arrival: int
    started: int
    real_expiry: float
    task: ref[asyncio.Task[Any]] | None  # The task that set it.
    handle: Any

    def as_timeout(self) -> Timeout:
        task = self.task() if self.task else None
        return Timeout(
            None if task is None or task.done() else task, self.started, self.real_expiry
        )


class LoopTimers:
    """Keeps the loop's timers in whole nanoseconds and in order of arrival, and does its waiting.

    The loop's own heap has neither property: it compares floats, and shuffles equal ones.
    """

    def __init__(self, loop: Any, scheduler: Scheduler, outer: LoopTimers | None) -> None:
        self.scheduler = scheduler
        self.outer = outer
        self.io = RealIO(loop, lambda: scheduler.now, self.main_task_sleeps)
        self.tasks: WeakSet[asyncio.Task[Any]] = WeakSet()  # created under this clock
        self._loop = loop
        self._timers: list[_Timer] = []
        self._arrivals = itertools.count()
        self._compact_at = _SPARE_TIMERS
        self._busy_iterations = 0
        self._aborted = False
        silence_loop(loop)
        with LOCK:
            scheduler.loops.add(self)

    def call_at(
        self, when: float, delay: float, callback: Any, args: Any, context: Any = None
    ) -> Any:
        loop = self._loop
        loop._check_closed()
        if loop._debug:
            loop._check_thread()
            loop._check_callback(callback, "call_at")
        handle = asyncio.TimerHandle(when, callback, args, loop, context)
        self.add(handle, delay)
        return handle

    def add(self, handle: Any, delay: float) -> None:
        scheduler = self.scheduler
        if scheduler.aborted is not None and _is_sleep(handle):
            self._loop.call_soon(_abort_sleep, handle._args[0], scheduler.aborted)
            return
        if len(self._timers) > self._compact_at:
            self._timers = [timer for timer in self._timers if not timer.handle.cancelled()]
            heapq.heapify(self._timers)
            self._compact_at = 2 * len(self._timers) + _SPARE_TIMERS
        length = to_ns(delay)
        deadline = math.inf if length is None else scheduler.now + length
        task = asyncio.current_task(self._loop)
        owner, expiry = ref(task) if task else None, real_monotonic() + delay
        timer = _Timer(deadline, next(self._arrivals), scheduler.now, expiry, owner, handle)
        heapq.heappush(self._timers, timer)

    def take_over(self) -> None:
        """Simulate the timers that were set in real time."""
        now = real_monotonic()
        for handle in sorted(self._loop._scheduled):
            handle._scheduled = False
            if not handle.cancelled():
                self.add(handle, handle.when() - now)
        self._loop._scheduled.clear()
        self._loop._timer_cancelled_count = 0

    def hand_back(self) -> None:
        """Let what remains of each timer run in real time."""
        now = real_monotonic()
        for deadline, *_, handle in sorted(self._timers):
            if not handle.cancelled():
                handle._when = now + (deadline - self.scheduler.now) / NS
                handle._scheduled = True
                heapq.heappush(self._loop._scheduled, handle)
        self._timers.clear()

    def prepare_iteration(self, me: Participant) -> None:
        """Wait until the loop has something to do, so that its own `select` need not block."""
        loop, scheduler = self._loop, self.scheduler
        if scheduler.closing:
            self.abandon()
        elif scheduler.aborted is not None and not self._aborted:
            self._aborted = True
            for future in self._sleeps():
                _abort_sleep(future, scheduler.aborted)
        deadline = self._run_due()
        if loop._ready or loop._stopping:
            self._note_busy(deadline)
            return
        self._busy_iterations = 0
        self._wait(me, alarms.sooner(me, deadline))
        alarms.ring_if_due(me)
        if not scheduler.closing:
            self._run_due()
        if not loop._ready:
            loop._ready.append(asyncio.Handle(lambda: None, (), loop))

    def _run_due(self) -> int | None:
        """Queue the timers that are due, and return the next deadline."""
        timers, now = self._timers, self.scheduler.now
        while timers:
            deadline, handle = timers[0].deadline, timers[0].handle
            if not handle._cancelled:
                if deadline > now:
                    return None if deadline == math.inf else int(deadline)
                self._loop._ready.append(handle)
            heapq.heappop(timers)
        return None

    def _note_busy(self, deadline: int | None) -> None:
        self._busy_iterations += 1
        scheduler = self.scheduler
        if self._busy_iterations > _TURN_ITERATIONS:
            if self._busy_iterations % _TURN_ITERATIONS == 0 and len(scheduler.running) == 1:
                waits.sleep(0, Kind.TURN)
            waits.note_yield(scheduler, may_spin=deadline is not None)

    def _wait(self, me: Participant, deadline: int | None) -> None:
        loop, scheduler = self._loop, self.scheduler
        waiter = Waiter(me, Kind.WORK, deadline)
        waiter.loop = self
        if self._timers and (first := self._timers[0]).deadline == deadline:
            waiter.is_sleep, waiter.started = _is_sleep(first.handle), first.started
        if self.io.refresh():
            if loop._selector.select(0):
                return
            waiter.interrupt = loop._write_to_self
        wakeup = loop._llmfault_wakeup = waits.Wakeup()
        try:
            with LOCK:
                if loop._ready or wakeup.fired or scheduler.closed or self._must_unwind():
                    waiter.resumed = True
                    return
                wakeup.waiter = waiter
                scheduler.suspend(waiter)
            if waiter.interrupt is not None and not waiter.resumed:
                self._select(waiter)
            scheduler.block(waiter)
        finally:
            loop._llmfault_wakeup = None
            if not waiter.resumed:  # The wait was interrupted, as by Ctrl-C.
                with LOCK:
                    scheduler.resume(waiter)
            self.io.end_wait(lambda: self.timeouts(scheduler.now))
        if waiter.error is not None:
            raise scheduler.exception(waiter.error)

    def _must_unwind(self) -> bool:
        scheduler = self.scheduler
        return scheduler.aborted is not None and not self._aborted and not scheduler.closing

    def _select(self, waiter: Waiter) -> None:
        events = self._loop._selector.select(None)
        with LOCK:
            if all(self.io.is_wake_up(key) for key, _ in events):
                self.scheduler.wake(waiter)
                self.scheduler.dispatch()
            else:  # Run out of turn, since whoever has the turn may be waiting for our answer.
                self.scheduler.resume(waiter)

    def holds(self, *, is_sleep: bool) -> bool:
        return self.io.holds(is_sleep=is_sleep, provider_waits=self.scheduler.provider_waits > 0)

    def timeouts(self, until: float) -> list[Timeout]:
        timers, found, nodes = self._timers, [], [0]
        while nodes:  # Walk only the top of the heap, since a load test has thousands of timers.
            index = nodes.pop()
            if index < len(timers) and timers[index].deadline <= until:
                timer = timers[index]
                if not timer.handle._cancelled and not _is_sleep(timer.handle):
                    found.append(timer.as_timeout())
                nodes += 2 * index + 1, 2 * index + 2  # its children
        return found

    def spans(self) -> list[Span]:
        return [
            Span(timer.started, int(timer.deadline))
            for timer in self._timers
            if not timer.handle._cancelled and timer.deadline < math.inf
        ]

    def channels(self) -> list[Channel]:
        return self.io.channels()

    def sleepers(self) -> set[Future]:
        return woken_by(future for future in self._sleeps() if not future.done())

    def main_task_sleeps(self) -> bool:
        return has_main_task(self.sleepers())

    def expects_io(self) -> bool:
        return self.io.expects_answer()

    def stacks(self) -> list[Stack]:
        # Tasks are named "Task-1" and so on, so this is the order in which they were made.
        tasks = sorted(
            asyncio.all_tasks(self._loop), key=lambda t: (len(t.get_name()), t.get_name())
        )
        return [Stack("task", task.get_name(), inspection.task_stack(task)) for task in tasks]

    def _sleeps(self) -> dict[asyncio.Future[Any], bool]:
        """The futures of the pending sleeps, and whether each is the provider's."""
        return {
            handle._args[0]: handle._callback is end_provider_wait
            for *_, handle in sorted(self._timers)
            if _is_sleep(handle)
        }

    def abandon(self) -> None:
        """End this clock's tasks that sleep, wait for a lock or have not started.

        Other tasks are left alone, since they may be services that outlive the test.
        """
        loop = self._loop
        if loop.is_closed() or (loop.is_running() and asyncio._get_running_loop() is not loop):
            return
        sleeps = self._sleeps()
        for task in list(self.tasks):
            awaited = getattr(task, "_fut_waiter", None)
            if awaited in sleeps:
                sleeps[awaited] = True
            elif not task.done() and _has_yet_to_work(task):
                self.tasks.discard(task)
                task.cancel(ENDED)
        for future, is_leftover in sleeps.items():
            if is_leftover:
                _abort_sleep(future, ENDED)


def _has_yet_to_work(task: asyncio.Task[Any]) -> bool:
    """Whether a task has not started, or waits for a lock or a semaphore."""
    coroutine: Any = task.get_coro()
    if not inspect.iscoroutine(coroutine):
        return False
    if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
        return True
    while inspect.iscoroutine(coroutine.cr_await):
        coroutine = coroutine.cr_await
    return bool(coroutine.cr_code.co_name == "acquire")
