"""A real thread that looks after participants which block where the clock cannot see.

It counts its patience in its own naps and in CPU time, never by the wall: on a loaded machine
it slows down with the threads that it watches.
"""

import _thread
import sys
from types import FrameType

from . import probes, waits
from .nesting import process
from .participants import Participant, Waiter
from .real import real_sleep, real_time
from .scheduler import LOCK, Scheduler

# Where the kernel does not tell which threads are blocked, only time can.
_SHORTEST_NAP, _LONGEST_NAP = 0.0002 if sys.platform == "linux" else 0.001, 0.02
_LINGER = 0.2  # it ends when no clock has been open for this long

# Seconds after which others run beside a participant that is blocked, or computes.
_TURN_BLOCKED, _TURN_COMPUTING = 0.05, 1.0
# Seconds after which an adopted thread that is blocked is taken to be back at its own business.
_RETIRE = 1.0
# Seconds after which standing still is an error.
STALL_BLOCKED, STALL_COMPUTING = 5.0, 10.0

# The share of a CPU above which the process counts as being at work.
_BUSY = 0.1

_Stacks = dict[Participant, FrameType | None]

_alive = _thread.allocate_lock()


def watch() -> None:
    """Make sure that the watchdog runs."""
    if not _alive.locked():
        with LOCK:
            if _alive.acquire(blocking=False):
                # Not a `threading.Thread`: tests that count or join those must not find it.
                _thread.start_new_thread(_run, ())


def forget() -> None:
    """Note that the watchdog is gone, as it is in a forked child."""
    if _alive.locked():
        _alive.release()


def _run() -> None:
    observation = None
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
                observation = None
            elif observation is None or not observation.is_about(scheduler):
                observation = _Observation(scheduler)
            else:
                acted = observation.look(nap)
            nap = _SHORTEST_NAP if acted else min(nap * 1.3, _LONGEST_NAP)
    except BaseException:
        _alive.release()
        raise


def _cpu_of_others() -> float:
    return float(real_time.process_time() - real_time.thread_time())


