"""The patches that put asyncio's event loops on a `LoopTimers`, whoever created them."""

import sys
from asyncio import BaseEventLoop, base_subprocess, selector_events
from threading import get_ident
from typing import Any

from . import waits
from .loop_timers import LoopTimers
from .nesting import current, process
from .patching import around, wrap_permanently
from .scheduler import LOCK

# Proactor loops on Windows wait in another way.
SupportedLoop = selector_events.BaseSelectorEventLoop


def timers_of(loop: Any) -> LoopTimers | None:
    """The loop's timers under the calling thread's clock, moved there if the clock has changed."""
    me = current()
    scheduler = me.scheduler if me is not None and isinstance(loop, SupportedLoop) else None
    if scheduler is not None:
        _follow_replaced_iteration(type(loop))
    state = vars(loop)
    timers: LoopTimers | None = state.get("_llmfault_timers")
    if timers is not None and timers.scheduler is scheduler:
        return timers
    while timers is not None and (scheduler is None or timers.scheduler.closed):
        timers.hand_back()
        timers = state["_llmfault_timers"] = timers.outer
    if scheduler is not None:
        if timers is None or timers.scheduler is not scheduler:
            timers = state["_llmfault_timers"] = LoopTimers(loop, scheduler, timers)
        timers.take_over()
    return timers


def _follow_replaced_iteration(cls: Any) -> None:
    """nest_asyncio gives a loop's class a `_run_once` of its own, which never calls ours."""
    if cls._run_once is not BaseEventLoop._run_once:  # type: ignore[attr-defined]
        wrap_permanently(cls, "_run_once", _run_once)


@around(BaseEventLoop, "time")
def _time(original: Any, self: Any) -> Any:
    if self._scheduled and self._thread_id == get_ident():
        timers_of(self)  # The thread may have been adopted in the middle of an iteration.
    me = current()  # We do not ask `time.monotonic`, which freezegun may have replaced.
    return original(self) if me is None else me.scheduler.monotonic()


@around(BaseEventLoop, "call_later")
def _call_later(original: Any, self: Any, delay: Any, callback: Any, *args: Any, **kw: Any) -> Any:
    timers = timers_of(self)
    if timers is None or delay is None:
        return original(self, delay, callback, *args, **kw)
    return timers.call_at(self.time() + delay, delay, callback, args, **kw)


@around(BaseEventLoop, "call_at")
def _call_at(original: Any, self: Any, when: float, callback: Any, *args: Any, **kw: Any) -> Any:
    timers = timers_of(self)
    if timers is None or when is None:
        return original(self, when, callback, *args, **kw)
    delay = when - self.time()
    if delay > 0:  # Round to microseconds, since the error in `when` depends on the clock's base.
        delay = max(round(delay, 6), 1e-6)
    return timers.call_at(when, delay, callback, args, **kw)


@around(BaseEventLoop, "call_soon_threadsafe")
def _call_soon_threadsafe(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if process.active is None or not isinstance(self, SupportedLoop):
        return original(self, *args, **kwargs)
    with LOCK:
        if (ident := vars(self)["_thread_id"]) is not None:
            waits.adopt_woken(ident)
        handle = original(self, *args, **kwargs)
        if (wakeup := vars(self).get("_llmfault_wakeup")) is not None:
            wakeup.release()
    return handle


@around(BaseEventLoop, "create_task")
def _create_task(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    task = original(self, *args, **kwargs)
    if process.active is not None and (timers := timers_of(self)) is not None:
        timers.tasks.add(task)
    return task


@around(BaseEventLoop, "_run_once")
def _run_once(original: Any, self: Any) -> None:
    timers = timers_of(self)
    if timers is not None:
        if (me := current()) is None or me.scheduler is not timers.scheduler:
            return  # The clock has just changed, and the loop will call again.
        timers.prepare_iteration(me)
    original(self)
    if timers is not None:
        _follow_replaced_iteration(type(self))  # A callback may have applied nest_asyncio.


@around(SupportedLoop, "_process_events")
def _process_events(original: Any, self: Any, event_list: Any) -> None:
    if event_list and (timers := vars(self).get("_llmfault_timers")) is not None:
        timers.io.note_events(event_list)
    original(self, event_list)


@around(SupportedLoop, "add_reader", "sock_sendall")
def _loop_request(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(self, *args, **kwargs)
    if args:
        _expect_answer(self, args[0])
    return result


@around("asyncio.selector_events:_SelectorSocketTransport", "write", "writelines")
def _transport_write(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    # What a server writes is itself an answer, so none is expected.
    if args and self._server is None:
        _expect_answer(self._loop, self._sock_fd)


@around("asyncio.selector_events:_SelectorDatagramTransport", "sendto")
def _datagram_send(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    _note_traffic(self._loop, self._sock_fd)


if sys.platform != "win32":

    @around("asyncio.unix_events:_UnixWritePipeTransport", "write")
    def _pipe_write(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _note_traffic(self._loop, self._fileno)


def _note_traffic(loop: Any, fd: int) -> None:
    if process.active is not None and loop and (timers := timers_of(loop)) is not None:
        timers.io.note_traffic(fd)


def _expect_answer(loop: Any, file: Any) -> None:
    if process.active is not None and loop and (timers := timers_of(loop)) is not None:
        timers.io.note_request(file if isinstance(file, int) else file.fileno())


@around(base_subprocess.BaseSubprocessTransport, "__init__")
def _subprocess_init(original: Any, self: Any, loop: Any, *args: Any, **kwargs: Any) -> None:
    original(self, loop, *args, **kwargs)
    if isinstance(loop, SupportedLoop) and (timers := timers_of(loop)) is not None:
        timers.io.note_process(self)
