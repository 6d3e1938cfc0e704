"""Derives the facts that every rule and report shares from a history, and judges nothing."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from pytest_llmfault._analysis.attempts import (
    Moment,
    end_of,
    fault_met,
    is_trouble,
    retry_after_of,
    scope_of,
    start_of,
)
from pytest_llmfault._analysis.control import Control
from pytest_llmfault._analysis.identity import RequestIdentity
from pytest_llmfault._analysis.provenance import Provenance, Served
from pytest_llmfault._analysis.steps import Leg, Resend, Step, find_legs, find_steps
from pytest_llmfault._model.events import Attempt, Call, Event, Record
from pytest_llmfault._model.targets import Target

# Limits the search for a concurrent task that failed. A batch may lose thousands of requests.
_MOST_SIBLINGS = 8
P = ParamSpec("P")
T = TypeVar("T")


class Analysis:
    """Steps, waits and provenance, each worked out once, when first asked for."""

    def __init__(self, record: Record, answer: Callable[[Any], object] | None = None) -> None:
        self.record = record
        self.calls = {call.number: call for call in record.calls}
        # A gap of up to `instant` is no wait, and a wait may fall short by `tolerance`. In real
        # time both allow for the scheduler, as does `at_most`.
        self.instant = 1e-4 if record.simulated else 0.02
        self.tolerance = 1e-3 if record.simulated else 0.02
        self.all_attempts = record.all_attempts  # on models and services, whichever are judged
        self.control = Control(record)
        self.noise = self.control.noise
        self.identity = RequestIdentity(record, self.control)
        self._answer = answer
        self._derived: dict[Hashable, Any] = {}  # filled by `cached`

    @cached_property
    def services(self) -> "Analysis":
        """The same facts about the attempts on services, which no check on models sees."""
        record, control = self.record, self.record.control
        control = control and control.showing(control.service_attempts)
        shown = replace(record.showing(record.service_attempts), control=control)
        analysis = Analysis(shown, self._answer)
        analysis.all_attempts = self.all_attempts
        return analysis

    def failures_beside(self, call: Call[Any]) -> list[Attempt]:
        """The call's failures on services if models are judged, and the other way round."""
        return self._failures_beside.get(call.number, [])

    @cached_property
    def _failures_beside(self) -> dict[int | None, list[Attempt]]:
        found = defaultdict(list)
        for attempt in self.all_attempts:
            if attempt.number not in self.identity.conversations and fault_met(attempt):
                found[attempt.call].append(attempt)
        return found

    def at_most(self, seconds: float) -> float:
        """The longest that a wait of `seconds` may be seen to take."""
        return seconds + 1e-3 if self.record.simulated else seconds * 1.1 + 0.5

    def topic_of(self, attempt: Attempt) -> int:
        """A number shared by the attempts of one call that carry one conversation."""
        return self.identity.conversations[attempt.number]

    @cached_property
    def legs(self) -> list[Leg]:
        attempts, conversations = self.record.attempts, [*self.identity.conversations.values()]
        return find_legs(attempts, conversations, self.is_one_request, self.stands_in, self.instant)

    def is_one_request(self, earlier: Attempt, later: Attempt) -> bool | None:
        """Whether a healthy call has one request in the place of two like ones. None if unknown."""
        return self.identity.is_one_request(earlier, later)

    def legs_on(self, target: Target) -> list[Leg]:
        return [leg for leg in self.legs if target.matches(leg.first.request)]

    @cached_property
    def steps(self) -> list[Step]:
        return find_steps(self.legs, self.stands_in)

    def stands_in(self, later: Attempt, failed: Attempt) -> bool:
        return self.control.stands_in(later, failed, self.call_of(failed))

    @cached_property
    def healthy(self) -> "Analysis":
        """The analysis of the record that holds the control's calls."""
        return Analysis(self.control.record, self._answer) if self.control.is_exact else self

    def samples(self, call: Call[Any]) -> list[Served]:
        """The results of the control's calls of the same function, the most similar first."""
        return [self.healthy.provenance.served[one.number] for one in self.control.samples(call)]

    @cached_property
    def timed_resends(self) -> list[Resend]:
        """The retries whose wait is known, in order, those on services included."""
        legs = [*self.legs, *self.services.legs] if self.record.service_attempts else self.legs
        resends = (r for leg in legs for r in leg.resends if r.wait is not None)
        return sorted(resends, key=lambda resend: resend.attempt.number)

    @cached_property
    def waits(self) -> list[float]:
        """From each failed attempt's end to its retry's start, in the order of the retries."""
        return [resend.wait or 0.0 for resend in self.timed_resends]

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance(self.record, self._answer)

    def call_of(self, event: Event) -> Call[Any] | None:
        return None if event.call is None else self.calls.get(event.call)

    @cached_property
    def _next_in_call(self) -> dict[int, Attempt]:
        return _successors(self.record.attempts, scope_of)

    @cached_property
    def _next_in_conversation(self) -> dict[int, Attempt]:
        return _successors(self.record.attempts, self.topic_of)

    def next_in_call(self, attempt: Attempt) -> Attempt | None:
        return self._next_in_call.get(attempt.number)

    def next_in_conversation(self, attempt: Attempt) -> Attempt | None:
        return self._next_in_conversation.get(attempt.number)

    @cached_property
    def _model_requests_by_call(self) -> dict[int | None, list[Attempt]]:
        by_call = defaultdict(list)
        for attempt in self.record.attempts:
            by_call[attempt.call].append(attempt)
        return by_call

    def _sign_of_moving_on(self, event: Event) -> Attempt | None:
        """The application's next request. After a tool, that is its next request to a model."""
        if isinstance(event, Attempt):
            return self.next_in_call(event)
        requests = self._model_requests_by_call.get(event.call, [])
        index = bisect_right(requests, event.start_order, key=lambda sent: sent.start_order)
        return requests[index] if index < len(requests) else None

    def _sign_of_letting_go(self, event: Event) -> Attempt | None:
        """The request that would not have been sent while the application waited for `event`."""
        if isinstance(event, Attempt):
            return self.next_in_conversation(event)
        requests = self._model_requests_by_call.get(event.call, [])
        index = bisect_right(requests, event.started, key=lambda sent: sent.started)
        return requests[index] if index < len(requests) else None

    def moved_on(self, event: Event) -> Moment:
        """When the application was next seen after `event` ended: a request, or a return."""
        end, call, later = end_of(event), self.call_of(event), self._sign_of_moving_on(event)
        if later and later.start_order > end.order:
            return start_of(later)
        return max(end, end_of(call)) if call else end

    def let_go(self, event: Event) -> Moment:
        """When the application stopped waiting for `event`, which may go on in a thread."""
        moments = [end_of(event), max(start_of(event), end_of(self.call_of(event)))]
        later = self._sign_of_letting_go(event)
        if later and later.started > event.started:
            moments.append(start_of(later))
        return min(moments)

    def may_have_queued(self, attempt: Attempt) -> bool:
        """Whether the attempt began just as a semaphore or a shared pause may have freed it."""
        index = bisect_left(self._releases, attempt.started - self.tolerance)
        return any(at <= attempt.started for at in self._releases[index : index + 1])

    @cached_property
    def _releases(self) -> list[float]:
        """The times at which a slow request ended or a Retry-After ran out, in order."""
        attempts = self.record.attempts
        ends = [a.ended for a in attempts if a.ended is not None and a.ended > a.started]
        pauses = [end_of(a).time + told for a in attempts if (told := retry_after_of(a))]
        return sorted(time - self.instant for time in (*ends, *pauses))

    @cached_property
    def first_trouble(self) -> float:
        """The order at which the first fault fired."""
        events: tuple[Event, ...] = (*self.all_attempts, *self.record.tool_runs)
        troubled = (e.start_order for e in events if e.fault is not None or e.outcome != "ok")
        return min(troubled, default=float("inf"))

    @cached_property
    def troubles(self) -> list[Event]:
        """The requests and tool runs with which something went wrong, in order."""
        events: tuple[Event, ...] = (*self.all_attempts, *self.record.tool_runs)
        return sorted(filter(is_trouble, events), key=lambda event: event.start_order)

    def trouble_before(self, order: float) -> Event | None:
        index = bisect_left(self.troubles, order, key=lambda event: event.start_order)
        return self.troubles[index - 1] if index else None

    def was_interrupted(self, leg: Leg) -> bool:
        """Whether something other than the application's policy may have ended `leg`."""
        last, call = leg.last, self.call_of(leg.last)
        if self.let_go(last) < end_of(last) or last.outcome == "pending":
            return True
        if call is None:
            return last.call is not None  # its call is still running
        if call.departure:
            return True
        if call.raised is None:
            return False
        # One task's exception ends its siblings, in the middle of their waits.
        lost = self._lost_legs.get(call.number, [])
        return not call.raised.is_a(Exception) or any(
            other.conversation != leg.conversation and other.last.actor != last.actor
            for other in lost[:_MOST_SIBLINGS]
        )

    @cached_property
    def _lost_legs(self) -> dict[int | None, list[Leg]]:
        lost = defaultdict(list)
        for step in self.steps:
            if step.legs[-1].last.outcome == "failed":
                lost[step.legs[-1].last.call].append(step.legs[-1])
        return lost

    def lost_race(self, leg: Leg) -> bool:
        """Whether another target, asked at the same instant by another task, answered."""
        winner = self._winners.get(leg.conversation)
        return (
            winner is not None
            and winner.first.actor != leg.first.actor
            and abs(winner.first.started - leg.first.started) <= self.instant
        )

    def was_overtaken(self, leg: Leg) -> bool:
        """Whether the chain was retried as a whole, and an earlier target then answered."""
        winner = self._winners.get(leg.conversation)
        return winner is not None and (
            winner.first.number < leg.last.number < winner.last.number
            and winner.last.actor == leg.last.actor
            and winner.destination != leg.destination
        )

    @cached_property
    def _winners(self) -> dict[int, Leg]:
        return {leg.conversation: leg for leg in self.legs if leg.last.outcome == "ok"}


def cached(derive: Callable[Concatenate[Analysis, P], T]) -> Callable[Concatenate[Analysis, P], T]:
    """Makes a function of an analysis run once for that analysis and its other arguments."""

    def look_up(analysis: Analysis, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = derive, args, *kwargs.items()
        if key not in analysis._derived:
            analysis._derived[key] = derive(analysis, *args, **kwargs)
        return cast(T, analysis._derived[key])

    return look_up


def _successors(
    attempts: Iterable[Attempt], key: Callable[[Attempt], Hashable]
) -> dict[int, Attempt]:
    """Maps each attempt's number to the next attempt that has the same key."""
    groups = defaultdict(list)
    for attempt in attempts:
        groups[key(attempt)].append(attempt)
    return {first.number: then for group in groups.values() for first, then in pairwise(group)}
