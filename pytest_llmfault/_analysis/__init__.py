"""Derives the facts that every rule and report shares from a history, and judges nothing."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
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
from pytest_llmfault._analysis.provenance import Provenance, TracedResult
from pytest_llmfault._analysis.steps import Resend, RetrySequence, Step, find_sequences, find_steps
from pytest_llmfault._model.events import Attempt, Call, Event, Record
from pytest_llmfault._model.targets import Dependency, Target

# Limits the search for a concurrent task that failed. A batch may lose thousands of requests.
_MOST_SIBLINGS = 8
P = ParamSpec("P")
T = TypeVar("T")


class Analysis:
    """Steps, waits and provenance, each worked out once, when first asked for.

    Requests to models and to services are read in the same way, but neither follows up the other:
    a request to a service is never the retry, the fallback or the next request of one to a model.
    """

    def __init__(self, record: Record, answer: Callable[[Any], object] | None = None) -> None:
        self.record = record
        self.calls = {call.number: call for call in record.calls}
        # A gap of up to `instant` is no wait, and a wait may fall short by `tolerance`. In real
        # time both allow for the scheduler, as does `at_most`.
        self.instant = 1e-4 if record.simulated else 0.02
        self.tolerance = 1e-3 if record.simulated else 0.02
        self.control = Control(record)
        self.noise = self.control.noise
        self.identity = RequestIdentity(record, self.control)
        self._answer = answer
        self._derived: dict[Hashable, Any] = {}  # filled by `cached`

    def service_failures(self, call: Call[Any]) -> list[Attempt]:
        return list(filter(fault_met, self.record.attempts_of(call, "service")))

    def at_most(self, seconds: float) -> float:
        """The longest that a wait of `seconds` may be seen to take."""
        return seconds + 1e-3 if self.record.simulated else seconds * 1.1 + 0.5

    def conversation_number(self, attempt: Attempt) -> int:
        """A number shared by the attempts of one call that carry one conversation."""
        return self.identity.conversations[attempt.number]

    @cached_property
    def all_sequences(self) -> list[RetrySequence]:
        """Each request to a model or a service, with its retries."""
        attempts = self.record.all_attempts
        conversations = [self.conversation_number(attempt) for attempt in attempts]
        return find_sequences(
            attempts, conversations, self.is_one_request, self.may_replace, self.noise, self.instant
        )

    @cached_property
    def sequences(self) -> list[RetrySequence]:
        """Each request to a model, with its retries."""
        return [sequence for sequence in self.all_sequences if sequence.first.dependency == "model"]

    def is_one_request(self, earlier: Attempt, later: Attempt) -> bool | None:
        """Whether a healthy call has one request in the place of two like ones. None if unknown."""
        return self.identity.is_one_request(earlier, later)

    def sequences_on(self, target: Target) -> list[RetrySequence]:
        return [
            sequence for sequence in self.all_sequences if target.matches(sequence.first.request)
        ]

    @cached_property
    def all_steps(self) -> list[Step]:
        return find_steps(self.all_sequences, self.may_replace)

    @cached_property
    def steps(self) -> list[Step]:
        """The steps on models."""
        return [step for step in self.all_steps if step.sequences[0].first.dependency == "model"]

    def may_replace(self, later: Attempt, failed: Attempt) -> bool:
        return self.control.may_replace(later, failed, self.call_of(failed))

    @cached_property
    def healthy(self) -> "Analysis":
        """The analysis of the record that holds the control's calls."""
        return (
            self.control.record.derived(Analysis, self._answer) if self.control.is_exact else self
        )

    def samples(self, call: Call[Any]) -> list[TracedResult]:
        """The results of the control's calls of the same function, the most similar first."""
        return [self.healthy.provenance.by_call[one.number] for one in self.control.samples(call)]

    @cached_property
    def timed_resends(self) -> list[Resend]:
        """The retries whose wait is known, in order, those on services included."""
        resends = (
            r for sequence in self.all_sequences for r in sequence.resends if r.wait is not None
        )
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
        return _successors(self.record.all_attempts, lambda sent: (scope_of(sent), sent.dependency))

    @cached_property
    def _next_in_conversation(self) -> dict[int, Attempt]:
        return _successors(self.record.all_attempts, self.conversation_number)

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
        releases = self._releases.get(attempt.dependency, [])
        index = bisect_left(releases, attempt.started - self.tolerance)
        return index < len(releases) and releases[index] <= attempt.started

    @cached_property
    def _releases(self) -> dict[Dependency, list[float]]:
        """The times at which a slow request ended or a Retry-After ran out, in order."""
        releases = defaultdict(list)
        for attempt in self.record.all_attempts:
            if attempt.ended is not None and attempt.ended > attempt.started:
                releases[attempt.dependency].append(attempt.ended - self.instant)
            if pause := retry_after_of(attempt):
                releases[attempt.dependency].append(end_of(attempt).time + pause - self.instant)
        return {dependency: sorted(times) for dependency, times in releases.items()}

    @cached_property
    def first_trouble(self) -> float:
        """The order at which the first fault fired."""
        events = self.record.events
        troubled = (e.start_order for e in events if e.fault is not None or e.outcome != "ok")
        return min(troubled, default=float("inf"))

    @cached_property
    def troubles(self) -> list[Event]:
        """The requests and tool runs with which something went wrong, in order."""
        return list(filter(is_trouble, self.record.events))

    def trouble_before(self, order: float) -> Event | None:
        index = bisect_left(self.troubles, order, key=lambda event: event.start_order)
        return self.troubles[index - 1] if index else None

    def was_interrupted(self, sequence: RetrySequence) -> bool:
        """Whether something other than the application's policy may have ended `sequence`."""
        last, call = sequence.last, self.call_of(sequence.last)
        if self.let_go(last) < end_of(last) or last.outcome == "pending":
            return True
        if call is None:
            return last.call is not None  # its call is still running
        if call.caller_exit:
            return True
        if call.raised is None:
            return False
        # One task's exception ends its siblings, in the middle of their waits.
        lost = self._lost_sequences.get((call.number, last.dependency), [])
        return not call.raised.is_a(Exception) or any(
            other.conversation != sequence.conversation and other.last.actor != last.actor
            for other in lost[:_MOST_SIBLINGS]
        )

    @cached_property
    def _lost_sequences(self) -> dict[Hashable, list[RetrySequence]]:
        """The last request of each step that failed, by call and kind of dependency."""
        lost: dict[Hashable, list[RetrySequence]] = defaultdict(list)
        for step in self.all_steps:
            last = step.sequences[-1].last
            if last.outcome == "failed":
                lost[last.call, last.dependency].append(step.sequences[-1])
        return lost

    def lost_race(self, sequence: RetrySequence) -> bool:
        """Whether another target, asked at the same instant by another task, answered."""
        winner = self._winners.get(sequence.conversation)
        return (
            winner is not None
            and winner.first.actor != sequence.first.actor
            and abs(winner.first.started - sequence.first.started) <= self.instant
        )

    def was_overtaken(self, sequence: RetrySequence) -> bool:
        """Whether the chain was retried as a whole, and an earlier target then answered."""
        winner = self._winners.get(sequence.conversation)
        return winner is not None and (
            winner.first.number < sequence.last.number < winner.last.number
            and winner.last.actor == sequence.last.actor
            and winner.destination != sequence.destination
        )

    @cached_property
    def _winners(self) -> dict[int, RetrySequence]:
        return {
            sequence.conversation: sequence
            for sequence in self.all_sequences
            if sequence.last.outcome == "ok"
        }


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
