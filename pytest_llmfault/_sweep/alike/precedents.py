"""Keeps what each faulted run has shown, and finds one that can stand for a run yet to be made."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_llmfault import _wire
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._provider.source_facts import parsed_module
from pytest_llmfault._sweep.alike.footprints import Footprint
from pytest_llmfault._sweep.alike.readings import ValueRead, agree, read_by_callers, read_by_lines
from pytest_llmfault._sweep.alike.situations import Place, Situation
from pytest_llmfault._sweep.alike.statements import is_inside_try
from pytest_llmfault._sweep.alike.unwinding import clauses_if_only_unwinding
from pytest_llmfault._sweep.reruns import Rerun, RerunnableTest
from pytest_llmfault._sweep.results import Rating


@dataclass(frozen=True, kw_only=True)
class Shown:
    """What one run has shown, to stand in the place of another."""

    test: str
    rating: Rating
    trial: Trial | None  # It is kept only if it has findings.


class _Course(NamedTuple):
    """How a run went on from its fault."""

    lines: Hashable  # of the application
    requests: Hashable


# The SDK's own retry got the healthy reply, and the application was none the wiser.
_ABSORBED = _Course("absorbed", ())


class _Unwinding(NamedTuple):
    """All that matters about a run in which the application only cleaned up after an exception."""

    clauses: frozenset[Place]
    readings: frozenset[ValueRead]


@dataclass(frozen=True, kw_only=True)
class _MadeRun:
    """A run that was made, with what it takes for another to go the same way."""

    shown: Shown
    course: _Course
    seconds: float  # simulated, from the fault to the end of the last request
    # All that was read after the fault. None if the run depends on more than that.
    read_by_all: frozenset[ValueRead] | None
    # The application's part of that. None if a probe cannot vouch for the test's part.
    read_by_application: frozenset[ValueRead] | None
    unwinding: _Unwinding | None
    has_returned: bool  # The application went on with a result, which its callers then used.


class SweptRequest:
    """One request of one test's healthy run, and the runs that have struck it."""

    def __init__(
        self,
        test: RerunnableTest,
        control: Rerun,
        number: int,
        situation: Situation,
        excused: Hashable,
    ) -> None:
        self.situation = situation
        self.runs: dict[Fault, _MadeRun] = {}
        self._number = number
        attempts = control.record.attempts
        attempt = attempts[number - 1]
        self._planned = [_destination(each) for each in attempts[number - 1 :]]
        self.calls_application_later = control.last_entry > attempt.start_order
        callers = situation.callers
        # A test's own handler may call the application for one error and not for another.
        handlers = (
            each.place
            for each in callers
            if each.is_the_tests
            and is_inside_try(parsed_module(each.place.code.co_filename), each.place.line)
        )
        # Requests are compared only if they agree on this.
        self.sender: Hashable = (
            (attempt.site, _form(attempt), situation.library_settings, situation.environment),
            (bool(control.record.calls), control.application_is_async, excused, *handlers),
        )
        self.stage = [each.place for each in callers if not each.is_the_tests]
        replies = hash(repr([*map(_reply, attempts[number - 1 :]), *_results(control)]))
        # This is equal for the same request in two cases of a parametrized test.
        self.case: Hashable = (
            (test.family or test.name, number, replies, tuple(each.place for each in callers)),
            (situation.library_arguments, *map(_destination, attempts)),
        )

    def note(self, faults: Sequence[Fault], rerun: Rerun, shown: Shown) -> None:
        """Takes in a run that was made and judged. It is the run of each of the `faults`."""
        footprint, situation = rerun.footprint, self.situation
        if footprint is None:
            return
        struck, *later = rerun.record.attempts[self._number - 1 :]
        of_the_test = footprint.of_the_test
        lines = footprint.in_earlier_calls - of_the_test, footprint.in_later_calls
        callers = [each for each in situation.callers if not each.is_the_tests]
        # An exception leaves the callers' lines unfinished, unless it comes from the sender's own.
        continued = callers if footprint.has_returned else callers[:1]
        by_application = frozenset((*read_by_lines(*lines, situation), *read_by_callers(continued)))
        by_all = by_application.union(
            read_by_lines(of_the_test, (), situation), read_by_callers(situation.callers)
        )
        sent = tuple((_destination(each), each.outcome) for each in later)
        course = _Course(lines, (sent, repr([_reply(each) for each in later if each.source])))
        is_damaged = _wire.needs_reply(struck.request, faults[0])
        can_be_probed = rerun.last_entry < struck.start_order and not is_damaged
        has_returned = footprint.has_returned
        unwinding = _unwinding_in(footprint, situation) if can_be_probed else None
        if footprint.is_silent_until_next_request and self._is_absorbed(rerun, later):
            course, by_application, unwinding = _ABSORBED, frozenset(), None
            can_be_probed, has_returned = True, False
        elif not footprint.is_whole:
            return
        # Another case's mock may have an answer to a request that no healthy run sends.
        answered = [_destination(each) for each in later if each.fault is None]
        is_as_planned = all(answered.count(each) <= self._planned.count(each) for each in answered)
        run = _MadeRun(
            shown=shown,
            course=course,
            seconds=max(each.ended or 0 for each in (struck, *later)) - struck.started,
            read_by_all=by_all if is_as_planned and footprint.is_whole else None,
            read_by_application=by_application if can_be_probed else None,
            unwinding=unwinding,
            has_returned=has_returned,
        )
        self.runs.update(dict.fromkeys(faults, run))

    def _is_absorbed(self, rerun: Rerun, later: Sequence[Attempt]) -> bool:
        return (
            rerun.passed
            and [_destination(each) for each in later] == self._planned
            and later[0].sdk_retry > 0
            and all(each.outcome == "ok" for each in later)
        )


