"""The one rule: time moves only when every participant is blocked in a wait that the clock knows.

It then jumps to the earliest deadline. Participants resume one at a time: first those that
another one woke, then those that are due, by deadline and then by arrival.
"""

from __future__ import annotations

import _thread
import enum
import heapq
import inspect
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet

from . import inspection
from .awaiting import Future
from .base import ENDED, NS, Aborted, Stack, Stuck, divide_up, real_acquire
from .channels import Channel, Channels, Timeout
from .frames import top_frames
from .real import real_monotonic
from .skipping import Lull, Span
from .unwinding import silence_thread


class _RealLock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock whose waits are never simulated."""

    __enter__ = inspect.unwrap(_thread.RLock.__enter__)
    is_held = _thread.RLock._is_owned  # type: ignore[attr-defined]


# One lock guards every scheduler. Wakeup handlers and finalisers wake waiters, so it is re-entrant.
LOCK = _RealLock()

# Monotonic readings are multiples of 1/GRID s, which floats hold exactly for four years.
# Differences of readings therefore do not depend on where the clock started.
GRID = 2**26

# Real work delays a deadline by as much real time as was left until the deadline, and by at least
# this many real seconds.
_MIN_HOLD = 1.0

# A nudge is a microsecond, the least that `time.time` and `datetime.now` can show.
_NUDGE = 1000

# Time has run away after `_MAX_JUMPS` jumps with no request, or after `_RUNAWAY_JUMPS` jumps that
# span more than a day.
_RUNAWAY_JUMPS, _MAX_JUMPS, _DAY = 100_000, 1_000_000, 86_400 * NS
# Nobody waits a day for a command that they have interrupted, and its workers are slow to simulate.
_JUMPS_AFTER_CTRL_C, _SPAN_AFTER_CTRL_C = 1000, 3600 * NS


class Kind(enum.Enum):
    """Why a participant waits."""

    SLEEP = enum.auto()  # for time to pass
    PROVIDER = enum.auto()  # the same, on the provider's behalf
    EVENT = enum.auto()  # for another thread, perhaps with a timeout
    LOCK = enum.auto()  # for a lock, perhaps with a timeout
    WORK = enum.auto()  # for something to do: such a thread may outlive the clock
    TURN = enum.auto()  # for the others to have run


class Alarm(NamedTuple):
    """The process's interval timer, as the test's thread has set it."""

    deadline: int
    interval: float


class Interruption(NamedTuple):
    """Something that the test's thread does at a set time, in the middle of whatever wait."""

    deadline: int
    action: Callable[[], None]


class EventLoop(Protocol):
    """What the scheduler asks of a participant's event loop."""

    def holds(self, *, is_sleep: bool) -> bool:
        """Whether real I/O should be given more time before a sleep, or a timeout, falls due."""

    def timeouts(self, until: float) -> list[Timeout]:
        """The loop's timeouts that fall due by this instant."""

    def spans(self) -> list[Span]:
        """Each of its timers that will fall due."""

    def channels(self) -> list[Channel]:
        """Its connections, pipes and subprocesses."""

    def sleepers(self) -> set[Future]:
        """The tasks that await a sleep or the provider, however indirectly."""

    def main_task_sleeps(self) -> bool:
        """Whether the task that the loop is being run for is among the sleepers."""

    def expects_io(self) -> bool:
        """Whether a socket or a subprocess has yet to answer."""

    def stacks(self) -> list[Stack]:
        """Where the loop's tasks wait."""

    def abandon(self) -> None:
        """Unwind the tasks that the test leaves behind."""