class _Observation:
    """A stretch of real time in which no participant has resumed."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._steps = scheduler.steps
        self._cpu_at_start = self._cpu = _cpu_of_others()
        self._positions: dict[Participant, object] = {}
        self._moving: set[Participant] = set()
        self._still = 0.0  # for how long no running participant has moved
        self._quiet = 0.0  # the same, while no other thread computed either
        self._resting = 0.0  # for how long the process has hardly computed, though it may poll

    def is_about(self, scheduler: Scheduler) -> bool:
        return scheduler is self._scheduler and scheduler.steps == self._steps

    def look(self, nap: float) -> bool:
        """Take a sample, and act on it. Returns whether a participant was resumed."""
        scheduler = self._scheduler
        with LOCK:
            running = list(scheduler.running)
        # Asked first: reading files lets a thread that wants the interpreter lock have it.
        activity = {participant: probes.activity(participant.thread) for participant in running}
        with LOCK:
            if not self.is_about(scheduler) or scheduler is not process.active:
                return False
            frames = sys._current_frames()
            stacks = {p: frames.get(p.ident or 0) for p in scheduler.running}
            del frames
            self._sample(stacks, activity, nap)
            self._act(stacks)
            return not self.is_about(scheduler)

    def _sample(self, stacks: _Stacks, activity: dict[Participant, object], nap: float) -> None:
        positions: dict[Participant, object] = {
            p: (f and (id(f), f.f_lasti), activity.get(p)) for p, f in stacks.items()
        }
        moved = positions != self._positions
        self._moving = {p for p in positions if positions[p] != self._positions.get(p)}
        self._positions = positions
        cpu = _cpu_of_others()
        self._still = 0.0 if moved else self._still + nap
        self._quiet = 0.0 if moved or cpu - self._cpu > _BUSY * nap else self._quiet + nap
        self._resting = 0.0 if cpu - self._cpu > _BUSY * nap else self._resting + nap
        self._cpu = cpu

    def _act(self, stacks: _Stacks) -> None:
        scheduler = self._scheduler
        for participant, frame in stacks.items():
            ended = frame is None and participant.ident is not None
            if ended or (participant.adopted and self._still > _RETIRE and _is_idle(frame)):
                scheduler.leave(participant)
                return
        computed = self._cpu - self._cpu_at_start
        settled = self._quiet > _SHORTEST_NAP * 2 or self._still > _TURN_BLOCKED
        busy = {p: f for p, f in stacks.items() if not (settled and _is_on_lock(p, f))}
        handshake = any(f is None or p.in_real_wait for p, f in busy.items())
        gives_way = (
            not busy
            or self._still > (_RETIRE if handshake else _TURN_BLOCKED)
            or computed > _TURN_COMPUTING
        )
        if gives_way and scheduler.resume_next():
            return
        timer = scheduler.next_timer()
        if busy:
            self._judge_running(busy, timer, computed)
        elif timer is None:
            self._judge_deadlock()
        elif not scheduler.is_held(timer):
            # A wait for a process pool looks like a wait for a lock.
            real = any(f and probes.does_real_work(f) for f in stacks.values())
            if timer.is_sleep or not real or scheduler.is_overdue(timer):
                scheduler.jump_to(timer)

    def _judge_running(self, busy: _Stacks, timer: Waiter | None, computed: float) -> None:
        """Some participants are at work, or blocked on something real."""
        scheduler = self._scheduler
        if timer is None or scheduler.closing:
            return  # nobody needs time to pass
        if scheduler.real_work or all(f and probes.does_real_work(f) for f in busy.values()):
            if self._still > _TURN_BLOCKED and scheduler.is_overdue(timer):
                scheduler.jump_to(timer)
        elif self._may_outlast(busy, timer):
            scheduler.jump_to(timer)
        elif self._quiet > STALL_BLOCKED:
            self._fail(busy, "is blocked in {}, a wait that the simulated clock does not know")
        elif computed > STALL_COMPUTING and not any(f and probes.imports(f) for f in busy.values()):
            self._fail(busy, "keeps the CPU busy in {}, which may be a busy wait")

    def _may_outlast(self, busy: _Stacks, timer: Waiter) -> bool:
        """Whether a sleep would have ended by now in real time, while others are blocked.

        They may be waiting for the sleeper, as for a database's lock that it holds. Those that
        stay blocked for all that are a stall.
        """
        if not timer.is_sleep or self._resting < _RETIRE or not self._scheduler.is_overdue(timer):
            return False
        if any(waiter.real_expiry() for waiter in self._scheduler.due_with(timer)):
            return False
        for participant, frame in busy.items():
            place = frame and (frame.f_code, frame.f_lasti)
            if participant.blocked_at != place:
                participant.blocked_at, participant.blocked_for = place, 0.0
            participant.blocked_for += self._resting
        return all(participant.blocked_for < STALL_BLOCKED for participant in busy)

    def _fail(self, culprits: _Stacks, problem: str) -> None:
        problems = [
            f"thread {p.thread.name!r} {problem.format(probes.describe(frame))}"
            if frame is not None and p.thread is not None
            else "a work item waits for a worker that is busy with something older than the test"
            for p, frame in culprits.items()
        ]
        self._end(f"{'; '.join(sorted(problems)[:3])}, while other code waits for time to pass")

    def _judge_deadlock(self) -> None:
        """Every participant is blocked, and none has a deadline."""
        scheduler = self._scheduler
        if scheduler.real_work or any(w.loop and w.loop.expects_io() for w in scheduler.io_waiters):
            self._quiet = 0.0
        elif self._quiet > STALL_BLOCKED:
            frames = sys._current_frames()
            if any(map(probes.does_real_work, frames.values())):
                self._quiet = 0.0
                return
            place = probes.describe(frames[scheduler.test.ident or 0])
            self._end(
                f"the test waits in {place} with no timeout, and nothing is left that could wake "
                "it. This is a deadlock, or a wait for real work that the clock cannot see"
            )

    def _end(self, problem: str) -> None:
        scheduler = self._scheduler
        stuck = list(scheduler.running)
        message = scheduler.fail(f"Simulated time stalled: {problem}.")
        for participant in stuck:
            ident = participant.ident
            if ident is not None and not participant.adopted:
                probes.interrupt(ident, message, computes=participant in self._moving)
            if participant is not scheduler.test:
                if ident is not None and participant.disposable:
                    waits.leftovers[ident] = participant
                scheduler.leave(participant)
        self._cpu_at_start, self._still, self._quiet = self._cpu, 0.0, 0.0


def _is_on_lock(participant: Participant, frame: FrameType | None) -> bool:
    return frame is not None and not participant.in_real_wait and probes.waits_for_thread(frame)


def _is_idle(frame: FrameType | None) -> bool:
    return frame is not None and not probes.does_real_work(frame)
