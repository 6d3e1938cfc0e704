"""Locks and `SimpleQueue`, whose waits are written in C.

Applications make these objects at import, before any clock opens, so only a change to their types
reaches them all. `release` is not patched. Instead, whenever the scheduler has nobody to resume, it
asks whether a lock that a participant waits for has become free.
"""

import _thread
import ctypes
import functools
import gc
import inspect
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from types import BuiltinMethodType
from typing import Any, NamedTuple

from . import inspection, waits
from .nesting import current
from .real import waits_for_real
from .scheduler import LOCK, Kind, Participant

# A thread outside the clock may hold a lock for a moment. A participant that waits for it this many
# real seconds keeps its turn.
_GRACE = 0.001
# If the test is the only participant and waits with a timeout, it can only be waiting for a thread
# outside the clock. That thread gets at most this many real seconds.
_PATIENCE = 5.0

_acquire_lock = inspect.unwrap(_thread.LockType.acquire)
_acquire_rlock = inspect.unwrap(_thread.RLock.acquire)
_get = inspect.unwrap(queue.SimpleQueue.get)


class _WaitQueue(NamedTuple):
    """The participants that wait for one lock or queue, in their order of arrival."""

    is_free: Callable[[], bool]
    wakeups: deque[waits.Wakeup]


_wait_queues: dict[int, _WaitQueue] = {}
_originals: dict[tuple[type, str], object] = {}


def install() -> None:
    """Replace the blocking methods. This slows every lock a little, so `uninstall` undoes it."""
    for cls, acquire in (_thread.LockType, _acquire_lock), (_thread.RLock, _acquire_rlock):
        for name in "acquire", "__enter__":
            _replace(cls, name, _simulated_acquire(acquire))
    _replace(queue.SimpleQueue, "get", _simulated_get)
    _replace(threading.Condition, "acquire", _ConditionAcquire())


def uninstall() -> None:
    while _originals:
        (cls, name), original = _originals.popitem()
        _set_on_type(cls, name, original)


def forget() -> None:
    """Uninstall in a forked child, where the threads that waited are gone."""
    _wait_queues.clear()
    uninstall()


def _replace(cls: type, name: str, replacement: object) -> None:
    _originals.setdefault((cls, name), vars(cls).get(name))
    _set_on_type(cls, name, replacement)


def _set_on_type(cls: type, name: str, value: object) -> None:
    # `setattr` refuses built-in types, so we write to the dictionary behind `vars(cls)`.
    [namespace] = gc.get_referents(vars(cls))
    if value is None:
        del namespace[name]
    else:
        namespace[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


class _ConditionAcquire:
    """A `Condition` keeps its lock's bound method, which may be older than our replacement."""

    def __get__(self, condition: Any, owner: object = None) -> Any:
        if condition is None:
            return self
        kept: Any = vars(condition)["acquire"]
        is_built_in = bool(type(kept) is BuiltinMethodType)
        return kept.__self__.acquire if is_built_in else kept

    def __set__(self, condition: Any, acquire: object) -> None:
        vars(condition)["acquire"] = acquire


@functools.cache
def _simulated_acquire(original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    def acquire(lock: Any, blocking: bool = True, timeout: float = -1) -> Any:
        if not blocking or not (timeout == -1 or 0 < timeout <= threading.TIMEOUT_MAX):
            return original(lock, blocking, timeout)
        if original(lock, False):
            return True
        if (me := _simulated_caller()) is None:
            return original(lock, True, timeout)
        return _wait(
            me,
            lock,
            lambda seconds: original(lock, True, -1 if seconds is None else seconds),
            None if timeout == -1 else timeout,
        )

    return acquire


@functools.wraps(_get)
def _simulated_get(self: Any, block: bool = True, timeout: float | None = None) -> Any:
    is_timed = timeout is not None
    if not block or (is_timed and not 0 < timeout <= threading.TIMEOUT_MAX):  # type: ignore[operator]
        return _get(self, block, timeout)
    if (me := _simulated_caller()) is None:
        return _get(self, block, timeout)
    items = []

    def take(seconds: float | None) -> bool:
        try:
            items.append(_get(self, True, seconds))
        except queue.Empty:
            return False
        return True

    if take(0) or _wait(me, self, take, timeout):
        return items[0]
    raise queue.Empty


def wait_until_free(lock: Any) -> None:
    """Wait as `acquire` would, for a caller that then takes the lock by other means."""
    if isinstance(lock, _thread.RLock):
        lock.acquire()
        lock.release()


def _simulated_caller() -> Participant | None:
    me = current()
    # A signal handler or a finaliser may take a lock in the middle of the clock's own work.
    if me is None or me.in_real_wait or me.waiter is not None or LOCK.is_held():
        return None
    return me


def _wait(
    me: Participant, subject: Any, take: Callable[[float | None], bool], timeout: float | None
) -> bool:
    """Call `take` with no timeout whenever `subject` is free, until it succeeds or time is up."""
    if waits_for_real(sys._getframe()):
        me.on_real_lock = True
        try:
            return take(timeout)
        finally:
            me.on_real_lock = False
    scheduler, is_queue = me.scheduler, isinstance(subject, queue.SimpleQueue)
    if id(subject) not in _wait_queues and threading.active_count() > len(scheduler.participants):
        is_alone = len(scheduler.participants) == 1 and not scheduler.ready
        if timeout is not None and is_alone and inspection.others_may_act():
            if take(min(timeout, _PATIENCE)):
                return True
        elif not is_queue:
            if take(_GRACE):
                return True
            scheduler.contended = True
    wakeup = waits.Wakeup(timeout)
    while current() is not None:
        _wait_in_queue(subject, wakeup, Kind.WORK if is_queue else Kind.LOCK)
        if take(0):
            return True
        if wakeup.timeout == 0:
            return False
        wakeup = waits.Wakeup(wakeup.timeout)
    return take(wakeup.timeout)  # The clock has closed.


def _wait_in_queue(subject: Any, wakeup: waits.Wakeup, kind: Kind) -> None:
    with LOCK:
        waiting = _wait_queues.setdefault(
            id(subject), _WaitQueue(functools.partial(_is_free, subject), deque())
        )
        waiting.wakeups.append(wakeup)
    try:
        wakeup.simulate(kind)
    finally:
        with LOCK:
            waiting.wakeups.remove(wakeup)
            if not waiting.wakeups:
                _wait_queues.pop(id(subject), None)


def _is_free(subject: Any) -> bool:
    if isinstance(subject, queue.SimpleQueue):
        return not queue.SimpleQueue.empty(subject)
    if isinstance(subject, _thread.LockType):
        return not subject.locked()
    # Only Python 3.14 gave `RLock` a `locked`. The calling thread may itself be the owner.
    if subject._is_owned() or not _acquire_rlock(subject, False):
        return False
    _thread.RLock.release(subject)
    return True


def wake_next() -> None:
    """Wake the first waiter of each lock that is free or queue that has an item. Needs `LOCK`."""
    for waiting in list(_wait_queues.values()):
        if waiting.wakeups and waiting.is_free():
            waiting.wakeups[0].wake()