class Participant:
    """A thread, or an executor's work item, whose time is simulated."""

    def __init__(self, scheduler: Scheduler, *, adopted: bool = False) -> None:
        self.scheduler = scheduler
        self.adopted = adopted  # The thread is older than the clock, which must not end it.
        self.made_request = False
        self.aborts = 0
        self.ident: int | None = None
        self.thread: threading.Thread | None = None
        self.waiter: Waiter | None = None
        self.in_real_wait = False  # It waits for a thread outside the clock, and keeps its turn.
        self.on_real_lock = False  # It waits for a lock on behalf of code that keeps real time.
        self.polled_process = False
        self.idle_for = 0.0  # real seconds in unknown waits since anyone last gave it work
        self.holds_timeouts = True
        self.blocked_at: object = None  # where it last stood in a wait that the clock does not know
        self.blocked_for = 0.0
        self.on_park: Callable[[], None] | None = None  # Only work items set this.

    @property
    def disposable(self) -> bool:
        """Whether the end of the test should end its work too."""
        return self is not self.scheduler.test and (self.made_request or not self.adopted)

    @property
    def may_be_background(self) -> bool:
        """Whether this may be a background thread, since no one is known to depend on it."""
        if self.thread is None or self is self.scheduler.test or self.on_park is not None:
            return False
        return not (self.made_request or self.adopted or vars(self.thread).get("_llmfault_joiners"))


@dataclass(slots=True, eq=False)
class Waiter:
    """One wait of one participant."""

    participant: Participant
    kind: Kind
    deadline: int | None = None
    loop: EventLoop | None = None
    interrupt: Callable[[], None] | None = None  # ends a block on sockets
    woken: bool = False  # It no longer waits for its deadline, only for its turn.
    resumed: bool = False
    released: bool = False  # The clock closed, and the rest of the wait passes outside it.
    error: str | None = None  # the reason to raise Aborted
    is_sleep: bool = field(init=False)
    started: int = field(init=False)  # For a loop, this is when its next timer was set.
    since: float = field(default_factory=real_monotonic)
    gate: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.is_sleep = self.kind is Kind.SLEEP or self.kind is Kind.PROVIDER
        self.started = self.participant.scheduler.now
        real_acquire(self.gate)

    def timeouts(self) -> list[Timeout]:
        """The timeouts that expire at this wait's deadline. A sleep is not a timeout."""
        if self.deadline is None:
            return []
        if self.loop is not None:
            return self.loop.timeouts(self.deadline)
        if self.is_sleep:
            return []
        return [Timeout(None, self.started, self.since + (self.deadline - self.started) / NS)]

    def spans(self) -> list[Span]:
        """The timers behind this wait. A loop has many."""
        own = [] if self.deadline is None else [Span(self.started, self.deadline)]
        return own + self.loop.spans() if self.loop else own


def _have_recent_io(loops: list[EventLoop], due: list[Timeout]) -> bool:
    """Whether to give I/O some more time, in case it is awaited in a way that cannot be seen."""
    if not any(loop.holds(is_sleep=False) for loop in loops):
        return False
    # A timeout that cuts a simulated wait short is as harmless to I/O as the end of a sleep.
    sleepers = {task for loop in loops for task in loop.sleepers()} if due else set()
    is_sleep = all(timeout.task in sleepers for timeout in due)
    return any(loop.holds(is_sleep=is_sleep) for loop in loops)


