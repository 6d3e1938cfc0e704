"""Executors. The participants are the work items, not the workers, which idle outside the clock."""

import concurrent.futures.process
import concurrent.futures.thread
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any
from weakref import WeakSet

from . import waits
from .base import ENDED, Aborted, lineage
from .nesting import current
from .participants import Kind, Participant, Waiter
from .patching import wrap
from .scheduler import LOCK, Scheduler
from .threads import real_waits

# Carries a job from `submit` to the work item that it builds.
_submitting = threading.local()
unfinished: WeakSet["_Job"] = WeakSet()


def install() -> None:
    work_item = concurrent.futures.thread._WorkItem
    wrap(ThreadPoolExecutor, "submit", _submit)
    wrap(ThreadPoolExecutor, "shutdown", _shutdown)
    wrap(work_item, "__init__", _work_item_init)
    wrap(work_item, "run", _work_item_run)
    wrap(concurrent.futures.process.ProcessPoolExecutor, "submit", _submit_to_process)


class _Pool:
    """One executor's jobs under one clock. A job holds time back only once a worker is free."""

    def __init__(self, workers: int) -> None:
        self.free = workers
        self.backlog: dict[_Job, None] = {}
        self.admitted = 0
        self.on_empty: list[waits.Signal] = []

    def add(self, job: "_Job") -> None:
        self.backlog[job] = None
        self._admit()

    def remove(self, job: "_Job") -> None:
        if job in self.backlog:
            del self.backlog[job]
        else:
            self.free += 1
            self.admitted -= 1
        self._admit()
        while self.on_empty and not self.admitted:
            self.on_empty.pop(0).release()

    def _admit(self) -> None:
        while self.free and self.backlog:
            job = next(iter(self.backlog))
            del self.backlog[job]
            self.free -= 1
            self.admitted += 1
            if not job.participant.scheduler.closed:
                job.participant.scheduler.wake(job.turn)


class _Job:
    """A work item's part in the simulation."""

    def __init__(self, scheduler: Scheduler, pool: _Pool) -> None:
        self.participant = Participant(scheduler)
        self.turn = self.participant.waiter = Waiter(self.participant, Kind.TURN)
        self._pool = pool
        self._lineage = lineage.get()
        self._taken = self._finished = False
        unfinished.add(self)

    def run(self, future: Future[Any], work: Callable[[], None]) -> None:
        with LOCK:
            self._taken = not self._finished
        if not self._taken:
            return work()  # cancelled: this only tells the future's waiters
        self.participant.on_park = lambda: self._give_up(future)
        token = lineage.set(self._lineage)
        try:
            waits.take_turn(self.participant, self.turn)
            return work()
        finally:
            lineage.reset(token)
            self._finish()
            waits.end_thread(threading.current_thread())  # an inner clock may have adopted it

    def withdraw_if_cancelled(self, future: Future[Any]) -> None:
        with LOCK:
            if future.cancelled() and not self._taken:
                self._finish()

    def _give_up(self, future: Future[Any]) -> None:
        with contextlib.suppress(InvalidStateError):
            future.set_exception(Aborted(self.participant.scheduler.aborted or ENDED))
        self._pool.free -= 1  # the worker is lost
        self._finish()

    def _finish(self) -> None:
        with LOCK:
            if not self._finished:
                self._finished = True
                unfinished.discard(self)
                self.participant.on_park = None
                self._pool.remove(self)
                self.participant.scheduler.leave(self.participant)


def _submit(original: Callable[..., Future[Any]]) -> Callable[..., Future[Any]]:
    def submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        me = current() or waits.as_leftover()  # what a leftover submits is left over too
        if me is None:
            return original(self, fn, *args, **kwargs)
        with LOCK:
            pool = me.scheduler.pools.setdefault(self, _Pool(self._max_workers))
        _submitting.to = me.scheduler, pool
        me.scheduler.watch()
        try:
            with real_waits(me):
                return original(self, fn, *args, **kwargs)
        finally:
            _submitting.to = None

    return submit


def _work_item_init(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, future: Future[Any], *args: Any, **kwargs: Any) -> None:
        original(self, future, *args, **kwargs)
        if getattr(_submitting, "to", None) is not None:
            scheduler, pool = _submitting.to
            job = self._llmfault_job = _Job(scheduler, pool)
            future.add_done_callback(job.withdraw_if_cancelled)
            with LOCK:
                pool.add(job)

    return __init__


def _work_item_run(original: Callable[..., None]) -> Callable[..., None]:
    def run(self: Any, *args: Any) -> None:
        job = vars(self).get("_llmfault_job")
        if job is not None:
            job.run(self.future, lambda: original(self, *args))
            return
        try:
            original(self, *args)
        finally:
            if current() is not None or waits.leftovers:  # adopted on the way, and now idle
                waits.end_thread(threading.current_thread())

    return run


def _shutdown(original: Callable[..., None]) -> Callable[..., None]:
    def shutdown(self: Any, wait: bool = True, *, cancel_futures: bool = False) -> None:
        me = current()
        if me is None:
            return original(self, wait=wait, cancel_futures=cancel_futures)
        pool = me.scheduler.pools.get(self)
        if wait and pool is not None:
            original(self, wait=False, cancel_futures=cancel_futures)
            signal = waits.Signal()
            with LOCK:
                busy = pool.admitted > 0
                if busy:
                    pool.on_empty.append(signal)
            if busy:
                signal.wait(None, Kind.EVENT)
        with real_waits(me):
            return original(self, wait=wait, cancel_futures=cancel_futures)

    return shutdown


def _submit_to_process(original: Callable[..., Future[Any]]) -> Callable[..., Future[Any]]:
    def submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = original(self, fn, *args, **kwargs)
        if (me := current()) is not None:
            scheduler = me.scheduler
            with LOCK:
                scheduler.real_work += 1
            future.add_done_callback(lambda _: _end_real_work(scheduler))
        return future

    return submit


def _end_real_work(scheduler: Scheduler) -> None:
    # No dispatch: later callbacks have yet to wake the future's waiters. The watchdog does it.
    with LOCK:
        scheduler.real_work -= 1
