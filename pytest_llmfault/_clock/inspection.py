"""Finds out from the outside what a thread is doing, by its stack and by asking the kernel."""

import asyncio
import ctypes
import os
import platform
import signal
import sys
import threading
import traceback
from collections.abc import Collection, Iterable
from types import FrameType
from typing import Any

from .base import Aborted
from .frames import local_of, outwards, top_frames
from .real import is_ours, module_of

_DEBUGGERS = frozenset({"bdb", "pdb", "pydevd"})
_REAL_WORK = _DEBUGGERS | {"multiprocessing", "subprocess"}
_TEST_RUNNER = frozenset({"pytest_rerunfailures", "pytest_timeout", "xdist"})
# A thread that rests in one of these runs an event loop that is not simulated. A loop that is
# written in C leaves `asyncio.runners` as the innermost frame.
_FOREIGN_LOOPS = {
    "asyncio.runners": "uvloop, or whichever event loop this is",
    **{name: name for name in ("curio", "eventlet", "gevent", "trio", "twisted", "uvloop")},
}
_WAITING_MACHINERY = (
    "asyncio",
    "concurrent",
    "queue",
    "selectors",
    "socket",
    "ssl",
    "threading",
    __package__,
)

# This signal is ignored by default and rarely used, so our handler should not disturb any other.
_INTERRUPT = getattr(signal, "SIGURG", None)
_pending_interrupt: list[Aborted] = []

#: The `activity` of a thread that computes, or wants to.
RUNNABLE = object()
# Linux's number for the system call in which threads wait for locks.
_FUTEX = {"x86_64": b"202", "aarch64": b"98"}.get(platform.machine())
_watchdog = [0, 0]  # The watchdog thread's identifiers, in Python and in the kernel.


def _modules(frame: FrameType) -> list[str]:
    return [module_of(caller) or "" for caller in outwards(frame)]


def _packages(frame: FrameType) -> set[str]:
    return {module.partition(".")[0] for module in _modules(frame)}


def does_real_work(frame: FrameType) -> bool:
    """Whether the thread waits for another process, or for a person at a debugger."""
    for caller in outwards(frame):
        if caller.f_code.co_qualname == "BaseProcess.run":
            break  # The rest of the stack is how `multiprocessing` started this process.
        if (module_of(caller) or "").partition(".")[0] in _REAL_WORK:
            return True
    return False


def is_debugged(frame: FrameType) -> bool:
    return not _DEBUGGERS.isdisjoint(_packages(frame))


def imports(frame: FrameType) -> bool:
    """Whether the thread is importing a module, which may take long but does end."""
    return "importlib._bootstrap" in _modules(frame)


def on_process_lock(frame: FrameType) -> bool:
    return module_of(frame) == "multiprocessing.synchronize"


def reads_process_queue(frame: FrameType) -> bool:
    """Whether the thread listens on a `multiprocessing` queue, as a log listener does."""
    return any(
        module_of(caller) == "multiprocessing.queues" and caller.f_code.co_name == "get"
        for caller in outwards(frame)
    )


def foreign_loop(frame: FrameType | None) -> str | None:
    """The name of the event loop in which a thread is blocked, unless that is asyncio's loop."""
    module = module_of(frame) or ""
    return _FOREIGN_LOOPS.get(module) or _FOREIGN_LOOPS.get(module.partition(".")[0])


def identify(frame: FrameType) -> object:
    """A key that is equal for threads whose stacks have the same functions and lines."""
    return tuple((caller.f_code, caller.f_lineno) for caller in outwards(frame))


def awaits_process(ignored: Collection[int | None] = ()) -> bool:
    """Whether any thread waits for a debugger, or for work that another process has yet to do."""
    children = getattr(sys.modules.get("multiprocessing.process"), "_children", None)
    for ident, top in top_frames().items():
        if ident in ignored or not does_real_work(top):
            continue
        modules = _modules(top)
        if "multiprocessing.pool" in modules:  # A pool's threads also wait while it is idle.
            pool_frames = (f for f in outwards(top) if module_of(f) == "multiprocessing.pool")
            if any(local_of(frame, "cache") for frame in pool_frames):  # It holds pending jobs.
                return True
        elif (
            "multiprocessing" not in _packages(top)
            or "multiprocessing.managers" in modules
            or (children and "concurrent.futures.process" not in modules)
        ):
            return True
    return False


def ignore_this_thread() -> None:
    """Leave the calling thread, which is the watchdog, out of `dormancy`."""
    _watchdog[:] = threading.get_ident(), threading.get_native_id()


def activity(native_id: int | None) -> object:
    """A value that stays the same only while the thread sleeps in the kernel.

    It tells a blocked thread from one that is waiting for a CPU or for the interpreter lock.
    Outside Linux the value is constant.
    """
    status = _read(f"/proc/self/task/{native_id}/status")
    if status and b"State:\tS" not in status:
        return RUNNABLE
    return status.partition(b"voluntary_ctxt_switches")[2]


