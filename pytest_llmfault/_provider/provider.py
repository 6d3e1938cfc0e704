"""The state of one run that every front end shares."""

import math
import threading
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from pytest_llmfault import _wire
from pytest_llmfault._clock import Aborted, Clock, RealClock, SimulatedClock
from pytest_llmfault._model.errors import HarnessError, Runaway
from pytest_llmfault._model.events import Attempt, Record, RequestTimeouts, Source
from pytest_llmfault._model.markers import stamp_for
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.responses import Response
from pytest_llmfault._provider.detours import Detours
from pytest_llmfault._provider.exchange import Exchange
from pytest_llmfault._provider.journal import Journal
from pytest_llmfault._provider.replies import Replies
from pytest_llmfault._provider.runaway import RunawayWatch
from pytest_llmfault._provider.schedule import Entry, Occasion, Schedule
from pytest_llmfault._provider.sites import application_site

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
        self.schedule = Schedule(seed)
        self.replies = Replies()
        self.detours = Detours()
        self.runaways = RunawayWatch()
        # Replies from upstream that a fault then damaged, kept for the retry.
        self.held: dict[Hashable, tuple[Response, Source]] = {}
        # Kept here because applications and SDKs swallow what a transport raises.
        self.errors: list[BaseException] = []
        self._runaway: Runaway | None = None
        self._attempts_since_runaway = 0

    def note_error(self, error: BaseException) -> None:
        if not any(error is known for known in self.errors):
            self.errors.append(error)

    def refuse(self, message: str) -> NoReturn:
        error = HarnessError(message)
        self.note_error(error)
        raise error

    def record(self) -> Record:
        with self.lock:
            return Record(
                attempts=tuple(self.journal.attempts),
                calls=self.journal.calls(),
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
        bypassed_transport: str | None = None,
    ) -> Exchange:
        """Begins an attempt. The front end then plays the exchange, and closes it."""
        self.clock.check_caller()
        if self._runaway:
            self._stop_runaway()
        journal = self.journal
        with self.lock:
            now = self.clock.now
            entry = None if self._runaway else self._take_fault(request, now)
            fault = entry.fault if entry and entry.fault.kind != "ok" else None
            call = journal.call_behind(request)
            number = len(journal.attempts) + 1
            attempt = Attempt(
                number=number,
                request=request,
                fault=fault,
                started=now,
                timeouts=timeouts,
                sdk_retry=sdk_retry,
                call=call.number if call else None,
                actor=journal.actor(),
                site=application_site(),
                start_order=journal.next_order(),
                stamp=stamp_for(number, request, fault.kind if fault else None),
                bypassed_transport=bypassed_transport,
            )
            journal.attempts.append(attempt)
            if call:
                call.attempts.append(number)
            if fault:
                self.detours.interrupt(request, attempt.call)
        # A failure that we did not inject, such as a recorded one, may repeat for ever too.
        return Exchange(self, attempt, entry.ends_at if entry and fault else math.inf)

    def _take_fault(self, request: Request, now: float) -> Entry | None:
        occasion = Occasion(
            lambda target: target.matches(request), partial(_wire.why_inapplicable, request)
        )
        try:
            return self.schedule.take(occasion, now)
        except HarnessError as error:
            self.note_error(error)
            raise

    def watch_for_runaway(self, attempt: Attempt, fault_ends_at: float | None) -> None:
        if attempt.outcome == "ok":
            self.runaways.note_success(attempt)
        elif attempt.fault and (count := self.runaways.note_failure(attempt, fault_ends_at)):
            self.declare_runaway(
                f"Stopped an endless loop: {count} attempts in a row failed, the last with "
                f"{attempt.fault!r} from {attempt.provider}/{attempt.model}. Limit the "
                "application's attempts or turns, or give the fault an end (times=, duration=)."
            )

    def declare_runaway(self, message: str) -> None:
        if self._runaway is None:
            self._runaway = Runaway(message)
            self.note_error(self._runaway)

    def _stop_runaway(self) -> None:
        self._attempts_since_runaway += 1
        self.clock.abort(str(self._runaway))
        if self._attempts_since_runaway > 2 * _CHANCES:
            self.clock.park()
        if not _CHANCES < self._attempts_since_runaway <= 2 * _CHANCES:
            raise Aborted(str(self._runaway))
