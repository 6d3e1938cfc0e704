"""What a thread is doing, as far as another one can tell."""

import ctypes
import dis
import functools
import os
import signal
import threading
import traceback
from types import CodeType, FrameType

from .base import Aborted
from .patching import module_of

# The methods in which only another thread can end a block: those of locks and of `SimpleQueue`.
_THREAD_WAITS = frozenset({"__enter__", "acquire", "_acquire_restore", "get", "join"})
_REAL_WORK = frozenset({"bdb", "multiprocessing", "pdb", "pydevd", "subprocess"})
_PLUMBING = (
    "asyncio",
    "concurrent",
    "queue",
    "selectors",
    "socket",
    "ssl",
    "threading",
    __package__,
)

# Ignored by default and all but unused, so that a handler for it is in nobody's way.
_INTERRUPT = getattr(signal, "SIGURG", None)
_pending_interrupt: list[str] = []


def waits_for_thread(frame: FrameType) -> bool:
    """Whether a thread that is stuck at this frame is acquiring a lock, or the like."""
    if frame.f_globals.get("__package__") == __package__:
        return False
    return _method_called(frame.f_code, frame.f_lasti) in _THREAD_WAITS


def waits_for_work(frame: FrameType) -> bool:
    """Whether a thread that is stuck at this frame is reading a `SimpleQueue`."""
    return _method_called(frame.f_code, frame.f_lasti) == "get"


@functools.lru_cache(maxsize=256)
def _method_called(code: CodeType, offset: int) -> str | None:
    *before, call = (i for i in dis.get_instructions(code) if i.offset <= max(offset, 0))
    if call.opname == "BEFORE_WITH":
        return "__enter__"
    if "CALL" not in call.opname or call.positions is None:
        return None
    # The method's name is the last attribute that is loaded where the call's expression starts.
    start = call.positions.lineno, call.positions.col_offset
    for load in reversed(before):
        is_load = load.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_load and load.positions and (load.positions[0], load.positions[2]) == start:
            return str(load.argval)
    return None


def does_real_work(frame: FrameType) -> bool:
    """Whether the thread waits for another process, or for a person at a debugger."""
    modules = (module_of(f) or "" for f, _ in traceback.walk_stack(frame))
    return any(module.partition(".")[0] in _REAL_WORK for module in modules)


def imports(frame: FrameType) -> bool:
    """Whether the thread is importing a module, which may take long but does end."""
    return any(module_of(f) == "importlib._bootstrap" for f, _ in traceback.walk_stack(frame))


def activity(thread: threading.Thread | None) -> object:
    """A value that changes unless the thread sleeps in the kernel. Constant except on Linux.

    It tells a thread that is blocked from one that lacks a CPU, or the interpreter lock.
    """
    if thread is None:
        return None
    try:
        # Not `open`: each of its further system calls hands the interpreter lock around.
        file = os.open(f"/proc/self/task/{thread.native_id}/status", os.O_RDONLY)
        try:
            status = os.read(file, 65536)
        finally:
            os.close(file)
    except OSError:
        return None
    if b"State:\tS" not in status:
        return object()
    return status.partition(b"voluntary_ctxt_switches")[2]


def describe(frame: FrameType) -> str:
    """The innermost function on a stack that is not the standard library's waiting machinery."""
    for caller, _ in traceback.walk_stack(frame):
        module = module_of(caller) or ""
        if not any(module == name or module.startswith(f"{name}.") for name in _PLUMBING):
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
        raise Aborted(_pending_interrupt.pop())


def interrupt(ident: int, reason: str, *, computes: bool) -> None:
    """Raise `Aborted` in a thread that is in no wait of ours, if that can be done."""
    is_main = ident == threading.main_thread().ident
    if is_main and _INTERRUPT is not None and signal.getsignal(_INTERRUPT) is _raise_pending:
        _pending_interrupt[:] = [reason]
        signal.pthread_kill(ident, _INTERRUPT)
    elif computes:
        # Not for a blocked thread: on Python 3.11, an exception that stays pending makes every
        # thread that runs under a tracer, such as coverage's, spin for ever.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(Aborted))