def dormancy(first: Iterable[int] = ()) -> object:
    """A sample of the other threads' state, or None if any of them could wake by itself.

    A thread can wake by itself if its wait has a timeout, or if it waits for input.

    The sample changes whenever a thread has run, so two equal samples prove a deadlock. A single
    sample does not: a thread may wake another that was inspected earlier, and then block.

    `first` names the threads that are likeliest to be active, to save looking at all the others.
    """
    frames = top_frames()
    harmless = {_watchdog[1], threading.get_native_id()}
    harmless.update(
        thread.native_id or 0
        for thread in threading.enumerate()
        if (frame := frames.get(thread.ident or 0)) and _wakes_nobody(thread, frame)
    )
    if _FUTEX is None or not os.path.exists("/proc/self/syscall"):
        others = frames.keys() - {_watchdog[0]}
        return True if len(others) == 1 and is_ours(frames[others.pop()]) else None
    if not all(map(_waits_without_timeout, first)):
        return None
    tasks = sorted(set(map(int, os.listdir("/proc/self/task"))) - harmless)
    dormant = [task for task in tasks if _waits_without_timeout(task)]
    # xdist's worker reads its commands on a bare thread, whose number in the kernel we cannot know.
    readers = sum(_packages(frame) == {"execnet"} for frame in frames.values())
    if len(tasks) - len(dormant) > readers:
        return None
    return [(task, activity(task)) for task in dormant]


def _waits_without_timeout(task: int) -> bool:
    # The file has the number of the system call, then its arguments. The fourth is the timeout.
    call = _read(f"/proc/self/task/{task}/syscall").split()
    return call[:1] == [_FUTEX] and call[4] == b"0x0"


def _wakes_nobody(thread: threading.Thread, frame: FrameType) -> bool:
    """Whether a thread belongs to the test runner, or is a worker or a loop with nothing to do."""
    if thread is threading.main_thread():
        return False
    target = getattr(thread, "function", None) or getattr(thread, "_target", None)
    package = (getattr(target, "__module__", None) or "").partition(".")[0]
    if package in _TEST_RUNNER:
        return True
    # An anyio worker waits with a timeout, but only so that it can exit when it has been idle.
    if type(thread).__module__ == "anyio._backends._asyncio":
        return getattr(vars(thread).get("queue"), "unfinished_tasks", None) == 0
    callers = outwards(frame)[1:] if module_of(frame) == "selectors" else []
    if not callers or callers[0].f_code.co_name != "_run_once":
        return False
    loop = local_of(callers[0], "self")
    # An idle loop watches one file: the pipe through which other threads wake it.
    return not (loop._ready or loop._scheduled) and len(loop._selector.get_map()) == 1


def others_may_act() -> bool:
    """Whether a thread other than the calling one may do something without being woken."""
    return dormancy() is None


def _read(path: str) -> bytes:
    try:
        # `open` makes more system calls, and each hands the interpreter lock around.
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 65536)
        finally:
            os.close(file)
    except OSError:
        return b""


def thread_stack(frame: FrameType) -> traceback.StackSummary:
    return _summary(reversed(outwards(frame)))


def task_stack(task: asyncio.Task[Any]) -> traceback.StackSummary:
    """The chain of coroutines that a task awaits. `Task.get_stack` gives only the outermost."""
    frames = []
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
        frames.append(frame)
        awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
    return _summary(frames)


def _summary(frames: Iterable[FrameType]) -> traceback.StackSummary:
    lines = ((frame, frame.f_lineno) for frame in frames if not is_ours(frame))
    return traceback.StackSummary.extract(lines, lookup_lines=False)


def describe(frame: FrameType) -> str:
    """The innermost function on a stack that is not the standard library's waiting machinery."""
    for caller in outwards(frame):
        module = module_of(caller) or ""
        if not any(module == name or module.startswith(f"{name}.") for name in _WAITING_MACHINERY):
            frame = caller
            break
    return f"{frame.f_code.co_qualname} ({frame.f_code.co_filename}:{frame.f_lineno})"


def install() -> None:
    """Prepare for `interrupt`: only a signal gets the main thread out of a system call."""
    if (
        _INTERRUPT is not None
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(_INTERRUPT) == signal.SIG_DFL
    ):
        signal.signal(_INTERRUPT, _raise_pending)


def _raise_pending(number: int, frame: FrameType | None) -> None:
    if _pending_interrupt:
        raise _pending_interrupt.pop()


def interrupt(ident: int, error: Aborted, *, computes: bool) -> None:
    """Raise `error`, if possible, in a thread that is not in a simulated wait."""
    is_main = ident == threading.main_thread().ident
    if is_main and _INTERRUPT is not None and signal.getsignal(_INTERRUPT) is _raise_pending:
        _pending_interrupt[:] = [error]
        signal.pthread_kill(ident, _INTERRUPT)
    elif computes:
        # A blocked thread is spared: on Python 3.11, an exception that stays pending makes every
        # thread that runs under a tracer, such as coverage's, spin for ever.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(Aborted))
