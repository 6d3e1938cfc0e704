"""Real time: the functions and packages that are never simulated, and the real clock."""

import asyncio
import functools
import importlib.util
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType, ModuleType

from .base import ENDED, Aborted, Clock, real_acquire
from .unwinding import park_thread, silence_loop, silence_thread


def _private_time_module() -> ModuleType:
    # Its functions are new objects, so no mock, freezer or alias scan can have replaced them.
    assert time.__spec__ is not None
    assert time.__spec__.loader is not None
    module = importlib.util.module_from_spec(time.__spec__)
    time.__spec__.loader.exec_module(module)
    return module


real_time = _private_time_module()
real_monotonic: Callable[[], float] = real_time.monotonic
real_sleep: Callable[[float], None] = real_time.sleep

# How soon a task notices that its clock has closed. Polling works on every async library.
_POLL = 0.05

# Code that times the test itself, or waits for other processes, lives in real time.
_REAL_TIME_PACKAGES = frozenset(
    {
        "_pytest",
        "coverage",
        "execnet",
        "hypothesis",
        "multiprocessing",
        "psutil",
        "pytest_benchmark",
        "pytest_timeout",
        "subprocess",
        "trio",
        "xdist",
    }
)
_REAL_TIME_MODULES = frozenset({"asyncio.unix_events", "concurrent.futures.process"})


@functools.cache
def keeps_real_time(module: str | None) -> bool:
    """Whether the module of that name is left out of the simulation."""
    if module is None:
        return False
    return module in _REAL_TIME_MODULES or module.partition(".")[0] in _REAL_TIME_PACKAGES


def module_of(frame: FrameType | None) -> str | None:
    """The name of the module whose code a frame runs."""
    return None if frame is None else frame.f_globals.get("__name__")


_HOOKS = f"{__name__.partition('.')[0]}._transports.patches"


def waits_for_real(frame: FrameType | None) -> bool:
    """Whether this frame waits on behalf of a package that keeps real time."""
    while frame is not None and (module_of(frame) in ("threading", "queue") or _is_a_patch(frame)):
        frame = frame.f_back
    return keeps_real_time(module_of(frame))


def _is_a_patch(frame: FrameType) -> bool:
    """The transports also hook `Thread.start`, and may do so around the clock's patch."""
    return is_ours(frame) or frame.f_globals.get("__name__") == _HOOKS


def is_ours(frame: FrameType) -> bool:
    """Whether a frame runs the clock's own code."""
    return frame.f_globals.get("__package__") == __package__


def in_trio() -> bool:
    """Whether the caller is a trio task."""
    lowlevel = sys.modules.get("trio.lowlevel")
    if lowlevel is None:
        return False
    try:
        lowlevel.current_task()
    except RuntimeError:
        return False
    return True


class RealClock(Clock):
    """Time as it is. The provider's waits end when the clock is closed."""

    def __init__(self, start: float = 0.0) -> None:
        self._offset = start
        self._started: float | None = None
        self._stopped: float | None = None
        self._test_thread: int | None = None
        self._reason: str | None = None
        self._sleepers: set[threading.Lock] = set()

    @property
    def now(self) -> float:
        if self._started is None:
            return self._offset
        return self._offset + (self._stopped or real_monotonic()) - self._started

    def continue_in_fork(self) -> None:
        self._test_thread = threading.get_ident()

    def interrupt_after(self, seconds: float, action: Callable[[], None]) -> None:
        timer = threading.Timer(seconds, action)
        timer.daemon = True
        timer.start()

    def wait(self, seconds: float) -> None:
        # We use a bare lock, since a simulated clock further out would shorten an Event's wait.
        gate = threading.Lock()
        gate.acquire()
        self._sleepers.add(gate)
        try:
            if self._reason is None:
                real_acquire(gate, timeout=min(seconds, threading.TIMEOUT_MAX))
        finally:
            self._sleepers.discard(gate)
        self._raise_if_aborted()

    async def await_(self, seconds: float) -> None:
        sleep = sys.modules["trio"].sleep if in_trio() else asyncio.tasks.sleep
        deadline = real_monotonic() + seconds
        await sleep(0)
        while self._reason is None and (left := deadline - real_monotonic()) > 0:
            await sleep(min(left, _POLL))
        self._raise_if_aborted()

    def check_caller(self) -> None:
        pass

    def abort(self, reason: str) -> None:
        self._reason = self._reason or reason
        sleepers, self._sleepers = self._sleepers, set()
        for gate in sleepers.copy():
            gate.release()

    def park(self) -> None:
        if threading.get_ident() != self._test_thread:
            park_thread()

    def real_work(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _advance(self, seconds: float) -> None:
        real_sleep(seconds)

    def _start(self) -> None:
        self._test_thread = threading.get_ident()
        self._started = real_monotonic()

    def _stop(self) -> None:
        self._stopped = real_monotonic()
        self.abort(ENDED)

    def _raise_if_aborted(self) -> None:
        if self._reason is not None:
            silence_thread(threading.current_thread())
            if loop := asyncio._get_running_loop():
                silence_loop(loop)
            raise Aborted(self._reason)
