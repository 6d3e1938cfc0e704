"""Which attempts carry the same conversation, and which of those are one request."""

from collections import Counter
from collections.abc import Hashable
from functools import cached_property

from pytest_llmfault._analysis.attempts import (
    conversation_of,
    end_of,
    fault_met,
    scope_of,
)
from pytest_llmfault._analysis.control import Control
from pytest_llmfault._analysis.provenance import quotes
from pytest_llmfault._model.events import Attempt, Record


class RequestIdentity:
    """Tells the attempts of `record.all_attempts` apart, in spite of the noise in them."""

    def __init__(self, record: Record, control: Control) -> None:
        self._attempts = record.all_attempts
        self._calls = {call.number: call for call in record.calls}
        self._control = control
        self._noise = control.noise

    @cached_property
    def conversations(self) -> dict[int, int]:
        """By attempt number: a number shared by the attempts of one call with one conversation."""
        numbers: dict[Hashable, int] = {}
        by_attempt: dict[int, int] = {}
        latest: dict[Hashable, Attempt] = {}  # in each call, and in each of its tasks
        scopes = [(scope_of(attempt), attempt.dependency) for attempt in self._attempts]
        sizes = Counter(scopes)
        for attempt, scope in zip(self._attempts, scopes, strict=True):
            # A call's only request is compared with nothing, so its turns need not be read.
            key = scope, conversation_of(attempt) if sizes[scope] > 1 else None
            task = scope, attempt.actor
            if key not in numbers:
                earlier = filter(None, (latest.get(task), latest.get(scope)))
                failed = next((each for each in earlier if self._asks_again(each, attempt)), None)
                numbers[key] = by_attempt[failed.number] if failed else len(numbers)
            by_attempt[attempt.number] = numbers[key]
            latest[scope] = latest[task] = attempt
        return by_attempt

    def _asks_again(self, failed: Attempt, later: Attempt) -> bool:
        """Whether `later` repeats `failed`, with new noise or with what another call has added."""
        if not fault_met(failed):
            return False
        noise = self._noise
        if noise.conversation_of(failed) == noise.conversation_of(later) and (
            not noise.has_other_ids(failed, later) or self.is_one_request(failed, later)
        ):
            return True
        if failed.request.messages[-1:] != later.request.messages[-1:]:
            return False
        return any(
            other.call != later.call and quotes(later, other)
            for other in self._attempts
            if failed.start_order < end_of(other).order < later.start_order
        )

    def is_one_request(self, earlier: Attempt, later: Attempt) -> bool | None:
        """Whether a healthy call has one request in the place of two like ones. None if unknown."""
        call = None if later.call is None else self._calls.get(later.call)
        if self._noise.names_another_record(earlier, later):
            return False
        has_other_ids = self._noise.has_other_ids(earlier, later)
        return self._control.sends_once(later, call, whatever_its_ids=has_other_ids)
