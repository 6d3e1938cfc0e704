"""The traffic as a circuit breaker sees it: requests passed, requests refused, and outcomes."""

import glob
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.attempts import (
    NEVER,
    Destination,
    Moment,
    destination_of,
    end_of,
    fault_met,
    start_of,
    triggers,
)
from pytest_llmfault._analysis.results import is_interruption, was_cut_short
from pytest_llmfault._analysis.steps import RetrySequence
from pytest_llmfault._model.events import Attempt, Call
from pytest_llmfault._model.faults import has_trait
from pytest_llmfault._model.targets import Target

Counts = Literal["steps", "sdk_calls", "attempts"]
# How a breaker must count an outcome. With "either", a correct one may also ignore it.
Tally = Literal["success", "failure", "either"]


@dataclass(frozen=True, slots=True)
class Passed:
    at: Moment
    attempt: Attempt
    asked_since: float  # the earliest order at which the breaker may have been asked


@dataclass(frozen=True, slots=True)
class Refused:
    """A new prompt that would have gone to the target, and did not."""

    at: Moment
    call: Call[Any] | None
    instead: Attempt | None  # the request to another target
    overlapped: bool  # the breaker may have had a request out at some time while it was deciding


@dataclass(frozen=True, slots=True)
class Settled:
    at: Moment
    latest: Moment  # the breaker has heard of the outcome by then
    attempt: Attempt
    tally: Tally
    first: Attempt  # The outcome is that of the request that began with this attempt.
    asked_since: float

    @property
    def by_caller(self) -> bool:
        fault = fault_met(self.attempt)
        if fault is None or self.tally != "either" or fault.resend != "wrong":
            return False
        return fault.severity == "degraded" or has_trait(fault, "blames_caller")


BreakerEvent = Passed | Refused | Settled


def find_events(
    analysis: Analysis, target: Target, counts: Counts, on: Iterable[str] | None
) -> list[BreakerEvent]:
    sequences = analysis.sequences_on(target)
    openers: dict[int | None, Attempt] = {}  # each call's first request to the target
    for sequence in sorted(sequences, key=lambda sequence: sequence.first.number):
        openers.setdefault(sequence.first.call, sequence.first)
    events = [
        e for sequence in sequences for e in _traffic(analysis, sequence, counts, on, openers)
    ]
    spans = sorted(_spans(events))
    starts = [since for since, _ in spans]
    out_until = list(accumulate((until for _, until in spans), max, initial=-1.0))
    for since, until, call, instead in _refusals(analysis, target):
        overlapped = out_until[bisect_left(starts, until)] > since.order
        events.append(Refused(since, call, instead, overlapped))
    return sorted(events, key=lambda event: event.at.order)


def _spans(events: list[BreakerEvent]) -> Iterator[tuple[float, float]]:
    """The orders between which the breaker may have been waiting for each outcome."""
    heard: dict[int, float] = {}
    for event in events:
        if isinstance(event, Settled):
            heard.setdefault(event.first.number, event.latest.order)
            yield event.at.order, event.latest.order
    for event in events:
        if isinstance(event, Passed):
            yield event.asked_since, heard.get(event.attempt.number, NEVER.order)


@cached
def _deadlines_taken(analysis: Analysis) -> dict[int | None, list[int]]:
    """For each call, the orders at which a handler met an error such as `asyncio.timeout`'s."""
    found: dict[int | None, list[int]] = {}
    for run in analysis.record.handlers:
        error = run.error
        if error and error.is_a(TimeoutError) and is_interruption(error.context):
            found.setdefault(run.call, []).append(run.order)
    return found


def was_cut_off(analysis: Analysis, call: Call[Any] | None, after: Attempt | None) -> bool:
    """Whether the call was aborted, or ran out of time before its next move after an attempt.

    The application may swallow its deadline, and then only its handler shows what happened.
    """
    if call is None:
        return False
    if was_cut_short(call):
        return True
    orders = _deadlines_taken(analysis).get(call.number, ())
    if after is None:
        return bool(orders)
    if not orders or after.timed_out:
        return False  # A request's own timeout is a failure that a breaker hears of.
    return any(end_of(after).order < order < analysis.moved_on(after).order for order in orders)


