"""`signal.alarm` and `signal.setitimer`, which some libraries use to implement timeouts.

The real timer stays set, so that it can interrupt real work. The handler is called early if
simulated time reaches the deadline first.
"""

import signal
from typing import Any

from .base import NS, to_ns
from .nesting import current
from .patching import around, caller
from .real import keeps_real_time, module_of
from .scheduler import Alarm, Participant

_real_setitimer: Any = getattr(signal, "setitimer", None)  # Windows has no such timer.
_TIMER_FUNCTIONS = ("alarm", "setitimer") if _real_setitimer else ()


@around(signal, *_TIMER_FUNCTIONS)
def _set_timer(original: Any, *args: Any) -> Any:
    me, is_alarm = current(), original.__name__ == "alarm"
    if me is None or (not is_alarm and args[:1] != (signal.ITIMER_REAL,)):
        return original(*args)
    scheduler = me.scheduler
    earlier = scheduler.alarm
    result = original(*args)
    timer_args = args if is_alarm else args[1:]
    seconds = timer_args[0]
    interval = timer_args[1] if len(timer_args) > 1 else 0
    length = None if keeps_real_time(module_of(caller())) else to_ns(seconds)
    scheduler.alarm = Alarm(scheduler.now + length, interval) if length else None
    if earlier is None:
        return result
    # Return what was left of the previous timer, because a nested timeout restores the outer
    # timeout from that value. It must not be zero, which means that no timer was set.
    left = max(earlier.deadline - scheduler.now, 1) / NS
    if is_alarm:
        return max(round(left), 1) if result else result
    real_left, earlier_interval = result
    return (left if real_left else real_left), earlier_interval


def sooner(me: Participant, deadline: int | None) -> int | None:
    """When a wait must end, at the latest, for the alarm or an interruption to be on time."""
    scheduler = me.scheduler
    for timer in scheduler.alarm, scheduler.interruption:
        if timer is not None and me is scheduler.test:
            due = max(timer.deadline, scheduler.now)
            deadline = due if deadline is None else min(deadline, due)
    return deadline


def ring_if_due(me: Participant) -> bool:
    """Run the handler, which may raise. Returns whether the alarm or an interruption was due."""
    scheduler = me.scheduler
    alarm, interruption = scheduler.alarm, scheduler.interruption
    if interruption and me is scheduler.test and interruption.deadline <= scheduler.now:
        scheduler.interruption, scheduler.was_interrupted = None, True
        interruption.action()
        return True
    if alarm is None or me is not scheduler.test or alarm.deadline > scheduler.now:
        return False
    scheduler.alarm = None
    # Without a handler the signal would kill the process. If the real timer has run out, the
    # handler has been called already.
    if callable(signal.getsignal(signal.SIGALRM)) and signal.getitimer(signal.ITIMER_REAL)[0]:
        _real_setitimer(signal.ITIMER_REAL, alarm.interval, alarm.interval)
        if length := to_ns(alarm.interval):
            scheduler.alarm = Alarm(scheduler.now + length, alarm.interval)
        signal.raise_signal(signal.SIGALRM)
    return True
