"""Wall time, such as `time.time` and `datetime.now`, moved through time-machine or freezegun."""

import functools
import sys
from datetime import timedelta
from typing import Any

import time_machine

from . import waits
from .base import NS, divide_up
from .nesting import current
from .patching import private
from .real import keeps_real_time, module_of, real_time


def _freezer() -> Any:
    """The instant of the innermost active `freeze_time`, if there is one."""
    factories = getattr(sys.modules.get("freezegun.api"), "freeze_factories", None)
    return factories[-1] if factories else None


@functools.cache
def _travellers() -> list[Any]:
    """The time-machine travels that are under way. Version 3 renamed the list."""
    is_old = hasattr(time_machine, "coordinates_stack")
    stack: list[Any] = private(time_machine, "coordinates_stack" if is_old else "traveller_stack")
    return stack


class WallTime:
    """Follows one simulated clock. If the test has frozen time itself, its freezer is moved."""

    def __init__(self) -> None:
        self._travel: time_machine.travel | None = None
        self._traveller: Any = None
        self._start = self._now = 0

    def start(self) -> None:
        stack = _travellers()
        if _freezer() is not None or (stack and not _is_ours(stack[-1])):
            return
        # Start on a whole second, so that HTTP dates and rounded timestamps repeat in every run.
        now = stack[-1].time_ns() if stack else real_time.time_ns()
        self._start = divide_up(now, NS) * NS
        self._travel = time_machine.travel(self._start // NS, tick=False)
        self._traveller = self._travel.start()
        self._traveller.time_ns = self._read

    def move_to(self, now: int) -> None:
        microseconds = now // 1000 - self._now // 1000
        self._now = now
        stack = _travellers()
        if stack and not _is_ours(stack[-1]):
            stack[-1].shift(timedelta(microseconds=microseconds))
        if (freezer := _freezer()) is not None:
            # With `tick`, a ticking freezer would lose the real time that it has run for.
            freezer.time_to_freeze += timedelta(microseconds=microseconds)

    def stop(self) -> None:
        if self._travel is None:
            return
        stack = _travellers()
        # `stop` ends the last travel on the stack, which may be the test's. So move ours to the
        # end.
        if self._traveller in stack:
            stack.remove(self._traveller)
            stack.append(self._traveller)
        self._travel.stop()
        self._travel = self._traveller = None

    def _read(self) -> int:
        caller = sys._getframe().f_back
        while caller is not None and module_of(caller) == "time_machine":  # in older versions
            caller = caller.f_back
        if keeps_real_time(module_of(caller)):
            return time_machine.escape_hatch.time.time_ns()
        if (me := current()) is not None:
            waits.note_idle_read(me.scheduler)
        return self._start + self._now


def _is_ours(traveller: object) -> bool:
    return "time_ns" in vars(traveller)