def _units(sequence: RetrySequence, counts: Counts) -> Iterator[list[Attempt]]:
    """The runs of attempts that the breaker takes for one request."""
    unit = [sequence.first]
    for resend in sequence.resends:
        if counts == "steps":
            # A loop that asks again after a bad reply may lie outside the breaker.
            same = resend.by_sdk or (resend.failed.status != 200 and not sequence.maybe_several)
        else:
            same = resend.by_sdk and counts == "sdk_calls"
        if not same:
            yield unit
            unit = []
        unit.append(resend.attempt)
    yield unit


def _traffic(
    analysis: Analysis,
    sequence: RetrySequence,
    counts: Counts,
    on: Iterable[str] | None,
    openers: dict[int | None, Attempt],
) -> Iterator[BreakerEvent]:
    unsure = counts == "steps" and sequence.maybe_longer
    for unit in _units(sequence, counts):
        first, last = unit[0], unit[-1]
        call = analysis.call_of(first)
        in_background = call is not None and call.end_order < first.start_order
        was_passed = not (
            unsure or in_background or (counts == "steps" and first is not sequence.first)
        )
        # A call may ask the breaker at its start, and then queue or do other work.
        is_opener = openers[first.call].number == first.number
        asked = call.start_order if call and is_opener else first.start_order
        if was_passed:
            yield Passed(start_of(first), first, asked)

        end, let_go = end_of(last), analysis.let_go(last)
        if let_go < end:
            # The request was left on a thread. The breaker may hear of it now, or when it ends.
            yield Settled(let_go.just_before(), let_go, last, "either", first, asked)
        if last.ended is None:
            continue
        tally: Tally = "either"
        # A call that is cancelled while it waits to retry never tells the breaker of its failure.
        is_untold = last is sequence.last and was_cut_off(analysis, call, after=last)
        if let_go == end and not in_background:
            if last.outcome == "ok":
                tally = "success"
            elif last.outcome == "failed" and triggers(on, last) and not (unsure or is_untold):
                tally = "failure"
        # The breaker hears of the outcome before the application's next move.
        heard = analysis.moved_on(last).just_before()
        latest = Moment(max(end.order, heard.order), heard.time)
        yield Settled(end, latest, last, tally, first, asked)


def neighbours(analysis: Analysis, target: Target) -> tuple[set[Destination], set[Destination]]:
    """The destinations that steps are seen to try before `target`, and those tried after it."""
    before: set[Destination] = set()
    after: set[Destination] = set()
    for step in analysis.all_steps:
        ours = [target.matches(sequence.first.request) for sequence in step.sequences]
        if any(ours):
            for position, sequence in enumerate(step.sequences):
                if not ours[position]:
                    (before if position < ours.index(True) else after).add(sequence.destination)
    return before, after - before


def _failure_kind(attempt: Attempt) -> Hashable:
    fault = fault_met(attempt)
    return destination_of(attempt), fault and (fault.kind, attempt.status)


def _leads_on(attempt: Attempt, known_to_lead: set[Hashable]) -> bool:
    """Whether this failure calls for a fallback, or has been seen to lead to the target."""
    return attempt.outcome == "failed" and (
        triggers(None, attempt) or _failure_kind(attempt) in known_to_lead
    )


def _was_diverted(analysis: Analysis, call: Call[Any], target: Target) -> bool:
    """Whether the failure of something that is no alternative to `target` may explain a skip."""
    if not target.is_service:
        return bool(analysis.service_failures(call)) and not call.attempts
    # A model's breaker may have ended the call, or its fallback may ask for other tools.
    earlier = (each for each in analysis.record.all_attempts if each.start_order < call.end_order)
    return any(fault_met(each) and not target.matches(each.request) for each in earlier) or any(
        run.fault for run in analysis.record.tool_runs if run.call == call.number
    )


