"""Executors. The participants are the work items, not the workers, which idle outside the clock."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any
from weakref import WeakSet

from . import waits
from .base import ENDED, Aborted, lineage
from .nesting import current
from .patching import Patches, around
from .scheduler import LOCK, Kind, Participant, Scheduler, Waiter
from .threads import real_waits

_WORK_ITEM = "concurrent.futures.thread:_WorkItem"

# This carries the scheduler and the pool from `submit` to the work item that it builds.
_submitting = threading.local()
unfinished: WeakSet["_Submission"] = WeakSet()


class _Pool:
    """One executor's work under one clock. A submission takes part only once a worker is free."""

    def __init__(self, workers: int) -> None:
        self.workers = self.free = workers
        self.initializing = 0
        self.backlog: dict[_Submission, None] = {}
        self.admitted = 0
        self.on_empty: list[waits.Wakeup] = []

    def add(self, submission: "_Submission") -> None:
        self.backlog[submission] = None
        self.admit()

    def remove(self, submission: "_Submission") -> None:
        if submission in self.backlog:
            del self.backlog[submission]
        else:
            self.free += 1
            self.admitted -= 1
        self.admit()

    @property
    def is_busy(self) -> bool:
        return bool(self.admitted or self.initializing)

    def admit(self) -> None:
        while self.free and self.backlog:
            submission = next(iter(self.backlog))
            del self.backlog[submission]
            self.free -= 1
            self.admitted += 1
            # The submission's turn is queued only now that a worker is free to run it.
            if not submission.participant.scheduler.closed:
                submission.participant.scheduler.wake(submission.turn)
        while self.on_empty and not self.is_busy:
            self.on_empty.pop(0).release()


class _Submission:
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
            return work()  # It was cancelled, so this only notifies the future's waiters.
        self.participant.on_park = lambda: self._give_up(future)
        token = lineage.set(self._lineage)
        try:
            waits.take_turn(self.participant, self.turn)
            return work()
        finally:
            lineage.reset(token)
            self._finish()
            waits.end_thread(threading.current_thread())  # An inner clock may have adopted it.

    def withdraw(self, future: Future[Any]) -> None:
        """Give up the turn of work that was cancelled, or failed with its pool, before it ran."""
        with LOCK:
            if not self._taken:
                self._finish()

    def _give_up(self, future: Future[Any]) -> None:
        with contextlib.suppress(InvalidStateError):
            future.set_exception(Aborted(self.participant.scheduler.aborted or ENDED))
        self._pool.free -= 1  # The parked worker will never take another submission.
        self._finish()

    def _finish(self) -> None:
        with LOCK:
            if not self._finished:
                self._finished = True
                unfinished.discard(self)
                self.participant.on_park = None
                self._pool.remove(self)
                self.participant.scheduler.leave(self.participant)


@around(ThreadPoolExecutor, "submit")
def _submit(original: Any, self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    me = waits.current_or_leftover()  # Work that a leftover thread submits is a leftover too.
    if me is None:
        return original(self, fn, *args, **kwargs)
    initializes = _has_initializer(self)
    with LOCK:
        pool = me.scheduler.pools.setdefault(self, _Pool(0 if initializes else self._max_workers))
    worker = _initializing(self, me.scheduler, pool) if initializes else contextlib.nullcontext()
    _submitting.to = me.scheduler, pool
    try:
        with real_waits(me), worker:
            return original(self, fn, *args, **kwargs)
    finally:
        _submitting.to = None


def _has_initializer(executor: Any) -> bool:
    if sys.version_info >= (3, 14):
        return getattr(executor._create_worker_context(), "initializer", None) is not None
    return executor._initializer is not None


@contextlib.contextmanager
def _initializing(executor: Any, scheduler: Scheduler, pool: _Pool) -> Iterator[None]:
    """If the block starts a worker, simulate its initializer. The worker is free after that."""
    me = Participant(scheduler)
    turn = me.waiter = Waiter(me, Kind.TURN)

    def in_turn(initializer: Callable[..., object]) -> Callable[..., None]:
        def initialize(*args: Any) -> None:
            try:
                waits.take_turn(me, turn)
                initializer(*args)
            finally:
                with LOCK:
                    pool.initializing -= 1
                    pool.free += 1
                    pool.admit()
                    waits.end_thread(threading.current_thread())

        return initialize

    def with_context(create: Callable[[], Any]) -> Callable[[], Any]:
        context = create()
        context.initializer = in_turn(context.initializer)
        return lambda: context

    patches, workers = Patches(), len(executor._threads)
    with LOCK:
        pool.free += workers - pool.workers  # These workers were started outside this clock.
    if sys.version_info >= (3, 14):
        patches.wrap(executor, "_create_worker_context", with_context)
    else:
        patches.wrap(executor, "_initializer", in_turn)
    try:
        yield
    finally:
        patches.undo()
        with LOCK:
            pool.workers = len(executor._threads)
            if pool.workers > workers:
                pool.initializing += 1
                scheduler.wake(turn)


@around(_WORK_ITEM, "__init__")
def _work_item_init(
    original: Any, self: Any, future: Future[Any], *args: Any, **kwargs: Any
) -> None:
    original(self, future, *args, **kwargs)
    if getattr(_submitting, "to", None) is not None:
        scheduler, pool = _submitting.to
        submission = self._llmfault_submission = _Submission(scheduler, pool)
        future.add_done_callback(submission.withdraw)
        with LOCK:
            pool.add(submission)


@around(_WORK_ITEM, "run")
def _work_item_run(original: Any, self: Any, *args: Any) -> None:
    submission = vars(self).get("_llmfault_submission")
    if submission is not None:
        submission.run(self.future, lambda: original(self, *args))
        return
    try:
        original(self, *args)
    finally:
        if current() is not None or waits.leftovers:  # The worker was adopted, and is idle again.
            waits.end_thread(threading.current_thread())


@around(ThreadPoolExecutor, "shutdown")
def _shutdown(original: Any, self: Any, wait: bool = True, *, cancel_futures: bool = False) -> Any:
    me = current()
    if me is None:
        return original(self, wait=wait, cancel_futures=cancel_futures)
    pool = me.scheduler.pools.get(self)
    if wait and pool is not None:
        original(self, wait=False, cancel_futures=cancel_futures)
        wakeup = waits.Wakeup()
        with LOCK:
            busy = pool.is_busy
            if busy:
                pool.on_empty.append(wakeup)
        if busy:
            wakeup.wait(Kind.EVENT)
    with real_waits(me):
        return original(self, wait=wait, cancel_futures=cancel_futures)


@around(ProcessPoolExecutor, "submit")
def _submit_to_process(original: Any, self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    future: Future[Any] = original(self, fn, *args, **kwargs)
    if (me := current()) is not None:
        scheduler = me.scheduler
        with LOCK:
            scheduler.real_work += 1
        future.add_done_callback(lambda _: _end_real_work(scheduler))
    return future


def _end_real_work(scheduler: Scheduler) -> None:
    # Do not dispatch here, because the future's later callbacks have yet to wake its waiters. The
    # watchdog will dispatch.
    with LOCK:
        scheduler.real_work -= 1
