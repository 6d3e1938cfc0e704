"""The traffic as a circuit breaker sees it: requests passed, requests refused, and outcomes."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import (
    Destination,
    Moment,
    destination_of,
    end_of,
    fault_met,
    start_of,
)
from pytest_llmfault._checks.analysis.steps import Leg
from pytest_llmfault._checks.spec import triggers
from pytest_llmfault._model.events import Attempt, Call
from pytest_llmfault._model.targets import Target

Counts = Literal["steps", "sdk_calls", "attempts"]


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
    overlapped: bool  # an outcome on the target came while it may have been deciding


@dataclass(frozen=True, slots=True)
class Settled:
    at: Moment
    latest: Moment  # by when the breaker must have heard of it
    attempt: Attempt
    verdict: Literal["success", "failure", "either"]
    was_passed: bool

    @property
    def by_caller(self) -> bool:
        fault = fault_met(self.attempt)
        if fault is None or self.verdict != "either" or fault.resend != "wrong":
            return False
        return fault.severity == "degraded" or fault.kind == "bad_request"


Event = Passed | Refused | Settled


def find_events(
    analysis: Analysis, target: Target, counts: Counts, on: Iterable[str] | None
) -> list[Event]:
    events: list[Event] = []
    for leg in analysis.legs:
        if target.matches(leg.first.request):
            events += _traffic(analysis, leg, counts, on)
    settled = sorted((e.at.order, e.latest.order) for e in events if isinstance(e, Settled))
    orders = [order for order, _ in settled]
    heard_by = list(accumulate((latest for _, latest in settled), max, initial=-1.0))
    for since, until, call, instead in _refusals(analysis, target):
        overlapped = heard_by[bisect_left(orders, until)] > since.order
        events.append(Refused(since, call, instead, overlapped))
    return sorted(events, key=lambda event: event.at.order)


def _units(leg: Leg, counts: Counts) -> Iterator[list[Attempt]]:
    """The runs of attempts that the breaker takes for one request."""
    unit = [leg.first]
    for resend in leg.resends:
        if counts == "steps":
            # A loop that asks again after a bad reply may lie outside the breaker.
            same = resend.by_sdk or (resend.failed.status != 200 and not leg.maybe_several)
        else:
            same = resend.by_sdk and counts == "sdk_calls"
        if not same:
            yield unit
            unit = []
        unit.append(resend.attempt)
    yield unit


def _traffic(
    analysis: Analysis, leg: Leg, counts: Counts, on: Iterable[str] | None
) -> Iterator[Event]:
    unsure = counts == "steps" and leg.maybe_longer
    for unit in _units(leg, counts):
        first, last = unit[0], unit[-1]
        call = analysis.call_of(first)
        in_background = call is not None and call.end_order < first.start_order
        was_passed = not (unsure or in_background or (counts == "steps" and first is not leg.first))
        if was_passed:
            is_first = call is not None and call.attempts[0].number == first.number
            asked = call.start_order if call and is_first else first.start_order
            yield Passed(start_of(first), first, asked)

        end, let_go = end_of(last), analysis.let_go(last)
        if let_go < end:
            # Left running in a thread: the breaker may hear of it now, or when it does end.
            yield Settled(
                Moment(let_go.order - 0.5, let_go.time), let_go, last, "either", was_passed
            )
            was_passed = False
        if last.ended is None:
            continue
        verdict: Literal["success", "failure", "either"] = "either"
        if let_go == end and not in_background:
            if last.outcome == "ok":
                verdict = "success"
            elif last.outcome == "failed" and triggers(on, last) and not unsure:
                verdict = "failure"
        heard = analysis.moved_on(last)
        # The next request of the same call comes after the breaker has heard.
        latest = Moment(max(end.order, heard.order - 0.5), heard.time)
        yield Settled(end, latest, last, verdict, was_passed)


def neighbours(analysis: Analysis, target: Target) -> tuple[set[Destination], set[Destination]]:
    """The destinations that steps are seen to try before `target`, and those tried after it."""
    before: set[Destination] = set()
    after: set[Destination] = set()
    for step in analysis.steps:
        ours = [target.matches(leg.first.request) for leg in step.legs]
        if any(ours):
            for position, leg in enumerate(step.legs):
                if not ours[position]:
                    (before if position < ours.index(True) else after).add(leg.destination)
    return before, after - before


def _way(attempt: Attempt) -> Hashable:
    fault = fault_met(attempt)
    return destination_of(attempt), fault and (fault.kind, attempt.status)


def _leads_on(attempt: Attempt, ways: set[Hashable]) -> bool:
    """Whether this failure calls for a fallback, or has been seen to lead to the target."""
    return attempt.outcome == "failed" and (triggers(None, attempt) or _way(attempt) in ways)


def _refusals(
    analysis: Analysis, target: Target
) -> Iterator[tuple[Moment, float, Call[Any] | None, Attempt | None]]:
    """Each with the span in which the breaker was asked."""
    before, after = neighbours(analysis, target)
    ways = {
        _way(earlier.last)
        for step in analysis.steps
        for earlier, leg in pairwise(step.legs)
        if target.matches(leg.first.request)
    }
    reach = {
        call.name
        for call in analysis.record.calls
        if any(target.matches(attempt.request) for attempt in call.attempts)
    }
    for call in analysis.record.calls:
        if call.name not in reach or any(target.matches(a.request) for a in call.attempts):
            continue
        earlier = [a for a in call.attempts if destination_of(a) in before]
        instead = next((a for a in call.attempts if destination_of(a) not in before), None)
        if earlier and not _leads_on(earlier[-1], ways):
            continue  # the call never got as far as the target
        if instead and destination_of(instead) not in after and instead.outcome != "ok":
            continue
        if instead and "embed" in instead.api and destination_of(instead) not in after:
            continue  # the look-up of a cache of similar prompts
        if not call.attempts and not analysis.provenance.is_new(call):
            continue
        since = end_of(earlier[-1]) if earlier else Moment(call.start_order, call.started)
        until = start_of(instead) if instead else Moment(call.end_order, call.ended)
        if since < until:
            yield since, until.order, call, instead
    for step in analysis.steps:
        leg = step.legs[0]
        if leg.first.call is None and leg.destination in after and not leg.maybe_longer:
            yield start_of(leg.first), leg.first.start_order, None, leg.first
