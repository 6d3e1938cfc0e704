"""Threads as participants: starting, joining, and `Condition`, which the other waits use."""

import asyncio
import contextlib
import itertools
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from socketserver import BaseServer
from typing import Any

from . import locks, waits
from .base import lineage
from .frames import local_of, outwards, top_frames
from .nesting import current
from .patching import Patches, around, caller
from .real import keeps_real_time, module_of, waits_for_real
from .scheduler import LOCK, Kind, Participant, Waiter

_CONDITION_WAIT = threading.Condition.wait.__code__


@contextlib.contextmanager
def real_waits(me: Participant) -> Iterator[None]:
    """Let the participant wait in real time, as for a new thread to start, and keep its turn."""
    before, me.in_real_wait = me.in_real_wait, True
    try:
        yield
    finally:
        me.in_real_wait = before


@around(threading.Condition, "wait")
def _condition_wait(original: Any, self: Any, timeout: float | None = None) -> Any:
    me = current()
    if me is None or me.in_real_wait or not self._is_owned():
        return original(self, timeout)
    frame = caller()
    if (timeout is not None and not timeout > 0) or waits_for_real(frame):
        return original(self, timeout)
    for_work = module_of(frame) == "queue" and frame.f_code.co_name == "get"
    wakeup = waits.Wakeup(timeout)
    self._waiters.append(wakeup)
    state = self._release_save()
    try:
        return wakeup.wait(Kind.WORK if for_work else Kind.EVENT)
    finally:
        try:
            locks.wait_until_free(self._lock)
        finally:
            self._acquire_restore(state)
            if not wakeup.fired:
                self._waiters.remove(wakeup)


@around(threading.Condition, "notify")
def _condition_notify(original: Any, self: Any, n: int = 1) -> None:
    if self._waiters and current() is not None:
        for waiter in list(itertools.islice(self._waiters, max(n, 0))):
            if not isinstance(waiter, waits.Wakeup):
                _adopt_owner(waiter)
    original(self, n)


def _adopt_owner(lock: object) -> None:
    """Adopt the thread that waits on `lock` in the unpatched `Condition.wait`."""
    for ident, top in top_frames().items():
        # The thread may be a few calls further on, in `_release_save` or in our `acquire`.
        for frame in outwards(top)[:4]:
            if frame.f_code is _CONDITION_WAIT and local_of(frame, "waiter") is lock:
                if not waits_for_real(frame):
                    with LOCK:
                        waits.adopt_woken(ident)
                return


@around(threading.Thread, "start")
def _thread_start(original: Any, self: threading.Thread) -> Any:
    me = waits.current_or_leftover()  # A thread that a leftover thread starts is a leftover too.
    if me is None:
        return original(self)
    # A server's thread starts outside the clock. It would leave the simulation at once anyway, and
    # while it waited for its turn it would keep its first client waiting.
    serves = getattr(vars(self).get("_target"), "__func__", None) is BaseServer.serve_forever
    outside = serves or me.in_real_wait or self.ident is not None or waits_for_real(caller())
    with real_waits(me):
        return original(self) if outside else _start_participant(self, me, original)


def _start_participant(thread: Any, parent: Participant, start: Callable[[Any], None]) -> None:
    scheduler = parent.scheduler
    child = Participant(scheduler)
    turn = child.waiter = Waiter(child, Kind.TURN)
    inherited = lineage.get()
    patches, run = Patches(), thread.run

    def run_in_turn() -> None:
        patches.undo()
        lineage.set(inherited)
        waits.take_turn(child, turn)
        run()

    patches.wrap(thread, "run", lambda _: run_in_turn)
    thread._llmfault_joiners = []
    with LOCK:
        scheduler.started.add(thread)
        scheduler.wake(turn)
    try:
        start(thread)
    except Exception:
        patches.undo()
        with LOCK:
            scheduler.started.discard(thread)
            scheduler.leave(child)
        raise


@around(threading.Thread, "join")
def _thread_join(original: Any, self: Any, timeout: float | None = None) -> Any:
    me = current()
    if me is None or self is threading.current_thread():
        return original(self, timeout)
    simulate = not me.in_real_wait and not waits_for_real(caller())
    wakeup = waits.Wakeup(timeout)
    with LOCK:
        joiners = _joiners(self, me) if simulate else None
        if joiners is not None:
            joiners.append(wakeup)
    if joiners is not None:
        try:
            if not wakeup.wait(Kind.EVENT):
                return None
        finally:
            with LOCK:
                if not wakeup.fired:
                    joiners.remove(wakeup)
    with real_waits(me):
        return original(self, None if wakeup.fired or _has_finished(self, me) else timeout)


@around(threading.Thread, "is_alive")
def _thread_is_alive(original: Any, self: threading.Thread) -> Any:
    # A thread gives up its turn a moment before it ends. Callers must not see it alive then.
    me = current()
    if me is not None and _has_finished(self, me) and original(self):
        self.join()
    return original(self)


def _has_finished(thread: threading.Thread, me: Participant) -> bool:
    return thread in me.scheduler.started and "_llmfault_joiners" not in vars(thread)


def _joiners(thread: Any, me: Participant) -> list[waits.Wakeup] | None:
    """The wakeups of those who join a participating thread. None if it is joined in real time."""
    attributes: dict[str, list[waits.Wakeup]] = vars(thread)
    other = me.scheduler.participants.get(thread.ident)
    if other is not None and other.thread is thread and other.on_park is None:
        me.scheduler.recall(other)
        return attributes.setdefault("_llmfault_joiners", [])
    return attributes.get("_llmfault_joiners") if thread in me.scheduler.started else None


@around(threading.Thread, "_delete")
def _thread_end(original: Any, self: threading.Thread) -> None:
    try:
        if current() is not None or waits.leftovers or "_llmfault_joiners" in vars(self):
            waits.end_thread(self)
    finally:
        original(self)


@around(socket.socket, "accept")
@around(BaseServer, "serve_forever")
def _serving(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A thread that serves sockets stands for the world outside, so it leaves the simulation."""
    me = current()
    if me is not None and me is not me.scheduler.test and not asyncio._get_running_loop():
        with LOCK:
            me.scheduler.started.discard(threading.current_thread())
            me.scheduler.leave(me)
    return original(self, *args, **kwargs)


@around(subprocess.Popen, "poll")
def _process_poll(original: Any, self: Any) -> Any:
    """A sleep that follows a poll of a live process is a wait for real work."""
    code: int | None = original(self)
    if (me := current()) is not None and not keeps_real_time(module_of(caller())):
        me.polled_process = code is None
    return code