class Scheduler:
    """The state of one simulated clock. Methods that change it need `LOCK`, unless they take it."""

    def __init__(
        self,
        *,
        on_error: Callable[[str], None],
        on_blocked_loop: Callable[[float], None],
        on_jump: Callable[[int], None],
        on_stuck: Callable[[Stuck], None],
        wake_lock_waiters: Callable[[], None],
    ) -> None:
        self.on_blocked_loop = on_blocked_loop
        self._on_stuck = on_stuck
        self._wake_lock_waiters = wake_lock_waiters
        self._on_error = on_error
        self._on_jump = on_jump
        # Simulated time, in nanoseconds since the clock started.
        self.now = 0
        self.elapsed = 0.0  # This is `now` on the grid. Jumps round up, so no wait looks short.
        self.monotonic_base = 0
        self.perf_counter_base = 0
        self.outer: Scheduler | None = None
        self.test = Participant(self)
        self.participants: dict[int, Participant] = {}
        self.started: WeakSet[threading.Thread] = WeakSet()
        self.pools: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        self.running: set[Participant] = set()
        self.background: set[Participant] = set()  # idle in waits that the clock does not know
        self.contended = False  # A thread outside the clock may be about to release a lock.
        self.overtaken = False  # A participant has lost its turn by taking too long.
        self.ready: deque[Waiter] = deque()
        self.loops: WeakSet[EventLoop] = WeakSet()
        self.io_waiters: set[Waiter] = set()
        self.real_work = 0
        self.provider_waits = 0
        self.steps = 0  # changes whenever a participant resumes
        self.idle_reads = 0  # clock readings since anything happened
        self.idle_reads_cpu = 0.0
        self.idle_yields = 0  # Zero-length sleeps that followed such a reading.
        self.reads_at_yield = 0
        self.alarm: Alarm | None = None
        self.interruption: Interruption | None = None
        self.was_interrupted = False
        self.skips_until: int | None = None  # the end of a wait in which idle rounds are skipped
        self.has_skipped = False
        self.aborted: str | None = None
        self._stuck: dict[str, tuple[Stack, ...]] = {}
        self.suspended = self.closing = self.closed = False
        self._timers: list[tuple[int, int, Waiter]] = []
        self._arrivals = itertools.count()
        self._jumped_at = 0.0
        self._nudged_to: int | None = None
        self._idle_jumps = self._idle_since = 0
        self._reported: set[str] = set()

    def monotonic(self) -> float:
        return self.monotonic_base + self.elapsed

    def continue_from(self, earlier: Scheduler) -> None:
        """Makes every reading of the time go on from where another scheduler stands."""
        self.now = self._idle_since = earlier.now
        self.elapsed, self.aborted = earlier.elapsed, earlier.aborted
        self.monotonic_base = earlier.monotonic_base
        self.perf_counter_base = earlier.perf_counter_base

    def bind(self, participant: Participant, ident: int, thread: threading.Thread | None) -> None:
        participant.ident, participant.thread = ident, thread
        self.participants[ident] = participant
        if thread is not None and participant is not self.test:
            silence_thread(thread)

    def adopt(self, ident: int) -> Participant:
        """Make a thread that is running, or about to, a participant."""
        participant = self.participants.get(ident)
        if participant is None:
            participant = Participant(self, adopted=True)
            self.bind(participant, ident, threading._active.get(ident))  # type: ignore[attr-defined]
            self.running.add(participant)
        return participant

    def leave(self, participant: Participant) -> None:
        if participant.ident is not None:
            if self.participants.get(participant.ident) is participant:
                del self.participants[participant.ident]
        elif participant.waiter is not None:
            participant.waiter.resumed = True  # It never got a thread, so nothing is blocked.
        self.running.discard(participant)
        self.background.discard(participant)
        self.dispatch()

    def set_aside(self, participant: Participant) -> None:
        """Go on without a thread that idles in an unknown wait, until its next simulated wait."""
        self.running.remove(participant)
        self.background.add(participant)
        self.dispatch()

    def recall(self, participant: Participant) -> None:
        """Undo `set_aside`, since the thread turns out to matter."""
        participant.idle_for, participant.holds_timeouts = 0.0, True
        if participant in self.background:
            self.background.remove(participant)
            self.running.add(participant)

    def background_holding(self, waiter: Waiter) -> list[Participant]:
        """The threads that were set aside, but that this timeout may be waiting for."""
        if waiter.is_sleep or self.provider_waits:
            return []
        return [participant for participant in self.background if participant.holds_timeouts]

    def note_request(self) -> None:
        """Note progress: the application is not in a busy wait, and time is not running away."""
        self.idle_reads = self.idle_yields = self._idle_jumps = 0
        self._idle_since = self.now

    def suspend(self, waiter: Waiter) -> None:
        """Count the waiter's participant as blocked. `block` does the blocking."""
        waiter.participant.waiter = waiter
        if self.closing:
            self._dismiss(waiter)
        elif self.aborted is not None and waiter.is_sleep and waiter.loop is None:
            self.wake(waiter, self.aborted)
        is_frozen = self.closing and waiter.participant is not self.test
        if waiter.deadline is not None and not waiter.woken and not is_frozen:
            # Drop the waits that ended early once they clearly outnumber the others.
            if len(self._timers) > 2 * len(self.participants) + 64:
                self._timers = [timer for timer in self._timers if not timer[2].woken]
                heapq.heapify(self._timers)
            heapq.heappush(self._timers, (waiter.deadline, next(self._arrivals), waiter))
        if waiter.interrupt is not None:
            self.io_waiters.add(waiter)
        self.running.discard(waiter.participant)
        self.background.discard(waiter.participant)
        self.dispatch()

    def block(self, waiter: Waiter) -> None:
        """Wait for the turn of a suspended waiter. Called without `LOCK`."""
        if not waiter.resumed:
            real_acquire(waiter.gate)

    def wake(self, waiter: Waiter, error: str | None = None) -> None:
        """End a wait early. Its participant runs when its turn comes, after a `dispatch`."""
        if waiter.resumed:
            return
        waiter.error = waiter.error or error
        if not waiter.woken:
            waiter.woken = True
            self.ready.append(waiter)

    def resume(self, waiter: Waiter) -> None:
        """Let a participant run now."""
        if waiter.resumed:
            return
        self.running.add(waiter.participant)
        waiter.woken = waiter.resumed = True
        waiter.participant.waiter = None
        self.steps += 1
        waiter.gate.release()
        if waiter.interrupt is not None:
            self.io_waiters.discard(waiter)
            if waiter.participant.ident != get_ident():
                waiter.interrupt()

    def dispatch(self) -> None:
        """If nobody is running, resume the next participant, and move time if that is needed."""
        if not self.running and not self.suspended and not self.resume_next():
            waiter = self.next_timer()
            if waiter is not None and not self.is_held(waiter):
                self.jump_to(waiter)

    def resume_next(self) -> bool:
        """Resume one participant that needs no time to pass, if there is one."""
        while self.ready and self.ready[0].resumed:
            self.ready.popleft()
        if not self.ready:
            steps = self.steps
            self._wake_lock_waiters()
            if self.steps != steps:  # A thread of an outer clock has come in.
                return True
        if self.ready:
            self.resume(self.ready.popleft())
            return True
        waiter = self.next_timer()
        if waiter is not None and waiter.deadline is not None and waiter.deadline <= self.now:
            self.resume(waiter)
            return True
        return False

    def next_timer(self) -> Waiter | None:
        timers = self._timers
        while timers and timers[0][2].woken:
            heapq.heappop(timers)
        return timers[0][2] if timers else None

    def due_with(self, waiter: Waiter) -> list[Waiter]:
        """The waits that a jump to this waiter's deadline would end."""
        return [w for at, _, w in self._timers if at == waiter.deadline and not w.woken]

    def is_held(self, waiter: Waiter) -> bool:
        """Whether real work keeps time from jumping to the waiter's deadline."""
        if self.closing or self.contended or (self.background and self.background_holding(waiter)):
            return True
        if self.real_work and not self.is_overdue(waiter):
            return True
        loops = [w.loop for w in self.io_waiters if w.loop]
        if not loops:
            return False
        due = [timeout for other in self.due_with(waiter) for timeout in other.timeouts()]
        # Sleeps may have used up most of a timeout in no real time. So the real time that a timeout
        # allows is counted from when it was set.
        now = real_monotonic()
        early = [timeout for timeout in due if timeout.real_expiry > now]
        channels, is_slow = self._channels(), self.provider_waits > 0
        if any(channels.are_bounded_by(timeout, provider_waits=is_slow) for timeout in early):
            return True
        if not self.is_overdue(waiter, at_least=0) and self._keeps_real_pace(loops, channels):
            return True
        return bool(early or not self.is_overdue(waiter)) and _have_recent_io(loops, due)

    def _channels(self) -> Channels:
        loops = (waiter.loop for waiter in self.io_waiters if waiter.loop)
        return Channels(channel for loop in loops for channel in loop.channels())

    def _keeps_real_pace(self, loops: list[EventLoop], channels: Channels) -> bool:
        """Whether a main task awaits real I/O under a timeout, which sleeps must not use up."""
        now = real_monotonic()
        return any(
            timeout.real_expiry > now and timeout.task in channel.readers
            for channel in channels.outside
            if channel.blocks_main_task
            for loop in loops
            for timeout in loop.timeouts(math.inf)
        )

    def expects_io(self) -> bool:
        """Whether a socket or a subprocess has yet to answer, so that waiting is no deadlock."""
        if any(channel.blocks_main_task for channel in self._channels().outside):
            return True
        return any(w.loop and w.loop.expects_io() for w in self.io_waiters)

    def is_overdue(self, waiter: Waiter, at_least: float = _MIN_HOLD) -> bool:
        """Whether the wait would have ended by now in real time too."""
        assert waiter.deadline is not None
        waited = real_monotonic() - max(waiter.since, self._jumped_at)
        return waited >= max(at_least, (waiter.deadline - self.now) / NS)

    def jump_to(self, waiter: Waiter) -> None:
        assert waiter.deadline is not None
        if self._runs_away(waiter):
            span = (self.now - self._idle_since) / NS
            self.note_request()
            self.fail(
                f"Simulated time ran away: {span:,.0f} s passed in short waits with no request. "
                "Something polls for a condition that never comes, or that real work must bring.",
                is_stuck=True,
            )
            return
        instant = self._after_idle_rounds(Span(waiter.started, waiter.deadline))
        self.has_skipped |= instant > waiter.deadline
        self._move_to(instant)
        self.resume(waiter)

    def _after_idle_rounds(self, first: Span) -> int:
        """When the first timer is to fire: at its deadline or, if it only polls, later."""
        if self.skips_until is None:
            return first.deadline
        lull = Lull(self.now - self._idle_since, self.skips_until - self.now)
        if not lull.may_delay(first) or self._has_work_under_way():
            return first.deadline
        timers = (span for waiter in self.waiters() for span in waiter.spans())
        instant = self.now + lull.longest_leap(self.now, timers)
        if self.alarm is not None:
            instant = min(instant, self.alarm.deadline)
        return max(instant, first.deadline)

    def _has_work_under_way(self) -> bool:
        """Whether a short timer may be the timeout of a request, or of something real."""
        if self.provider_waits or self.real_work or self.running:
            return True
        if any(participant.holds_timeouts for participant in self.background):
            return True
        return self.expects_io() or any(channel.readers for channel in self._channels().outside)

    def _move_to(self, instant: int) -> None:
        step = instant - self.now
        self.elapsed += divide_up(step * GRID, NS) / GRID
        self.now = instant
        self.idle_reads = self.idle_yields = 0
        self._jumped_at = real_monotonic()
        self._on_jump(self.now)

    def nudge(self) -> None:
        """Move time on by a microsecond, for code that waits until the clock is strictly later.

        A rate limiter that sleeps to the very end of its window relies on a real sleep lasting a
        little too long. Time is never nudged twice in a row, so a true busy wait is still found.
        """
        with LOCK:
            instant, timer = self.now + _NUDGE, self.next_timer()
            is_free = timer is None or (timer.deadline or 0) > instant
            if is_free and self.now != self._nudged_to and not (self.closing or self.suspended):
                self._nudged_to = instant
                self._move_to(instant)

    def _runs_away(self, waiter: Waiter) -> bool:
        test = self.test.waiter
        if test is not None and test is not waiter and test.deadline and test.loop is None:
            return False  # The polling stops when the test's own wait ends.
        self._idle_jumps += 1
        jumps, span = self._idle_jumps, self.now - self._idle_since
        if self.was_interrupted and jumps > _JUMPS_AFTER_CTRL_C and span > _SPAN_AFTER_CTRL_C:
            return True
        return jumps > _RUNAWAY_JUMPS and (jumps > _MAX_JUMPS or span > _DAY)

    def waiters(self) -> list[Waiter]:
        return [p.waiter for p in list(self.participants.values()) if p.waiter is not None]

    def abort(self, reason: str) -> None:
        """End current and later sleeps with `Aborted`."""
        with LOCK:
            if self.aborted is not None:
                return
            self.aborted = reason
            for waiter in self.waiters():
                if waiter.loop is not None:
                    self.wake(waiter)  # The loop unwinds its own tasks.
                elif waiter.is_sleep:
                    self.wake(waiter, reason)
            self.dispatch()

    def report(self, cause: str, *, advise: bool = True, is_stuck: bool = False) -> str:
        """Tell the harness, once, of something that cannot be simulated. Returns the message."""
        message = (
            f"{cause} To run this test in real time, pass virtual_time=False." if advise else cause
        )
        if is_stuck:
            self._stuck[message] = self._stacks()
            self._on_stuck(Stuck(message, self._stuck[message]))
        elif message not in self._reported:
            self._reported.add(message)
            self._on_error(message)
        return message

    def fail(self, cause: str, *, advise: bool = True, is_stuck: bool = False) -> str:
        """Report `cause`, and end every wait that is not for work with `Aborted`."""
        message = self.report(cause, advise=advise, is_stuck=is_stuck)
        with LOCK:
            for waiter in self.waiters():
                # A pool's job that waits on a queue is not an idle worker. It must end too, or
                # Python would wait for it at exit.
                is_job = waiter.participant.on_park is not None
                if waiter.kind is not Kind.WORK or waiter.participant is self.test or is_job:
                    self.wake(waiter, message)
            self.abort(message)
            self.dispatch()
        return message

    def exception(self, reason: str) -> Aborted:
        """What to raise in a participant that is unwound for this reason."""
        return Stuck(reason, self._stuck[reason]) if reason in self._stuck else Aborted(reason)

    def _stacks(self) -> tuple[Stack, ...]:
        frames = top_frames()
        stacks = [stack for w in self.waiters() if w.loop for stack in w.loop.stacks()]
        for participant in sorted(self.participants.values(), key=lambda p: p is self.test):
            frame, thread = frames.get(participant.ident or 0), participant.thread
            if frame is not None and thread is not None and participant not in self.background:
                stacks.append(Stack("thread", thread.name, inspection.thread_stack(frame)))
        return tuple(stacks)

    def begin_closing(self) -> None:
        """Stop time permanently, and start to unwind what the test leaves behind."""
        self.closing = True
        for waiter in self.waiters():
            if waiter.loop is not None:
                self.wake(waiter)
            else:
                self._dismiss(waiter)

    def _dismiss(self, waiter: Waiter) -> None:
        is_event = waiter.kind in (Kind.EVENT, Kind.LOCK)
        timed = is_event and waiter.deadline is not None and not waiter.woken
        if waiter.loop is None and (
            waiter.kind is Kind.PROVIDER
            or (waiter.participant.disposable and (waiter.is_sleep or timed))
        ):
            self.wake(waiter, ENDED)

    def close(self) -> None:
        """Hand the waits that remain back to the outer clock, or to real time."""
        self.closed = True
        for waiter in [*self.waiters(), *self.ready]:
            waiter.released = not waiter.woken
            self.resume(waiter)
        self.participants.clear()
        self.running.clear()
        self.background.clear()
        self.ready.clear()
        self._timers.clear()
