"""The one rule: time moves only when every participant is blocked in a wait that the clock knows.

It then jumps to the earliest deadline. Participants resume one at a time: first those that
another one woke, then those that are due, by deadline and then by arrival.
"""

from __future__ import annotations

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from .base import ENDED
from .participants import NS, Alarm, EventLoop, Kind, Participant, Waiter
from .real import real_monotonic
from .unwinding import silence_thread

# Guards every scheduler. Re-entrant, because signal handlers and finalisers wake waiters too.
LOCK = threading.RLock()

# Monotonic readings are multiples of this, which floats hold exactly for four years. Differences
# of readings therefore do not depend on where the clock started.
GRID = 2**26

# Real work holds a deadline back for as long as it is away, and for at least these real seconds.
_MIN_HOLD = 1.0

# Nanoseconds. The least that `time.time` and `datetime.now` can show.
_NUDGE = 1000

# Jumps without a request that make a runaway: the first number if they span a day, else the second.
_RUNAWAY_JUMPS, _MAX_JUMPS, _DAY = 100_000, 1_000_000, 86_400 * NS


class Scheduler:
    """The state of one simulated clock. Methods that change it need `LOCK`, unless they take it."""

    def __init__(
        self,
        *,
        on_error: Callable[[str], None],
        on_blocked_loop: Callable[[float], None],
        on_jump: Callable[[int], None],
        watch: Callable[[], None],
    ) -> None:
        self.on_blocked_loop = on_blocked_loop
        self.watch = watch
        self._on_error = on_error
        self._on_jump = on_jump
        self.now = 0
        self.elapsed = 0.0  # `now` on the grid, each jump rounded up: no wait ever looks short
        self.monotonic_base = 0
        self.perf_counter_base = 0
        self.outer: Scheduler | None = None
        self.test = Participant(self)
        self.participants: dict[int, Participant] = {}
        self.started: WeakSet[threading.Thread] = WeakSet()
        self.pools: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        self.running: set[Participant] = set()
        self.ready: deque[Waiter] = deque()
        self.loops: WeakSet[EventLoop] = WeakSet()
        self.io_waiters: set[Waiter] = set()
        self.real_work = 0
        self.provider_waits = 0
        self.steps = 0  # changes whenever a participant resumes
        self.idle_reads = 0  # clock readings since anything happened
        self.idle_reads_cpu = 0.0
        self.idle_yields = 0  # the zero sleeps that followed one of those
        self.reads_at_yield = 0
        self.alarm: Alarm | None = None
        self.aborted: str | None = None
        self.suspended = self.closing = self.closed = False
        self._timers: list[tuple[int, int, Waiter]] = []
        self._arrivals = itertools.count()
        self._jumped_at = 0.0
        self._nudged_to: int | None = None
        self._idle_jumps = self._idle_since = 0
        self._reported: set[str] = set()

    def monotonic(self) -> float:
        return self.monotonic_base + self.elapsed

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
            self.watch()
        return participant

    def leave(self, participant: Participant) -> None:
        if participant.ident is not None:
            if self.participants.get(participant.ident) is participant:
                del self.participants[participant.ident]
        elif participant.waiter is not None:
            participant.waiter.resumed = True  # it never got a thread, so nothing is blocked
        self.running.discard(participant)
        self.dispatch()

    def note_request(self) -> None:
        """The application is getting somewhere: it is neither spinning nor running away."""
        self.idle_reads = self.idle_yields = self._idle_jumps = 0
        self._idle_since = self.now

    def suspend(self, waiter: Waiter) -> None:
        """Count the waiter's participant as blocked. `block` does the blocking."""
        waiter.participant.waiter = waiter
        if self.closing:
            self._dismiss(waiter)
        elif self.aborted is not None and waiter.is_sleep and waiter.loop is None:
            self.wake(waiter, self.aborted)
        if waiter.deadline is not None and not waiter.woken and not self._is_frozen(waiter):
            if len(self._timers) > 2 * len(self.participants) + 64:
                self._timers = [timer for timer in self._timers if not timer[2].woken]
                heapq.heapify(self._timers)
            heapq.heappush(self._timers, (waiter.deadline, next(self._arrivals), waiter))
        if waiter.poke is not None:
            self.io_waiters.add(waiter)
        self.running.discard(waiter.participant)
        self.dispatch()

    def block(self, waiter: Waiter) -> None:
        """Wait for the turn of a suspended waiter. Called without `LOCK`."""
        if not waiter.resumed:
            self.watch()
            waiter.gate.acquire()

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
        if waiter.poke is not None:
            self.io_waiters.discard(waiter)
            if waiter.participant.ident != get_ident():
                waiter.poke()

    def dispatch(self) -> None:
        """Apply the rule."""
        if not self.running and not self.suspended and not self.resume_next():
            waiter = self.next_timer()
            if waiter is not None and not self.is_held(waiter):
                self.jump_to(waiter)

    def resume_next(self) -> bool:
        """Resume one participant that needs no time to pass, if there is one."""
        while self.ready:
            woken = self.ready.popleft()
            if not woken.resumed:
                self.resume(woken)
                return True
        waiter = self.next_timer()
        if waiter is not None and waiter.deadline == self.now:
            self.resume(waiter)
            return True
        return False

    def next_timer(self) -> Waiter | None:
        timers = self._timers
        while timers and timers[0][2].woken:
            heapq.heappop(timers)
        return timers[0][2] if timers else None

    def due_with(self, waiter: Waiter) -> list[Waiter]:
        """The waits that a jump to this one's deadline would end."""
        return [w for at, _, w in self._timers if at == waiter.deadline and not w.woken]

    def is_held(self, waiter: Waiter) -> bool:
        """Whether real work keeps time from jumping to the waiter's deadline."""
        if self.closing:
            return True
        if self.real_work and not self.is_overdue(waiter):
            return True
        loops = [w.loop for w in self.io_waiters if w.loop]
        if not any(loop.holds(is_sleep=False) for loop in loops):
            return False
        # Sleeps may have used up most of a timeout in no real time, so it counts from its start.
        now = real_monotonic()
        if any(w.real_expiry() > now for w in self.due_with(waiter)):
            return True
        return not self.is_overdue(waiter) and any(
            loop.holds(is_sleep=waiter.is_sleep) for loop in loops
        )

    def is_overdue(self, waiter: Waiter) -> bool:
        """Whether the wait would have ended by now in real time too."""
        assert waiter.deadline is not None
        waited = real_monotonic() - max(waiter.since, self._jumped_at)
        return waited >= max(_MIN_HOLD, (waiter.deadline - self.now) / NS)

    def jump_to(self, waiter: Waiter) -> None:
        assert waiter.deadline is not None
        if self._runs_away(waiter):
            span = (self.now - self._idle_since) / NS
            self.note_request()
            self.fail(
                f"Simulated time ran away: {span:,.0f} s passed in short waits with no request. "
                "Something polls for a condition that never comes, or that real work must bring."
            )
            return
        self._move_to(waiter.deadline)
        self.resume(waiter)

    def _move_to(self, instant: int) -> None:
        step = instant - self.now
        self.elapsed += -(-step * GRID // NS) / GRID
        self.now = instant
        self.idle_reads = self.idle_yields = 0
        self._jumped_at = real_monotonic()
        self._on_jump(self.now)

    def nudge(self) -> None:
        """Step past an instant at which code waits for the clock to be strictly later.

        A limiter that sleeps to the very end of its window relies on a real sleep running over.
        Only once in a row, so that a true busy wait is still found.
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
            return False  # the test's own wait bounds it
        self._idle_jumps += 1
        return self._idle_jumps > _RUNAWAY_JUMPS and (
            self._idle_jumps > _MAX_JUMPS or self.now - self._idle_since > _DAY
        )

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
                    self.wake(waiter)  # it unwinds its own tasks
                elif waiter.is_sleep:
                    self.wake(waiter, reason)
            self.dispatch()

    def report(self, cause: str) -> str:
        """Tell the harness, once, of something that cannot be simulated. Returns the message."""
        message = f"{cause} To run this test in real time, pass virtual_time=False."
        if message not in self._reported:
            self._reported.add(message)
            self._on_error(message)
        return message

    def fail(self, cause: str) -> str:
        """Report `cause`, and end every wait that is not for work with `Aborted`."""
        message = self.report(cause)
        with LOCK:
            for waiter in self.waiters():
                if waiter.kind is not Kind.WORK or waiter.participant is self.test:
                    self.wake(waiter, message)
            self.abort(message)
            self.dispatch()
        return message

    def begin_closing(self) -> None:
        """Stop time for good, and start to unwind what the test leaves behind."""
        self.closing = True
        for waiter in self.waiters():
            if waiter.loop is not None:
                self.wake(waiter)
            else:
                self._dismiss(waiter)

    def _dismiss(self, waiter: Waiter) -> None:
        timed = waiter.kind is Kind.EVENT and waiter.deadline is not None and not waiter.woken
        if waiter.loop is None and (
            waiter.kind is Kind.PROVIDER
            or (waiter.participant.disposable and (waiter.is_sleep or timed))
        ):
            self.wake(waiter, ENDED)

    def _is_frozen(self, waiter: Waiter) -> bool:
        return self.closing and waiter.participant is not self.test

    def close(self) -> None:
        """Hand the waits that remain back to the outer clock, or to real time."""
        self.closed = True
        for waiter in [*self.waiters(), *self.ready]:
            waiter.released = not waiter.woken
            self.resume(waiter)
        self.participants.clear()
        self.running.clear()
        self.ready.clear()
        self._timers.clear()