def _unwinding_in(footprint: Footprint, situation: Situation) -> _Unwinding | None:
    if (clauses := clauses_if_only_unwinding(footprint)) is None:
        return None
    earlier, later = clauses & footprint.in_earlier_calls, clauses & footprint.in_later_calls
    return _Unwinding(frozenset(clauses), frozenset(read_by_lines(earlier, later, situation)))


class _Comparison:
    """Tells which of an earlier request's runs stand for those of the request in hand."""

    def __init__(self, earlier: SweptRequest, present: SweptRequest) -> None:
        self.earlier, self._present = earlier, present
        self._has_same_case = earlier.case == present.case
        self._agreed: dict[ValueRead, bool] = {}

    def stand_in(self, fault: Fault) -> Shown | None:
        run = self.earlier.runs.get(fault)
        if run and (self._is_same_case(run) or self._is_probed(run)):
            return run.shown
        return None

    def _is_same_case(self, run: _MadeRun) -> bool:
        """The same test function gets the same replies, and nothing that the run read differs."""
        return self._has_same_case and self._agrees_on(run.read_by_all)

    def _is_probed(self, run: _MadeRun) -> bool:
        """A fault that fared like this one before has been run here too, and is its probe."""
        earlier, present = self.earlier, self._present
        # Which line a finding blames may depend on the callers.
        if (run.has_returned or run.shown.trial) and earlier.stage != present.stage:
            return False
        if run.has_returned and present.calls_application_later:
            return False
        if run.read_by_application is None:
            return False
        # The application may look at the clock, so a probe must have been at least as slow.
        probes = list(self._probes(run))
        same_lines = [seconds for seconds, probe in probes if probe.course == run.course]
        is_outlasted = any(seconds >= run.seconds for seconds in same_lines)
        if is_outlasted and self._agrees_on(run.read_by_application):
            return True
        if not (run.unwinding and self._agrees_on(run.unwinding.readings)):
            return False
        # Here the two may differ in a time limit too. So the run must lie between two probes.
        spans: dict[_Course, list[float]] = defaultdict(list)
        for seconds, probe in probes:
            if probe.unwinding and probe.unwinding.clauses == run.unwinding.clauses:
                spans[probe.course].append(seconds)
        return any(min(span) <= run.seconds <= max(span) for span in spans.values())

    def _probes(self, run: _MadeRun) -> Iterator[tuple[float, _MadeRun]]:
        """The present runs of faults that took this run's course before, with their times then."""
        for fault, probe in self._present.runs.items():
            before = self.earlier.runs.get(fault)
            if (
                before
                and before.course == run.course
                and probe.read_by_application is not None
                and probe.course.requests == run.course.requests
                and _bugs(before) == _bugs(probe)
            ):
                yield before.seconds, probe

    def _agrees_on(self, readings: frozenset[ValueRead] | None) -> bool:
        return readings is not None and all(map(self._agrees, readings))

    def _agrees(self, reading: ValueRead) -> bool:
        if reading not in self._agreed:
            situations = self.earlier.situation, self._present.situation
            self._agreed[reading] = agree(reading, *situations)
        return self._agreed[reading]


class Precedents:
    """The requests that this process has swept."""

    def __init__(self) -> None:
        self._by_sender: dict[Hashable, list[SweptRequest]] = defaultdict(list)

    def add(self, request: SweptRequest) -> None:
        if request.runs:
            self._by_sender[request.sender].append(request)

    def remove(self, request: SweptRequest) -> None:
        if request in self._by_sender[request.sender]:
            self._by_sender[request.sender].remove(request)

    def of(self, request: SweptRequest) -> "StandIns":
        return StandIns([_Comparison(each, request) for each in self._by_sender[request.sender]])


@dataclass(frozen=True)
class StandIns:
    """The earlier runs that may stand for those of one request."""

    _comparisons: Sequence[_Comparison]

    def find(self, fault: Fault) -> Shown | None:
        return next(filter(None, (each.stand_in(fault) for each in self._comparisons)), None)

    def probe_order(self, fault: Fault) -> tuple[bool, float]:
        """Sorts first the slowest and the quickest fault of each course, which are its probes."""
        requests = [each.earlier for each in self._comparisons if fault in each.earlier.runs]
        if not requests:
            return False, 0
        run = requests[0].runs[fault]
        seconds = [each.seconds for each in requests[0].runs.values() if each.course == run.course]
        return min(seconds) < run.seconds < max(seconds), -run.seconds


def _bugs(run: _MadeRun) -> set[Hashable]:
    return set(run.shown.trial.bugs) if run.shown.trial else set()


def _destination(attempt: Attempt) -> Hashable:
    return attempt.site, attempt.provider, attempt.model


def _form(attempt: Attempt) -> Hashable:
    return attempt.provider, attempt.host, attempt.api, attempt.stream, attempt.timeouts


def _reply(attempt: Attempt) -> object:
    """What a request got, and what else decides how a fault damages that."""
    request, reply = attempt.request, attempt.reply
    shape = request.tools, request.required_tools, request.schema, attempt.source
    if reply is None:
        return shape
    if attempt.source in ("synthetic", "off-cassette"):  # Its words are markers.
        return shape, [call.name for call in reply.tool_calls]
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return shape, reply.parts, calls, reply.finish, reply.model, reply.usage, reply.opaque


def _results(control: Rerun) -> Iterator[object]:
    """The shape of each healthy result, with which the rules compare a faulted one."""
    for call in control.with_traced_calls().calls:
        yield [(leaf.path, type(leaf.value)) for leaf in call.snapshot.leaves]
