"""A real thread that keeps time moving when participants block in waits that are not simulated.

It measures its limits by adding up its own naps, and in CPU time, but never by the wall clock. So
on a loaded machine it slows down with the threads that it watches.
"""

import _thread
import math
import sys
from collections.abc import Callable
from types import FrameType

from . import forks, inspection, waits
from .channels import Timeout
from .frames import top_frames
from .nesting import process
from .real import real_monotonic, real_sleep, real_time
from .scheduler import LOCK, Participant, Scheduler, Waiter

# Outside Linux the kernel does not tell which threads are blocked, so samples lie further apart.
_SHORTEST_NAP, _LONGEST_NAP = 0.0002 if sys.platform == "linux" else 0.001, 0.02
_NAP_GROWTH = 1.3  # Naps lengthen while there is nothing to do.
_LINGER = 0.2  # The watchdog ends when no clock has been open for this long.

# The limits below are in seconds.
# A thread that has not moved for this long is blocked, even if others keep the CPU busy.
_SETTLED = 0.05
# A participant that is blocked, or computes, keeps its turn for this long. Once a participant has
# lost its turn, the order of threads depends on real time anyway, so shorter limits apply for the
# rest of that clock.
TURN = 3.0
# How long to wait for an adopted thread to return to its own work, for the standard library's
# handshakes between threads, and for a blocked thread before another thread's sleep may end.
_BRIEF = 1.0
# A daemon thread that has been blocked for this long no longer delays sleeps, or timeouts.
IDLE_FOR_SLEEPS, IDLE_FOR_TIMEOUTS = 1.0, 4.0
# Time may stand still for this long before that is an error: while a thread is blocked in one call,
# while it makes a series of blocking calls, and while it computes.
STALL_BLOCKED, STALL_POLLING, STALL_COMPUTING = 5.0, 7.0, 10.0

# The share of a CPU above which the process counts as being at work.
_BUSY = 0.1

_TopFrames = dict[Participant, FrameType | None]

_alive = _thread.allocate_lock()
# How long daemon threads have been seen to idle, by stack, so that later tests need not wait to
# find that out again.
_idled: dict[object, float] = {}


def start() -> None:
    """Make sure that the watchdog runs. Needs `LOCK`."""
    if _alive.acquire(blocking=False):
        # Tests that count or join each `threading.Thread` must not find the watchdog.
        _thread.start_new_thread(_run, ())


def forget() -> None:
    """Note that the watchdog is gone, as it is in a forked child."""
    if _alive.locked():
        _alive.release()


def _run() -> None:
    inspection.ignore_this_thread()
    monitor = None
    unneeded = 0.0
    nap = _SHORTEST_NAP
    try:
        while True:
            real_sleep(nap)
            with LOCK:
                scheduler = process.active
                unneeded = 0.0 if scheduler is not None else unneeded + nap
                if unneeded > _LINGER:
                    return _alive.release()
            acted = False
            if scheduler is None:
                monitor = None
            elif monitor is None or monitor.scheduler is not scheduler:
                monitor = _Monitor(scheduler)
            else:
                acted = monitor.look(nap)
            nap = _SHORTEST_NAP if acted else min(nap * _NAP_GROWTH, _LONGEST_NAP)
    except BaseException:
        _alive.release()
        raise


def _cpu_of_others() -> float:
    return float(real_time.process_time() - real_time.thread_time())


