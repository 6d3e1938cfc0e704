"""Threads as participants: starting, joining, and `Condition`, on which the other waits rest."""

import asyncio
import contextlib
import itertools
import socket
import socketserver
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from . import waits
from .base import lineage
from .nesting import current
from .participants import Kind, Participant, Waiter
from .patching import keeps_real_time, module_of, wrap
from .scheduler import LOCK

_CONDITION_WAIT = threading.Condition.wait.__code__


def install() -> None:
    wrap(threading.Condition, "wait", _condition_wait)
    wrap(threading.Condition, "notify", _condition_notify)
    wrap(threading.Thread, "start", _thread_start)
    wrap(threading.Thread, "join", _thread_join)
    wrap(threading.Thread, "is_alive", _thread_is_alive)
    wrap(threading.Thread, "_delete", _thread_end)
    wrap(socket.socket, "accept", _serving)
    wrap(socketserver.BaseServer, "serve_forever", _serving)
    wrap(subprocess.Popen, "poll", _process_poll)


@contextlib.contextmanager
def real_waits(me: Participant) -> Iterator[None]:
    """Keep the turn through the standard library's own handshakes."""
    before, me.in_real_wait = me.in_real_wait, True
    try:
        yield
    finally:
        me.in_real_wait = before


def _condition_wait(original: Callable[..., bool]) -> Callable[..., bool]:
    def wait(self: Any, timeout: float | None = None) -> bool:
        me = current()
        if me is None or me.in_real_wait or not self._is_owned():
            return original(self, timeout)
        if timeout is not None and not timeout > 0:
            return original(self, timeout)
        caller = sys._getframe(1)
        if _waits_for_real(caller):
            return original(self, timeout)
        for_work = module_of(caller) == "queue" and caller.f_code.co_name == "get"
        signal = waits.Signal()
        self._waiters.append(signal)
        state = self._release_save()
        try:
            return signal.wait(timeout, Kind.WORK if for_work else Kind.EVENT)
        finally:
            self._acquire_restore(state)
            if not signal.fired:
                self._waiters.remove(signal)

    return wait


def _waits_for_real(caller: FrameType | None) -> bool:
    while caller is not None and module_of(caller) in ("threading", "queue"):
        caller = caller.f_back
    return keeps_real_time(module_of(caller))


def _condition_notify(original: Callable[..., None]) -> Callable[..., None]:
    def notify(self: Any, n: int = 1) -> None:
        if self._waiters and current() is not None:
            for waiter in list(itertools.islice(self._waiters, max(n, 0))):
                if not isinstance(waiter, waits.Signal):
                    _adopt_owner(waiter)
        original(self, n)

    return notify


def _adopt_owner(lock: object) -> None:
    """Adopt the thread that waits on `lock` in the unpatched `Condition.wait`."""
    for ident, top in sys._current_frames().items():
        for frame in (top, top.f_back):  # it may not have left `_release_save` yet
            if frame and frame.f_code is _CONDITION_WAIT and frame.f_locals.get("waiter") is lock:
                caller = frame.f_back
                if caller is not None and module_of(caller) == __name__:
                    caller = caller.f_back
                if not _waits_for_real(caller):
                    with LOCK:
                        waits.adopt_woken(ident)
                return


def _thread_start(original: Callable[..., None]) -> Callable[..., None]:
    def start(self: threading.Thread) -> None:
        me = current() or waits.as_leftover()  # what a leftover starts is left over too
        if me is None:
            return original(self)
        outside = me.in_real_wait or self.ident is not None or _waits_for_real(sys._getframe(1))
        with real_waits(me):
            return original(self) if outside else _start_participant(self, me, original)

    return start


def _start_participant(thread: Any, parent: Participant, start: Callable[[Any], None]) -> None:
    scheduler = parent.scheduler
    child = Participant(scheduler)
    turn = child.waiter = Waiter(child, Kind.TURN)
    inherited = lineage.get()
    own_run, run = vars(thread).get("run"), thread.run

    def restore_run() -> None:
        del thread.run
        if own_run is not None:
            thread.run = own_run

    def run_in_turn() -> None:
        restore_run()
        lineage.set(inherited)
        waits.take_turn(child, turn)
        run()

    thread.run = run_in_turn
    thread._llmfault_joiners = []
    with LOCK:
        scheduler.started.add(thread)
        scheduler.wake(turn)
    scheduler.watch()
    try:
        start(thread)
    except Exception:
        restore_run()
        with LOCK:
            scheduler.started.discard(thread)
            scheduler.leave(child)
        raise


def _thread_join(original: Callable[..., None]) -> Callable[..., None]:
    def join(self: Any, timeout: float | None = None) -> None:
        me = current()
        if me is None or self is threading.current_thread():
            return original(self, timeout)
        simulate = not me.in_real_wait and not _waits_for_real(sys._getframe(1))
        signal = waits.Signal()
        with LOCK:
            joiners = _joiners(self, me) if simulate else None
            if joiners is not None:
                joiners.append(signal)
        if joiners is not None:
            try:
                if not signal.wait(timeout, Kind.EVENT):
                    return None
            finally:
                with LOCK:
                    if not signal.fired:
                        joiners.remove(signal)
        with real_waits(me):
            return original(self, None if signal.fired or _has_finished(self, me) else timeout)

    return join


def _thread_is_alive(original: Callable[..., bool]) -> Callable[..., bool]:
    def is_alive(self: threading.Thread) -> bool:
        # A thread gives up its turn a moment before it ends. No poll should see that moment.
        me = current()
        if me is not None and _has_finished(self, me) and original(self):
            self.join()
        return original(self)

    return is_alive


def _has_finished(thread: threading.Thread, me: Participant) -> bool:
    return thread in me.scheduler.started and "_llmfault_joiners" not in vars(thread)


def _joiners(thread: Any, me: Participant) -> list[waits.Signal] | None:
    """Who waits for a participating thread to end. None for any other, which is joined for real."""
    attributes: dict[str, list[waits.Signal]] = vars(thread)
    other = me.scheduler.participants.get(thread.ident)
    if other is not None and other.thread is thread and other.on_park is None:
        return attributes.setdefault("_llmfault_joiners", [])
    return attributes.get("_llmfault_joiners") if thread in me.scheduler.started else None


def _thread_end(original: Callable[..., None]) -> Callable[..., None]:
    def _delete(self: threading.Thread) -> None:
        try:
            if current() is not None or waits.leftovers or "_llmfault_joiners" in vars(self):
                waits.end_thread(self)
        finally:
            original(self)

    return _delete


def _serving(original: Callable[..., Any]) -> Callable[..., Any]:
    """A thread that serves sockets stands for the world outside, so it leaves the simulation."""

    def serve(self: Any, *args: Any, **kwargs: Any) -> Any:
        me = current()
        if me is not None and me is not me.scheduler.test and not asyncio._get_running_loop():
            with LOCK:
                me.scheduler.started.discard(threading.current_thread())
                me.scheduler.leave(me)
        return original(self, *args, **kwargs)

    return serve


def _process_poll(original: Callable[..., int | None]) -> Callable[..., int | None]:
    """A sleep that follows a poll of a live process is a wait for real work."""

    def poll(self: Any) -> int | None:
        code: int | None = original(self)
        if (me := current()) is not None and not keeps_real_time(module_of(sys._getframe(1))):
            me.polled_process = code is None
        return code

    return poll
