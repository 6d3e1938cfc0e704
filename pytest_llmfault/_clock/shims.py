"""Replacements for `time.sleep`, `time.monotonic` and `time.perf_counter`."""

import asyncio
import gc
import pkgutil
import sys
import time
from collections.abc import Callable
from operator import index
from threading import TIMEOUT_MAX, get_ident
from types import BuiltinFunctionType
from typing import Any

from . import aliases, waits
from .base import NS
from .nesting import current, process
from .real import keeps_real_time, module_of, real_sleep, real_time
from .scheduler import Kind, Participant, Scheduler

# The longest real pause between two polls of a process, in seconds.
_MAX_POLL_PAUSE = 1.0


class _Shim:
    """A shim is an object, since a function that a class holds would bind `self`."""

    __slots__ = ("__name__", "_real")

    def __init__(self, name: str) -> None:
        self.__name__ = name
        self._real = getattr(real_time, name)

    def __repr__(self) -> str:
        return f"<time.{self.__name__}, simulated while an llmfault clock is open>"

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"time:{self.__name__}",)


class _Sleep(_Shim):
    __slots__ = ()

    def __call__(self, seconds: float, /) -> None:
        me = current()
        if keeps_real_time(module_of(sys._getframe().f_back)):
            real_sleep(seconds)
        elif me is None:
            waits.refuse_leftover()
            real_sleep(seconds)
        elif 0 <= (seconds if isinstance(seconds, float) else index(seconds)) < TIMEOUT_MAX:
            _simulate_sleep(me, float(seconds))
        else:
            real_sleep(seconds)  # This raises the usual error for a bad length.


def _simulate_sleep(me: Participant, seconds: float) -> None:
    if seconds == 0:
        waits.note_yield(me.scheduler)
    elif asyncio._get_running_loop() is not None:
        me.scheduler.on_blocked_loop(seconds)
    if me.polled_process:
        me.polled_process = False
        real_sleep(min(seconds, _MAX_POLL_PAUSE))
    waits.sleep(seconds, Kind.SLEEP)


class _ClockReader(_Shim):
    __slots__ = ("_simulated",)

    def __init__(self, name: str, simulated: Callable[[Scheduler], float]) -> None:
        super().__init__(name)
        self._simulated = simulated

    def __call__(self) -> Any:
        module = module_of(sys._getframe().f_back)
        if keeps_real_time(module):
            return self._real()
        if (me := current()) is not None:
            waits.note_idle_read(me.scheduler)
            return self._simulated(me.scheduler)
        if process.reached and self.__name__.startswith("monotonic"):
            _note_real_reading(module or "")
        return self._real()


def _note_real_reading(module: str) -> None:
    # A fixture may have just stored this real reading, as a cache does. The next clock must then
    # start from real time, and not where the last clock stopped, or the entry would look hours old.
    top_level = module.partition(".")[0]
    if get_ident() == process.reached_on and top_level not in sys.stdlib_module_names:
        process.reached = 0.0


_SHIMS = {
    shim.__name__: shim
    for shim in (
        _Sleep("sleep"),
        _ClockReader("monotonic", Scheduler.monotonic),
        _ClockReader("monotonic_ns", lambda s: s.monotonic_base * NS + s.now),
        _ClockReader("perf_counter", lambda s: s.perf_counter_base + s.elapsed),
        _ClockReader("perf_counter_ns", lambda s: s.perf_counter_base * NS + s.now),
    )
}


def install() -> None:
    """Replace the functions, in `time` and wherever else they are held."""
    originals = [vars(time)[name] for name in _SHIMS]
    if not all(type(function) is BuiltinFunctionType for function in originals):
        # A mock or a freezer holds some of them, and must put back a shim when it stops.
        originals = [function for function in originals if _is_earlier_shim(function)] + [
            function
            for function in gc.get_referrers(time)
            if type(function) is BuiltinFunctionType and function.__name__ in _SHIMS
        ]
    replacements = {id(function): _SHIMS[function.__name__] for function in originals}
    aliases.rebind(tuple(originals), replacements)


def _is_earlier_shim(function: object) -> bool:
    # pytester forgets the modules that an in-process run imported, and so imports this one anew.
    return type(function).__module__ == __name__


def restore() -> None:
    """Put back any shim that was overwritten with an original which `install` did not find."""
    for name, shim in _SHIMS.items():
        if type(vars(time)[name]) is BuiltinFunctionType:
            setattr(time, name, shim)


def mocked_sleep() -> str | None:
    """A message that refuses the test if it has mocked a sleep function, and otherwise None."""
    is_time = vars(time)["sleep"] is not _SHIMS["sleep"]
    if not is_time and asyncio.sleep is asyncio.tasks.sleep:
        return None
    return (
        f"{'time' if is_time else 'asyncio'}.sleep is mocked, so the application's waits cannot be "
        "measured. Remove the mock: simulated sleeps take no real time."
    )