class _Monitor:
    """Tracks what a clock's participants have done since one last resumed, and acts on it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._cpu = _cpu_of_others()
        self._restart()

    def _restart(self) -> None:
        self._steps = self.scheduler.steps
        self._cpu_at_start = self._cpu
        self._positions: dict[Participant, object] = {}
        self._moving: set[Participant] = set()
        self._still = 0.0  # for how long no running participant has moved
        self._quiet = 0.0  # the same, while no other thread computed either
        self._resting = 0.0  # for how long, in all, nobody has computed or wanted to
        self._dormant: object = None  # the last `inspection.dormancy()`

    def look(self, nap: float) -> bool:
        """Take a sample, and act on it. Returns whether the next should follow soon."""
        scheduler = self.scheduler
        with LOCK:
            if scheduler.steps != self._steps:
                self._restart()
            running = list(scheduler.running)
            may_be_dormant = self._quiet > 0 and bool(running or scheduler.next_timer() is None)
        # Ask the kernel first: reading files lets a thread have the interpreter lock if it wants.
        tasks = {p: p.thread.native_id or 0 for p in running if p.thread}
        activity = {p: inspection.activity(task) for p, task in tasks.items()}
        dormant = inspection.dormancy(tasks.values()) if may_be_dormant else None
        with LOCK:
            if scheduler.steps != self._steps or scheduler is not process.active:
                return False
            frames = top_frames()
            stacks = {p: frames.get(p.ident or 0) for p in scheduler.running}
            background = {p: frames.get(p.ident or 0) for p in scheduler.background}
            del frames
            rested = self._sample(stacks, activity, nap)
            self._note_blocked(stacks | background, rested)
            is_dormant = dormant is not None and dormant == self._dormant
            is_dormant = is_dormant and not inspection.awaits_process()
            self._dormant = dormant
            if not self._release(stacks):
                self._act(stacks, background, is_dormant)
            return scheduler.steps != self._steps or (scheduler.contended and not self._still)

    def _sample(self, stacks: _TopFrames, activity: dict[Participant, object], nap: float) -> float:
        """Update the durations. Returns how much of the nap the process spent at rest."""
        positions: dict[Participant, object] = {
            p: (f and (id(f), f.f_lasti), activity.get(p)) for p, f in stacks.items()
        }
        wants_cpu = inspection.RUNNABLE in activity.values()
        moved = wants_cpu or positions != self._positions
        self._moving = {
            p
            for p in positions
            if positions[p] != self._positions.get(p) or activity.get(p) is inspection.RUNNABLE
        }
        self._positions = positions
        cpu = _cpu_of_others()
        computes = cpu - self._cpu > _BUSY * nap
        rested = 0.0 if computes or wants_cpu else nap
        self._still = 0.0 if moved else self._still + nap
        self._quiet = 0.0 if moved or computes else self._quiet + nap
        self._resting += rested
        self._cpu = cpu
        return rested

    def _note_blocked(self, stacks: _TopFrames, rested: float) -> None:
        for participant, frame in stacks.items():
            participant.idle_for += rested
            if frame is None or not rested or not participant.may_be_background:
                continue
            if inspection.reads_process_queue(frame):
                participant.idle_for = max(participant.idle_for, STALL_BLOCKED)
                participant.holds_timeouts = False
            elif _is_daemon(participant):
                stack = inspection.identify(frame)
                participant.idle_for = max(participant.idle_for, _idled.get(stack, 0.0))
                if participant.idle_for >= IDLE_FOR_SLEEPS:
                    _idled[stack] = participant.idle_for
                participant.holds_timeouts = participant.idle_for < IDLE_FOR_TIMEOUTS

    def _release(self, stacks: _TopFrames) -> bool:
        """Stop waiting for a running participant that will not come back, if there is one."""
        scheduler = self.scheduler
        if forks.made_request(scheduler):
            scheduler.report(forks.REFUSAL, advise=False)
            if self._still > _BRIEF and stacks and scheduler.aborted is None:
                self._stop(scheduler.fail(forks.REFUSAL, advise=False))
                return True
        for participant, frame in stacks.items():
            ended = frame is None and participant.ident is not None
            if ended or (participant.adopted and self._still > _BRIEF and _is_idle(frame)):
                scheduler.leave(participant)
                return True
            if self._resting and participant.may_be_background and _has_idled(participant):
                scheduler.set_aside(participant)
                return True
        return False

    def _act(self, stacks: _TopFrames, background: _TopFrames, is_dormant: bool) -> None:
        scheduler = self.scheduler
        # A thread is blocked only if it has stayed in one place for more than two samples.
        settled = self._quiet > _SHORTEST_NAP * 2 or self._still > _SETTLED
        if settled:
            scheduler.contended = False
        busy = {p: f for p, f in stacks.items() if not (settled and _is_on_lock(p, f))}
        # The threads wait for locks that we cannot see, such as an extension module's.
        if is_dormant:
            busy = {}
        if self._should_give_way(busy) and scheduler.resume_next():
            scheduler.overtaken = scheduler.overtaken or bool(busy)
            return None
        timer = scheduler.next_timer()
        if timer is None:
            return self._judge_untimed(busy, background, is_dormant)
        busy |= {p: background[p] for p in scheduler.background_holding(timer)}
        if busy:
            self._judge_running(busy, timer)
        elif not scheduler.is_held(timer):
            # A wait for a process pool looks like a wait for a lock.
            real = any(f and inspection.does_real_work(f) for f in stacks.values())
            if timer.is_sleep or not real or scheduler.is_overdue(timer):
                scheduler.jump_to(timer)
        return None

    @property
    def _computed(self) -> float:
        return self._cpu - self._cpu_at_start

    def _should_give_way(self, busy: _TopFrames) -> bool:
        """Whether to resume another participant too, since the busy ones may be waiting for it."""
        if not busy:
            return True
        is_handshake = any(f is None or p.in_real_wait for p, f in busy.items())
        if self.scheduler.overtaken or self.scheduler.closing:
            blocked, computing = _BRIEF if is_handshake else _SETTLED, _BRIEF
        else:
            blocked = computing = TURN
        if max(self._still, self._resting) > blocked:
            return True
        return self._computed > computing and not _any(inspection.imports, busy)

    def _judge_running(self, busy: _TopFrames, timer: Waiter) -> None:
        """Some participants are at work, or blocked on something real, and others wait for time."""
        scheduler = self.scheduler
        if scheduler.closing or _any(inspection.is_debugged, busy):
            return
        test = scheduler.test.waiter
        # A timeout bounds real work, but the provider's and the test's sleeps should be instant.
        is_awaited = scheduler.provider_waits > 0 or (test is not None and test.is_sleep)
        if scheduler.real_work or all(f and inspection.does_real_work(f) for f in busy.values()):
            if self._still > _SETTLED and scheduler.is_overdue(timer):
                scheduler.jump_to(timer)
            elif self._resting > STALL_POLLING and is_awaited and not scheduler.real_work:
                self._stall(busy, "waits for another process in {}")
        elif self._may_outlast(busy, timer):
            scheduler.jump_to(timer)
        elif self._is_stalled(busy, is_awaited):
            timeouts = self._timeouts_over(busy)
            if not timeouts:
                self._stall(busy, "is blocked in {}, a wait that the simulated clock does not know")
            elif scheduler.is_overdue(timer) or _have_expired(timeouts):
                scheduler.jump_to(timer)
        elif self._computed > STALL_COMPUTING and not _any(inspection.imports, busy):
            self._stall(busy, "keeps the CPU busy in {}, which may be a busy wait")

    def _timeouts_over(self, busy: _TopFrames) -> list[Timeout]:
        """The timeouts under which the test may be waiting for these threads' slow calls."""
        scheduler = self.scheduler
        test = scheduler.test.waiter
        if test is None or scheduler.provider_waits or any(p.may_be_background for p in busy):
            return []
        if test.loop.main_task_sleeps() if test.loop else test.is_sleep:
            return []
        loops = [waiter.loop for waiter in scheduler.waiters() if waiter.loop]
        return test.timeouts() + [timeout for loop in loops for timeout in loop.timeouts(math.inf)]

    def _is_stalled(self, busy: _TopFrames, is_awaited: bool) -> bool:
        """Whether the busy threads have kept time standing still for too long.

        A series of blocking calls may be real work. So it may go on if nothing important is waiting
        for time to pass, but only something like a heartbeat.
        """
        if min(self._still, self._resting) > STALL_BLOCKED:
            return True
        scheduler = self.scheduler
        # `idle_for` keeps counting through other threads' sleeps, which reset this object's
        # durations.
        if all(p.idle_for > STALL_POLLING and p is not scheduler.test for p in busy) and (
            is_awaited or scheduler.background >= busy.keys()
        ):
            return True
        test = scheduler.test.waiter
        matters = is_awaited or (test is not None and test.deadline is not None)
        longest = max(self._resting, min(p.blocked_for for p in busy))
        return longest > STALL_POLLING and (matters or self._still > _BRIEF)

    def _may_outlast(self, busy: _TopFrames, timer: Waiter) -> bool:
        """Whether to end a sleep that is over in real time too, although other threads are blocked.

        Those threads may be waiting for the sleeper, for example for a database lock that it holds.
        If they stay blocked in the same place although sleeps have ended, that is reported as a
        stall.
        """
        if not timer.is_sleep or self._resting < _BRIEF or not self.scheduler.is_overdue(timer):
            return False
        if any(waiter.timeouts() for waiter in self.scheduler.due_with(timer)):
            return False
        for participant, frame in busy.items():
            place = frame and (frame.f_code, frame.f_lasti)
            if participant.blocked_at != place:
                participant.blocked_at, participant.blocked_for = place, 0.0
            participant.blocked_for += self._resting
        self._resting = 0.0
        return all(participant.blocked_for < STALL_BLOCKED for participant in busy)

    def _stall(self, culprits: _TopFrames, problem: str) -> None:
        problems = [
            f"thread {p.thread.name!r} {problem.format(inspection.describe(frame))}"
            if frame is not None and p.thread is not None
            else "a work item waits for a worker that is busy with something older than the test"
            for p, frame in culprits.items()
        ]
        shown = "; ".join(sorted(problems)[:3])
        self._stop(
            self.scheduler.fail(
                f"Simulated time stalled: {shown}, while other code waits for time to pass."
            )
        )

    def _judge_untimed(self, busy: _TopFrames, background: _TopFrames, is_dormant: bool) -> None:
        """Look for a deadlock, given that no participant has a deadline."""
        scheduler = self.scheduler
        if scheduler.real_work or scheduler.expects_io():
            self._resting = 0.0
        elif is_dormant and not scheduler.io_waiters:
            self._deadlock("This is a deadlock.")
        elif self._resting <= STALL_BLOCKED:
            return
        elif busy:
            if library := next(filter(None, map(inspection.foreign_loop, busy.values())), None):
                self._stop(scheduler.fail(f"Simulated time does not work under {library}."))
        elif inspection.awaits_process(ignored={p.ident for p in background}):
            self._resting = 0.0
        elif not background:
            self._deadlock("This is a deadlock, or a wait for real work that the clock cannot see.")
        elif self._resting > STALL_POLLING:
            threads = sorted(
                f"{p.thread.name!r} in {inspection.describe(f)}"
                for p, f in background.items()
                if p.thread and f
            )
            self._deadlock(f"This is a deadlock, unless it waits for thread {threads[0]}.")

    def _deadlock(self, verdict: str) -> None:
        scheduler = self.scheduler
        frame = top_frames()[scheduler.test.ident or 0]
        how = "with no timeout"
        if inspection.on_process_lock(frame):
            how = "on a lock of multiprocessing, whose timeouts are not simulated"
        self._stop(
            scheduler.fail(
                f"Simulated time stalled: the test waits in {inspection.describe(frame)} {how}, "
                f"and nothing is left that could wake it. {verdict}",
                is_stuck=True,
            )
        )

    def _stop(self, message: str) -> None:
        """Interrupt the participants that are in no simulated wait, and go on without them."""
        scheduler = self.scheduler
        for participant in self._positions.keys() & scheduler.running:
            ident = participant.ident
            if ident is not None and not participant.adopted:
                error = scheduler.exception(message)
                inspection.interrupt(ident, error, computes=participant in self._moving)
            if participant is not scheduler.test:
                if ident is not None and participant.disposable:
                    waits.leftovers[ident] = participant
                scheduler.leave(participant)
        for participant in scheduler.background:
            participant.holds_timeouts = False
        self._cpu_at_start, self._dormant = self._cpu, None
        self._still = self._quiet = self._resting = 0.0


def _any(test: Callable[[FrameType], bool], stacks: _TopFrames) -> bool:
    return any(frame is not None and test(frame) for frame in stacks.values())


def _have_expired(timeouts: list[Timeout]) -> bool:
    return all(timeout.real_expiry <= real_monotonic() for timeout in timeouts)


def _is_daemon(participant: Participant) -> bool:
    return participant.thread is not None and participant.thread.daemon


def _has_idled(participant: Participant) -> bool:
    return participant.idle_for >= (IDLE_FOR_SLEEPS if _is_daemon(participant) else STALL_BLOCKED)


def _is_on_lock(participant: Participant, frame: FrameType | None) -> bool:
    return participant.on_real_lock or (frame is not None and inspection.on_process_lock(frame))


def _is_idle(frame: FrameType | None) -> bool:
    return frame is not None and not inspection.does_real_work(frame)
