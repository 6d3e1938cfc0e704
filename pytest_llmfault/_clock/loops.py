"""The patches that put asyncio's event loops on a `Timeline`, whoever created them."""

import asyncio
from asyncio import BaseEventLoop, base_subprocess, selector_events
from collections.abc import Callable
from threading import get_ident
from typing import Any

from . import waits
from .nesting import current, process
from .patching import wrap
from .scheduler import LOCK
from .timeline import Timeline

# Proactor loops on Windows wait in another way.
SupportedLoop = selector_events.BaseSelectorEventLoop


def install() -> None:
    wrap(BaseEventLoop, "time", _time)
    wrap(BaseEventLoop, "call_at", _call_at)
    wrap(BaseEventLoop, "call_later", _call_later)
    wrap(BaseEventLoop, "call_soon_threadsafe", _call_soon_threadsafe)
    wrap(BaseEventLoop, "create_task", _create_task)
    wrap(BaseEventLoop, "_run_once", _run_once)
    wrap(SupportedLoop, "_process_events", _process_events)
    wrap(SupportedLoop, "add_reader", _asking(lambda loop, file: (loop, file)))
    wrap(SupportedLoop, "sock_sendall", _asking(lambda loop, sock: (loop, sock)))
    for name in ("write", "writelines"):
        wrap(selector_events._SelectorSocketTransport, name, _asking(_client_of))  # type: ignore[attr-defined]
    wrap(base_subprocess.BaseSubprocessTransport, "__init__", _subprocess_init)


def timeline_of(loop: Any) -> Timeline | None:
    """The loop's timeline under the calling thread's clock. Its timers follow it between clocks."""
    me = current()
    scheduler = me.scheduler if me is not None and isinstance(loop, SupportedLoop) else None
    state = vars(loop)
    timeline: Timeline | None = state.get("_llmfault_timeline")
    if timeline is not None and timeline.scheduler is scheduler:
        return timeline
    while timeline is not None and (scheduler is None or timeline.scheduler.closed):
        timeline.hand_back()
        timeline = state["_llmfault_timeline"] = timeline.outer
    if scheduler is not None:
        if timeline is None or timeline.scheduler is not scheduler:
            timeline = state["_llmfault_timeline"] = Timeline(loop, scheduler, timeline)
        timeline.take_over()
    return timeline


def _time(original: Callable[..., float]) -> Callable[..., float]:
    def time(self: Any) -> float:
        if self._scheduled and self._thread_id == get_ident():
            timeline_of(self)  # the thread may have been adopted in the middle of an iteration
        me = current()  # not through `time.monotonic`, which freezegun may have replaced
        return original(self) if me is None else me.scheduler.monotonic()

    return time


def _set_timer(
    loop: Any, timeline: Timeline, when: float, delay: float, callback: Any, args: Any, context: Any
) -> asyncio.TimerHandle:
    loop._check_closed()
    if loop._debug:
        loop._check_thread()
        loop._check_callback(callback, "call_at")
    handle = asyncio.TimerHandle(when, callback, args, loop, context)
    timeline.add(handle, delay)
    return handle


def _call_later(original: Callable[..., Any]) -> Callable[..., Any]:
    def call_later(self: Any, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        timeline = timeline_of(self)
        if timeline is None or delay is None:
            return original(self, delay, callback, *args, context=context)
        return _set_timer(self, timeline, self.time() + delay, delay, callback, args, context)

    return call_later


def _call_at(original: Callable[..., Any]) -> Callable[..., Any]:
    def call_at(self: Any, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        timeline = timeline_of(self)
        if timeline is None or when is None:
            return original(self, when, callback, *args, context=context)
        delay = when - self.time()
        if delay > 0:  # drop the rounding error of `when`, which depends on the clock's base
            delay = max(round(delay, 6), 1e-6)
        return _set_timer(self, timeline, when, delay, callback, args, context)

    return call_at


def _call_soon_threadsafe(original: Callable[..., Any]) -> Callable[..., Any]:
    def call_soon_threadsafe(self: Any, *args: Any, **kwargs: Any) -> Any:
        if process.active is None or not isinstance(self, SupportedLoop):
            return original(self, *args, **kwargs)
        with LOCK:
            if (ident := vars(self)["_thread_id"]) is not None:
                waits.adopt_woken(ident)
            handle = original(self, *args, **kwargs)
            if (signal := vars(self).get("_llmfault_signal")) is not None:
                signal.release()
        return handle

    return call_soon_threadsafe


def _create_task(original: Callable[..., Any]) -> Callable[..., Any]:
    def create_task(self: Any, *args: Any, **kwargs: Any) -> Any:
        task = original(self, *args, **kwargs)
        if process.active is not None and (timeline := timeline_of(self)) is not None:
            timeline.tasks.add(task)
        return task

    return create_task


def _run_once(original: Callable[..., None]) -> Callable[..., None]:
    def _run_once(self: Any) -> None:
        timeline = timeline_of(self)
        if timeline is not None:
            if (me := current()) is None or me.scheduler is not timeline.scheduler:
                return  # the clock has just changed; the loop will call again
            timeline.prepare_iteration(me)
        original(self)

    return _run_once


def _process_events(original: Callable[..., None]) -> Callable[..., None]:
    def _process_events(self: Any, event_list: Any) -> None:
        if event_list and (timeline := vars(self).get("_llmfault_timeline")) is not None:
            timeline.io.note_events(event_list)
        original(self, event_list)

    return _process_events


def _client_of(transport: Any, data: object) -> tuple[Any, Any]:
    # What a server writes is an answer, not a question.
    return transport._loop, transport._sock_fd if transport._server is None else None


def _asking(subject: Callable[[Any, Any], tuple[Any, Any]]) -> Callable[[Any], Callable[..., Any]]:
    """Wraps a method after which an answer is due. `subject` gives its loop and its file."""

    def factory(original: Callable[..., Any]) -> Callable[..., Any]:
        def ask(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(self, *args, **kwargs)
            if process.active is not None and args:
                loop, file = subject(self, args[0])
                if loop and file is not None and (timeline := timeline_of(loop)) is not None:
                    timeline.io.note_question(file if isinstance(file, int) else file.fileno())
            return result

        return ask

    return factory


def _subprocess_init(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, loop: Any, *args: Any, **kwargs: Any) -> None:
        original(self, loop, *args, **kwargs)
        if isinstance(loop, SupportedLoop) and (timeline := timeline_of(loop)) is not None:
            timeline.io.note_process(self)

    return __init__
