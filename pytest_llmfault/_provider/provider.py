"""The state of one run that every front end shares."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from pytest_llmfault import _wire
from pytest_llmfault._clock import Aborted, Clock, RealClock, SimulatedClock, Stuck, refuse_leftover
from pytest_llmfault._model.errors import HarnessError, Runaway
from pytest_llmfault._model.events import Attempt, Halt, Record, RequestTimeouts, ToolRun
from pytest_llmfault._model.faults import has_trait
from pytest_llmfault._model.markers import stamp_for
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.services import SERVICE
from pytest_llmfault._provider.capacity import UNLIMITED, Capacity
from pytest_llmfault._provider.exchange import Exchange
from pytest_llmfault._provider.healthy import HealthyReplies
from pytest_llmfault._provider.journal import Journal
from pytest_llmfault._provider.model_names import models_named
from pytest_llmfault._provider.outside import Confinement, Outside
from pytest_llmfault._provider.runaway import RunawayWatch
from pytest_llmfault._provider.schedule import Candidate, Schedule, ScheduledFault
from pytest_llmfault._provider.service_exchange import ServiceExchange
from pytest_llmfault._provider.services import Services
from pytest_llmfault._provider.sites import Invocations, Sources
from pytest_llmfault._wire import services

if TYPE_CHECKING:
    from pytest_llmfault._cassette import Cassette

__tracebackhide__ = True

# If an endless loop swallows the exception that stops it, the exception is raised this many times.
# The loop then gets as many healthy replies, and after that its thread is parked.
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
        refuses_invalid: bool,
        tolerated_defects: Collection[str] = (),
        root: str | None,
        confinement: Confinement | None = None,
    ) -> None:
        self.hosts = hosts
        self.cassette = cassette
        self.upstream = upstream
        self.clock: Clock = RealClock()
        if virtual_time:
            self.clock = SimulatedClock(
                on_error=lambda message: self.note_error(HarnessError(message)),
                on_stuck=self._note_stuck,
                on_blocked_loop=lambda seconds: self.journal.note_blocked_loop(seconds),
            )
        self.sources = Sources(root)
        self.journal = Journal(self.clock, self.sources)
        self.lock = self.journal.lock
        self.invocations = Invocations()
        self.schedule = Schedule(seed)
        validator = _wire.Validator(
            hosts, self.journal.attempts, refuses_invalid, tolerated_defects
        )
        self.healthy = HealthyReplies(cassette, upstream, validator, self.lock)
        self.replies = self.healthy.given
        self.services = Services(cassette.path if cassette else None, self.sources)
        self.outside = Outside(confinement)
        self.capacity = Capacity()
        self.runaways = RunawayWatch()
        # Errors are kept here because applications and SDKs swallow what a transport raises.
        self.errors: list[BaseException] = []
        # A request to one of our own servers, each a host:port, must really be sent.
        self.listening: set[str] = set()
        # Called before a request's fault is chosen, so that the sweep can inject a fault into it.
        self.on_request: Callable[[Request], None] | None = None
        self._runaway: Runaway | None = None
        self.control: Record | None = None
        self._halt: Halt | None = None
        self._attempts_since_runaway = 0

    @property
    def may_go_live(self) -> bool:
        return self.upstream == "live" or bool(self.cassette and self.cassette.records)

    def models_named(self) -> set[str]:
        """The models that the application has asked so far, or that it names."""
        requests = [attempt.request for attempt in self.journal.attempts]
        asked = {each.model for each in requests if each.model and each.provider != SERVICE}
        return asked | models_named(self.sources)

    def note_error(self, error: BaseException) -> None:
        if not any(error is known for known in self.errors):
            self.errors.append(error)

    def _note_stuck(self, stuck: Stuck) -> None:
        stacks = tuple(self.sources.sites_in(stack.frames) for stack in stuck.stacks)
        self._halt = self._halt or Halt("stuck", self.journal.next_order(), stacks)
        self.note_error(HarnessError(str(stuck)))

    def refuse(self, message: str) -> NoReturn:
        refuse_leftover()  # An earlier test's thread is stopped without failing this test.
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
                events=self.journal.events(),
                services=tuple(self.services.declared),
                undeclared=tuple(self.services.undeclared.values()),
                reached_hosts=tuple(self.outside.reached),
                refused_hosts=tuple(self.outside.refused),
                unknown_hosts=tuple(self.outside.unknown),
                programs=tuple(self.outside.programs),
                given_keys=tuple(self.outside.given_keys),
                missed_keys=tuple(self.outside.missed_keys.items()),
                calls=self.journal.calls(),
                logs=tuple(self.journal.logs),
                handlers=tuple(self.journal.handlers),
                errors=tuple(self.journal.errors),
                lines=frozenset(self.journal.lines),
                loads=tuple(self.journal.loads),
                blocked_loops=tuple(self.journal.blocked_loops),
                outages=tuple(self.schedule.spans),
                halt=self._halt,
                control=self.control,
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
        is_service = request.provider == SERVICE
        candidate = Candidate(
            lambda target: target.matches(request),
            services.why_inapplicable if is_service else partial(_wire.why_inapplicable, request),
        )
        journal, frame = self.journal, self.sources.innermost_frame()
        with self.lock:
            now = self.clock.now
            if self.on_request and not is_service:
                self.on_request(request)
            entry = self.take_fault(candidate)
            fault = entry.fault if entry and not has_trait(entry.fault, "passes") else None
            admission = UNLIMITED
            if not self._runaway:
                admission = self.capacity.admit(request, now, is_scripted=entry is not None)
            call = journal.call_behind(request)
            number = len(journal.attempts) + 1
            path = self.sources.current_path_with_source()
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
                site=self.sources.site_of(frame),
                path=path,
                new_frames=len(path),
                start_order=journal.next_order(),
                stamp=stamp_for(number, request, fault.kind if fault else None),
                bypassed_transport=bypassed_transport,
                via_server=sender is not None,
            )
            journal.attempts.append(attempt)
            if call:
                call.attempts.append(number)
            if fault or admission.rejection:
                self.healthy.off_cassette.interrupt(request, attempt.call)
        # A failure that we did not inject, such as a recorded error, may repeat for ever too.
        ends_at = entry.ends_at if entry and fault else math.inf
        if admission.rejection and admission.rejection.fault:
            wait = admission.rejection.fault.retry_after
            ends_at = now + wait if wait else math.inf
        watch = partial(self._watch_for_runaway, fault_ends_at=ends_at)
        exchange = partial(ServiceExchange, self.services) if is_service else Exchange
        return exchange(
            attempt, admission, self.healthy, journal, on_error=self.note_error, on_settled=watch
        )

    def admit_caller(self) -> None:
        self.clock.check_caller()
        if self._runaway:
            self._stop_runaway()

    def take_fault(self, candidate: Candidate) -> ScheduledFault | None:
        try:
            return None if self._runaway else self.schedule.take(candidate, self.clock.now)
        except HarnessError as error:
            self.note_error(error)
            raise

    def _watch_for_runaway(self, attempt: Attempt, fault_ends_at: float | None) -> None:
        if attempt.outcome == "ok":
            if rounds := self.runaways.note_success(attempt):
                self._declare_runaway(f"{rounds} healthy replies each led to the same request")
        elif attempt.fault and (count := self.runaways.note_failure(attempt, fault_ends_at)):
            self._declare_runaway(_failures(count, f"{attempt.fault!r} from {attempt.target}"))

    def watch_tool_for_runaway(self, run: ToolRun, fault_ends_at: float | None) -> None:
        if count := self.runaways.note_tool_fault(run, fault_ends_at):
            self._declare_runaway(_failures(count, f"{run.fault!r} in {run.label}"))

    def _declare_runaway(self, evidence: str) -> None:
        if self._runaway is None:
            self._runaway = Runaway(
                f"Stopped an endless loop: {evidence}. Limit the application's attempts or turns, "
                "or give the fault an end (times=, duration=)."
            )
            self._halt = Halt("runaway", self.journal.next_order())
            self.note_error(self._runaway)

    def _stop_runaway(self) -> None:
        self._attempts_since_runaway += 1
        self.clock.abort(str(self._runaway))
        if self._attempts_since_runaway > 2 * _CHANCES:
            self.clock.park()
        if not _CHANCES < self._attempts_since_runaway <= 2 * _CHANCES:
            raise Aborted(str(self._runaway))


def _failures(count: int, last: str) -> str:
    return f"{count} attempts in a row failed, the last with {last}"
