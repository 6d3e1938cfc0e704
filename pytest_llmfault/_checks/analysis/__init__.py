"""The one reading of a history that every rule and report shares."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import groupby
from typing import Any, TypeVar, cast

from pytest_llmfault._checks.analysis.attempts import (
    Moment,
    conversation_of,
    destination_of,
    end_of,
    retry_after_of,
    scope_of,
    start_of,
    text_of,
)
from pytest_llmfault._checks.analysis.provenance import Provenance
from pytest_llmfault._checks.analysis.results import leaves
from pytest_llmfault._checks.analysis.steps import Leg, Resend, Step, find_legs, find_steps
from pytest_llmfault._model.events import Attempt, Call, Record, ToolRun

T = TypeVar("T")


class Analysis:
    """Steps, waits and provenance, each worked out once, when first asked for."""

    def __init__(self, record: Record, answer: Callable[[Any], object] | None = None) -> None:
        self.record = record
        self.calls = {call.number: call for call in record.calls}
        # The longest gap that is no wait, and how far a wait may fall short.
        self.instant = 1e-4 if record.simulated else 0.02
        self.tolerance = 1e-3 if record.simulated else 0.02
        self._answer = answer
        self._memos: dict[Hashable, object] = {}

    def at_most(self, seconds: float) -> float:
        """The longest that a wait of `seconds` may be seen to take."""
        return seconds + 1e-3 if self.record.simulated else seconds * 1.1 + 0.5

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Lets a spec derive something once, for both its findings and its excuses."""
        if key not in self._memos:
            self._memos[key] = compute()
        return cast(T, self._memos[key])

    @cached_property
    def _topics(self) -> list[int]:
        numbers: dict[Hashable, int] = {}
        return [
            numbers.setdefault((scope_of(attempt), conversation_of(attempt)), len(numbers))
            for attempt in self.record.attempts
        ]

    def topic_of(self, attempt: Attempt) -> int:
        """A number shared by the attempts of one call that carry one conversation."""
        return self._topics[attempt.number - 1]

    @cached_property
    def legs(self) -> list[Leg]:
        calls = self.record.calls
        samplers = {call.name for call in calls if samples_repeatedly(call)}
        batches = {call.number for call in calls if call.name in samplers or _is_batch(call)}
        return find_legs(self.record.attempts, self._topics, batches, self.instant)

    @cached_property
    def steps(self) -> list[Step]:
        return find_steps(self.legs)

    @cached_property
    def timed_resends(self) -> list[Resend]:
        """The retries whose wait is known, in order."""
        resends = (r for leg in self.legs for r in leg.resends if r.wait is not None)
        return sorted(resends, key=lambda resend: resend.attempt.number)

    @cached_property
    def waits(self) -> list[float]:
        """From each failed attempt's end to its retry's start, in the order of the retries."""
        return [resend.wait or 0.0 for resend in self.timed_resends]

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance(self.record, self._answer)

    def call_of(self, attempt: Attempt) -> Call[Any] | None:
        return None if attempt.call is None else self.calls.get(attempt.call)

    @cached_property
    def _successors(self) -> tuple[dict[int, Attempt], dict[int, Attempt]]:
        """For each attempt's number: the next attempt in its call, and the next on its topic."""
        in_scope: dict[int, Attempt] = {}
        on_topic: dict[int, Attempt] = {}
        latest_in_scope: dict[Hashable, int] = {}
        latest_on_topic: dict[int, int] = {}
        for attempt, topic in zip(self.record.attempts, self._topics, strict=True):
            scope = scope_of(attempt)
            in_scope[latest_in_scope.get(scope, 0)] = attempt
            on_topic[latest_on_topic.get(topic, 0)] = attempt
            latest_in_scope[scope] = latest_on_topic[topic] = attempt.number
        return in_scope, on_topic

    def next_in_call(self, attempt: Attempt) -> Attempt | None:
        return self._successors[0].get(attempt.number)

    def next_on_topic(self, attempt: Attempt) -> Attempt | None:
        return self._successors[1].get(attempt.number)

    def moved_on(self, attempt: Attempt) -> Moment:
        """When the application was next seen after `attempt` ended: a request, or a return."""
        end, call, later = end_of(attempt), self.call_of(attempt), self.next_in_call(attempt)
        if later and later.start_order > end.order:
            return start_of(later)
        return max(end, Moment(call.end_order, call.ended)) if call else end

    def let_go(self, attempt: Attempt) -> Moment:
        """When the application stopped waiting for `attempt`, which may go on in a thread."""
        moments = [end_of(attempt)]
        if call := self.call_of(attempt):
            moments.append(max(start_of(attempt), Moment(call.end_order, call.ended)))
        later = self.next_on_topic(attempt)
        if later and later.started > attempt.started:
            moments.append(start_of(later))
        return min(moments)

    def may_have_queued(self, attempt: Attempt) -> bool:
        """Whether it began just as a shared limit could let it: a semaphore, or a common pause."""
        index = bisect_left(self._releases, attempt.started - self.tolerance)
        return any(at <= attempt.started for at in self._releases[index : index + 1])

    @cached_property
    def _releases(self) -> list[float]:
        """When a request that took time ended, or a Retry-After ran out."""
        attempts = self.record.attempts
        ends = [a.ended for a in attempts if a.ended is not None and a.ended > a.started]
        pauses = [end_of(a).time + told for a in attempts if (told := retry_after_of(a))]
        return sorted(time - self.instant for time in (*ends, *pauses))

    @cached_property
    def first_trouble(self) -> float:
        """The order at which the first fault fired."""
        events: tuple[Attempt | ToolRun, ...] = (*self.record.attempts, *self.record.tool_runs)
        troubled = (e.start_order for e in events if e.fault is not None or e.outcome != "ok")
        return min(troubled, default=float("inf"))

    def was_interrupted(self, leg: Leg) -> bool:
        """Whether something other than the application's policy may have ended `leg`."""
        last, call = leg.last, self.call_of(leg.last)
        if self.let_go(last) < end_of(last) or last.outcome == "pending":
            return True
        if call is None:
            return last.call is not None  # its call is still running
        if call.error is None:
            return False
        # One task's exception ends its siblings, in the middle of their waits.
        lost = self._lost_legs.get(call.number, [])
        return not isinstance(call.error, Exception) or any(
            other.topic != leg.topic and other.last.actor != last.actor for other in lost[:8]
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
        winner = self._winners.get(leg.topic)
        return (
            winner is not None
            and winner.first.actor != leg.first.actor
            and abs(winner.first.started - leg.first.started) <= self.instant
        )

    def was_overtaken(self, leg: Leg) -> bool:
        """Whether the chain was retried as a whole, and an earlier target then answered."""
        winner = self._winners.get(leg.topic)
        return winner is not None and (
            winner.first.number < leg.last.number < winner.last.number
            and winner.last.actor == leg.last.actor
            and winner.destination != leg.destination
        )

    @cached_property
    def _winners(self) -> dict[int, Leg]:
        return {leg.topic: leg for leg in self.legs if leg.last.outcome == "ok"}


def samples_repeatedly(call: Call[Any]) -> bool:
    """Whether it sent one request several times with nothing amiss, as a vote or a best-of does."""
    if len(call.attempts) < 2 or any(a.fault or a.outcome != "ok" for a in call.attempts):
        return False
    asked = [(destination_of(a), a.request.messages) for a in call.attempts]
    return len(set(asked)) < len(asked)


def _is_batch(call: Call[Any]) -> bool:
    """Whether the call was given one prompt several times, or has a result for each request."""
    if len(call.attempts) < 2:
        return False
    for argument in (*call.args, *call.kwargs.values()):
        if isinstance(argument, list | tuple):
            prompts = [item for item in argument if isinstance(item, str)]
            if len(set(prompts)) < len(prompts):
                return True
    first = call.attempts[0]
    if not isinstance(call.value, list) or len(call.value) < 2 or first.stream:
        return False
    reply = text_of(call.attempts[-1])
    texts = {leaf for _, leaf in leaves(call.value) if isinstance(leaf, str)}
    if sum(text in reply for text in texts) > 1:
        return False  # one reply, parsed into a list
    # Each item is one request or, with fallbacks, one round that begins at the first target.
    is_first = [
        destination_of(a) == destination_of(first) for a in call.attempts if not a.sdk_retry
    ]
    return len(call.value) in (sum(is_first), sum(begins for begins, _ in groupby(is_first)))
