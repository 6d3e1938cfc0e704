"""Stops the threads and tasks that a test leaves behind, without printing tracebacks."""

import asyncio
import concurrent.futures.thread
import ctypes
import sys
import threading
from typing import Any, NoReturn

from .base import Aborted, real_acquire

#: The attribute of a `Thread` through which `join` learns that it has ended.
THREAD_END = "_tstate_lock"
if sys.version_info >= (3, 13):
    THREAD_END = "_os_thread_handle" if sys.version_info >= (3, 14) else "_handle"


class _ThreadState(ctypes.c_void_p):
    """The address of a thread's state in the interpreter."""


_parked_states: list[_ThreadState] = []


def is_abort(error: object) -> bool:
    """Whether `error` is `Aborted`, or a task group's bundle of nothing else."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(Aborted)[1] is None
    return isinstance(error, Aborted)


def silence_thread(thread: threading.Thread) -> None:
    """Keep `Aborted` from `threading.excepthook` if it ends this thread."""
    attributes = vars(thread)
    report = attributes.get("_invoke_excepthook")
    if report is None or report.__module__ == __name__:
        return

    def report_others(thread: threading.Thread) -> None:
        if not is_abort(sys.exception()):
            report(thread)

    attributes["_invoke_excepthook"] = report_others


def silence_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Keep `Aborted` out of the log if it ends a task that nobody awaits."""
    report = loop.call_exception_handler
    if report.__module__ == __name__ or not hasattr(loop, "__dict__"):
        return

    def report_others(context: dict[str, Any]) -> None:
        if not is_abort(context.get("exception")):
            report(context)

    vars(loop)["call_exception_handler"] = report_others


def park_thread() -> NoReturn:
    """Block for ever, but look finished, so that neither `join` nor Python's exit will wait."""
    thread: Any = threading.current_thread()
    thread._daemonic = True
    concurrent.futures.thread._threads_queues.pop(thread, None)  # type: ignore[attr-defined]
    if sys.version_info >= (3, 13):
        getattr(thread, THREAD_END)._set_done()
        # The interpreter's own version would wait for the thread to take itself off a list.
        vars(threading)["_thread_shutdown"] = _join_non_daemons
    elif thread._tstate_lock is not None:
        thread._tstate_lock.release()
    if sys.version_info >= (3, 15):
        _parked_states.append(
            ctypes.PYFUNCTYPE(_ThreadState)(("PyThreadState_Get", ctypes.pythonapi))()
        )
    forever = threading.Lock()
    while True:
        real_acquire(forever)


def _join_non_daemons() -> None:
    me = threading.current_thread()
    while threads := [
        thread
        for thread in threading.enumerate()
        if thread is not me and not thread.daemon and thread.is_alive()
    ]:
        threads[0].join()
    # Python 3.15 does not exit while the state of a thread that started as a non-daemon exists. So
    # we delete the states of parked threads, as Python is about to do for daemon threads.
    while _parked_states:
        state = _parked_states.pop()
        ctypes.pythonapi.PyThreadState_Clear(state)
        ctypes.pythonapi.PyThreadState_Delete(state)
