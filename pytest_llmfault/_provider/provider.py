"""The state of one run that every front end shares."""

import math
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from pytest_llmfault import _wire
from pytest_llmfault._clock import Aborted, Clock, RealClock, SimulatedClock, refuse_leftover
from pytest_llmfault._model.errors import HarnessError, Runaway
from pytest_llmfault._model.events import Attempt, Record, RequestTimeouts, Source, ToolRun
from pytest_llmfault._model.markers import stamp_for
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.responses import Response
from pytest_llmfault._provider.capacity import UNLIMITED, Capacity
from pytest_llmfault._provider.detours import Detours
from pytest_llmfault._provider.exchange import Exchange
from pytest_llmfault._provider.invocations import Invocations
from pytest_llmfault._provider.journal import Journal
from pytest_llmfault._provider.replies import Replies
from pytest_llmfault._provider.runaway import RunawayWatch
from pytest_llmfault._provider.schedule import Entry, Occasion, Schedule
from pytest_llmfault._provider.sites import application_frame, site_of

if TYPE_CHECKING:
    from pytest_llmfault._cassette import Cassette

__tracebackhide__ = True

# A loop that swallows being stopped is given this many more chances to leave, then healthy
# replies, and after as many of those is parked.
_CHANCES = 20


class Provider:
    def __init__(
        self,
        *,
        hosts: _wire.Hosts,
        cassette: "Cassette | None",
        upstream: str,
        virtual_time: bool,
        seed: int,
    ) -> None:
        self.hosts = hosts
        self.cassette = cassette
        self.upstream = upstream
        self.clock: Clock = RealClock()
        if virtual_time:
            self.clock = SimulatedClock(
                on_error=lambda message: self.note_error(HarnessError(message)),
                on_blocked_loop=lambda seconds: self.journal.note_blocked_loop(seconds),
            )
        self.lock = threading.RLock()
        self.journal = Journal(self.clock)
        self.invocations = Invocations()
        self.schedule = Schedule(seed)
        self.replies = Replies()
        self.capacity = Capacity()
        self.detours = Detours()
        self.runaways = RunawayWatch()
        # Replies from upstream that a fault then damaged, kept for the retry.
        self.held: dict[Hashable, tuple[Response, Source]] = {}
        # Kept here because applications and SDKs swallow what a transport raises.
        self.errors: list[BaseException] = []
        # Each host:port of our own servers, to which a request must really be sent.
        self.listening: set[str] = set()
        # Told of each request before its fault is chosen, so that a sweep can aim one at it.
        self.on_request: Callable[[Request], None] | None = None
        self._runaway: Runaway | None = None
        self._attempts_since_runaway = 0

    def note_error(self, error: BaseException) -> None:
        if not any(error is known for known in self.errors):
            self.errors.append(error)

    def refuse(self, message: str) -> NoReturn:
        refuse_leftover()  # which is no fault of this test
        error = HarnessError(message)
        self.note_error(error)
        raise error

    def keep_real_time(self) -> None:
        """Ends simulated time, which another process cannot share."""
        with self.lock:
            if isinstance(self.clock, SimulatedClock):
                self.clock = self.journal.clock = self.clock.hand_over()

    def record(self) -> Record:
        with self.lock:
            return Record(
                attempts=tuple(self.journal.attempts),
                calls=self.journal.calls(),
                tool_runs=tuple(self.journal.tool_runs),
                logs=tuple(self.journal.logs),
                loads=tuple(self.journal.loads),
                blocked_loops=tuple(self.journal.blocked_loops),
                now=self.clock.now,
                providers=self.hosts.providers,
                simulated=isinstance(self.clock, SimulatedClock),
            )

    def open(
        self,
        request: Request,
        *,
        timeouts: RequestTimeouts = RequestTimeouts(),  # noqa: B008
        sdk_retry: int = 0,
        key_digest: int = 0,
        bypassed_transport: str | None = None,
        sender: object | None = None,
    ) -> Exchange:
        """Begins an attempt. The front end then plays the exchange, and closes it."""
        self.admit_caller()
        occasion = Occasion(
            lambda target: target.matches(request), partial(_wire.why_inapplicable, request)
        )
        journal, frame = self.journal, application_frame()
        with self.lock:
            now = self.clock.now
            if self.on_request:
                self.on_request(request)
            entry = self.take_fault(occasion)
            fault = entry.fault if entry and entry.fault.kind != "ok" else None
            admission = UNLIMITED
            if not self._runaway:
                admission = self.capacity.admit(request, now, is_scripted=entry is not None)
            call = journal.call_behind(request)
            number = len(journal.attempts) + 1
            attempt = Attempt(
                number=number,
                request=request,
                fault=fault,
                started=now,
                timeouts=timeouts,
                sdk_retry=sdk_retry,
                key_digest=key_digest,
                call=call.number if call else None,
                actor=journal.actor(sender),
                invocation=0 if call else self.invocations.behind(frame),
                site=site_of(frame),
                start_order=journal.next_order(),
                stamp=stamp_for(number, request, fault.kind if fault else None),
                bypassed_transport=bypassed_transport,
                served=sender is not None,
            )
            journal.attempts.append(attempt)
            if call:
                call.attempts.append(number)
            if fault or admission.refusal:
                self.detours.interrupt(request, attempt.call)
        # A failure that we did not inject, such as a recorded one, may repeat for ever too.
        ends_at = entry.ends_at if entry and fault else math.inf
        if admission.refusal and admission.refusal.fault:
            wait = admission.refusal.fault.retry_after
            ends_at = now + wait if wait else math.inf
        return Exchange(self, attempt, admission, ends_at)

    def admit_caller(self) -> None:
        self.clock.check_caller()
        if self._runaway:
            self._stop_runaway()

    def take_fault(self, occasion: Occasion) -> Entry | None:
        try:
            return None if self._runaway else self.schedule.take(occasion, self.clock.now)
        except HarnessError as error:
            self.note_error(error)
            raise

    def watch_for_runaway(self, attempt: Attempt, fault_ends_at: float | None) -> None:
        if attempt.outcome == "ok":
            self.runaways.note_success(attempt)
        elif attempt.fault and (count := self.runaways.note_failure(attempt, fault_ends_at)):
            where = f"{attempt.provider}/{attempt.model}"
            self._declare_runaway(count, f"{attempt.fault!r} from {where}")

    def watch_tool_for_runaway(self, run: ToolRun, fault_ends_at: float | None) -> None:
        if count := self.runaways.note_tool_fault(run, fault_ends_at):
            self._declare_runaway(count, f"{run.fault!r} in the tool {run.name}")

    def _declare_runaway(self, count: int, last: str) -> None:
        if self._runaway is None:
            self._runaway = Runaway(
                f"Stopped an endless loop: {count} attempts in a row failed, the last with {last}. "
                "Limit the application's attempts or turns, or give the fault an end (times=, "
                "duration=)."
            )
            self.note_error(self._runaway)

    def _stop_runaway(self) -> None:
        self._attempts_since_runaway += 1
        self.clock.abort(str(self._runaway))
        if self._attempts_since_runaway > 2 * _CHANCES:
            self.clock.park()
        if not _CHANCES < self._attempts_since_runaway <= 2 * _CHANCES:
            raise Aborted(str(self._runaway))