def route_around(analysis: Analysis, call: Call[Any], targets: set[Target]) -> Sequence[Attempt]:
    """The requests that the control makes for this very call, if none goes to the targets."""
    same = analysis.control.counterpart(call)
    dependency = next(iter(targets)).dependency  # The targets are all models, or all services.
    attempts = analysis.control.record.attempts_of(same, dependency) if same else []
    return () if any(t.matches(a.request) for t in targets for a in attempts) else attempts


def _refusals(
    analysis: Analysis, target: Target
) -> Iterator[tuple[Moment, float, Call[Any] | None, Attempt | None]]:
    """Yields each refusal's span of time, its call, and the request that was sent instead."""
    before, after = neighbours(analysis, target)
    way = {Target(where.provider, glob.escape(where.model)) for where in before}
    known_to_lead = {
        _failure_kind(earlier.last)
        for step in analysis.all_steps
        for earlier, sequence in pairwise(step.sequences)
        if target.matches(sequence.first.request)
    }
    record = analysis.record
    sent_by = {call.number: record.attempts_of(call, target.dependency) for call in record.calls}
    callers = {
        call.name
        for call in record.calls
        if any(target.matches(attempt.request) for attempt in sent_by[call.number])
    }
    for call in record.calls:
        sent = sent_by[call.number]
        if call.name not in callers or any(target.matches(a.request) for a in sent):
            continue
        if _was_diverted(analysis, call, target) or route_around(analysis, call, {target, *way}):
            continue
        earlier = [a for a in sent if destination_of(a) in before]
        others = [a for a in sent if destination_of(a) not in before]
        fallbacks = [a for a in others if destination_of(a) in after]
        instead = next(iter(fallbacks or others), None)
        if not fallbacks and was_cut_off(analysis, call, after=earlier[-1] if earlier else None):
            continue  # the call may have been on its way to the target
        if earlier and not _leads_on(earlier[-1], known_to_lead):
            continue  # the call never got as far as the target
        if instead and destination_of(instead) not in after and instead.outcome != "ok":
            continue
        if instead and "embed" in instead.api and destination_of(instead) not in after:
            continue  # the embedding may be a look-up in a cache of similar prompts
        if not sent and not analysis.provenance.is_new(call):
            continue
        since = end_of(earlier[-1]) if earlier else start_of(call)
        # A request to a fallback may belong to an earlier stage, but the last one does not.
        until = start_of(fallbacks[-1]) if fallbacks else end_of(call)
        if since < until:
            yield since, until.order, call, instead
    for step in analysis.all_steps:
        sequence = step.sequences[0]
        if (
            sequence.first.call is None
            and sequence.destination in after
            and not sequence.maybe_longer
        ):
            yield start_of(sequence.first), sequence.first.start_order, None, sequence.first


Mode = Literal["open", "half-open", "closed"]


class BreakerChange(NamedTuple):
    at: float
    target: str
    state: Mode


@cached
def traffic_by_target(analysis: Analysis) -> dict[str, list[BreakerEvent]]:
    """The events that a breaker would have seen, for each model that ever failed."""
    troubled = sorted(
        {sequence.destination for sequence in analysis.sequences if sequence.last.outcome != "ok"}
    )
    targets = {str(where): Target(where.provider, glob.escape(where.model)) for where in troubled}
    return {name: find_events(analysis, target, "steps", None) for name, target in targets.items()}


def breaker_changes(analysis: Analysis) -> list[BreakerChange]:
    changes = [
        BreakerChange(at, target, state)
        for target, events in traffic_by_target(analysis).items()
        for at, state in _changes(events)
    ]
    return sorted(changes, key=lambda change: change.at)


def _changes(events: list[BreakerEvent]) -> Iterator[tuple[float, Mode]]:
    """Takes the breaker for open once a new prompt skips a target that has just failed."""
    state: Mode = "closed"
    failed_at: float | None = None
    for event in events:
        if isinstance(event, Refused):
            if state != "open" and failed_at is not None:
                state = "open"
                yield failed_at, state
        elif isinstance(event, Passed):
            if state == "open":
                state, failed_at = "half-open", None
                yield event.at.time, state
        elif event.tally != "success":
            failed_at = event.at.time
        else:
            failed_at = None
            if state != "closed":
                state = "closed"
                yield event.at.time, state
