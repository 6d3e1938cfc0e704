"""`signal.alarm` and `signal.setitimer`, on which some timeouts rest.

The real timer stays set, to interrupt real work. It rings early if simulated time is faster.
"""

import functools
import signal
import sys
from collections.abc import Callable
from typing import Any

from .nesting import current
from .participants import NS, Alarm, Participant, to_ns
from .patching import keeps_real_time, module_of

_real_setitimer: Any = getattr(signal, "setitimer", None)


def install() -> None:
    if _real_setitimer is not None:
        for name in ("alarm", "setitimer"):
            setattr(signal, name, _setting(getattr(signal, name), name))


def _setting(original: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(original)
    def set_timer(*args: Any) -> Any:
        me = current()
        if me is None or (name == "setitimer" and args[:1] != (signal.ITIMER_REAL,)):
            return original(*args)
        scheduler = me.scheduler
        earlier = scheduler.alarm
        result = original(*args)
        seconds, interval, *_ = *args[name == "setitimer" :], 0
        length = None if keeps_real_time(module_of(sys._getframe(1))) else to_ns(seconds)
        scheduler.alarm = Alarm(scheduler.now + length, interval) if length else None
        if earlier is None:
            return result
        # A nested timeout restores what was left of the outer one.
        left = max(earlier.deadline - scheduler.now, 1) / NS
        if name == "alarm":
            return result and max(round(left), 1)
        return result[0] and left, result[1]

    return set_timer


def sooner(me: Participant, deadline: int | None) -> int | None:
    """When a wait must end, at the latest, for the alarm to ring on time."""
    scheduler = me.scheduler
    if scheduler.alarm is None or me is not scheduler.test:
        return deadline
    due = max(scheduler.alarm.deadline, scheduler.now)
    return due if deadline is None else min(deadline, due)


def ring_if_due(me: Participant) -> bool:
    """Run the handler, which may raise. Returns whether the alarm was due."""
    scheduler = me.scheduler
    alarm = scheduler.alarm
    if alarm is None or me is not scheduler.test or alarm.deadline > scheduler.now:
        return False
    scheduler.alarm = None
    # Without a handler the signal would kill the process. An idle timer has rung in real time.
    if callable(signal.getsignal(signal.SIGALRM)) and signal.getitimer(signal.ITIMER_REAL)[0]:
        _real_setitimer(signal.ITIMER_REAL, alarm.interval, alarm.interval)
        if length := to_ns(alarm.interval):
            scheduler.alarm = Alarm(scheduler.now + length, alarm.interval)
        signal.raise_signal(signal.SIGALRM)
    return True
