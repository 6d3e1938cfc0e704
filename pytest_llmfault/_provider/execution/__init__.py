"""Tells listeners what the interpreter is running. Nothing else installs a trace function.

From Python 3.12 this uses `sys.monitoring`, which several tools can share. Before that, or if
every tool id is taken, it uses `sys.settrace`, and passes each event on to the trace function of
coverage.py or a debugger.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from pytest_llmfault._provider.execution.listeners import Backend, ExecutionListener, FrameExit
from pytest_llmfault._provider.execution.trace_function import TraceFunctionBackend

__all__ = [
    "ExecutionListener",
    "FrameExit",
    "follow",
    "follow_lines",
    "is_costly",
    "listen",
    "spare_thread",
    "stop_listening",
    "unfollow_lines",
]

_backend: Backend | None = None  # None while nobody listens
_lock = threading.RLock()
_is_changing = False


def listen(listener: ExecutionListener) -> None:
    """Starts to report events. Call it again on each thread that is running already."""
    _change(_add, listener)


def stop_listening(listener: ExecutionListener) -> None:
    _change(_remove, listener)


def _change(change: Callable[[ExecutionListener], None], listener: ExecutionListener) -> None:
    """A garbage collection may close a response in the middle of a change, and so ask for another.

    That request is dropped. The recorder asks again at its next request, and when it ends.
    """
    global _is_changing
    with _lock:
        if _is_changing:
            return
        _is_changing = True
        try:
            change(listener)
        finally:
            _is_changing = False


def _add(listener: ExecutionListener) -> None:
    global _backend
    backend = _backend = _backend or _new_backend()
    if listener not in backend.listeners:
        backend.set_listeners((*backend.listeners, listener))
    backend.join_thread()


def _remove(listener: ExecutionListener) -> None:
    global _backend
    backend = _backend
    if backend is None or listener not in backend.listeners:
        return
    backend.set_listeners(tuple(other for other in backend.listeners if other is not listener))
    if not backend.listeners:
        _backend = None
        backend.close()


def follow(frame: FrameType) -> None:
    """Has `ExecutionListener.left` called for this frame."""
    if backend := _backend:
        backend.follow(frame, lines=False)


def follow_lines(frame: FrameType) -> None:
    """Has `ExecutionListener.left` and `ExecutionListener.reached_line` called for this frame."""
    if backend := _backend:
        backend.follow(frame, lines=True)


def unfollow_lines(frame: FrameType) -> None:
    """Undoes `follow_lines`, perhaps for every frame of the same function."""
    backend = _backend
    if backend and not any(listener.needs_every_line for listener in backend.listeners):
        backend.unfollow_lines(frame)


def spare_thread() -> None:
    """Lets the current thread go deaf until the next `listen`, if that makes it faster."""
    if backend := _backend:
        backend.spare_thread()


def is_costly() -> bool:
    """Whether listening slows all code down, as any trace function does."""
    return isinstance(_backend, TraceFunctionBackend)


def _new_backend() -> Backend:
    if sys.version_info >= (3, 12):
        from pytest_llmfault._provider.execution.monitoring import MonitoringBackend, NoFreeTool

        with suppress(NoFreeTool):
            return MonitoringBackend()
    return TraceFunctionBackend()
