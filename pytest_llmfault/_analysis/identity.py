"""Which attempts carry the same conversation, and which of those are one request."""

from collections.abc import Hashable
from functools import cached_property

from pytest_llmfault._analysis.attempts import (
    conversation_of,
    end_of,
    fault_met,
    scope_of,
    stamps_of,
)
from pytest_llmfault._analysis.control import Control
from pytest_llmfault._analysis.provenance import quotes
from pytest_llmfault._model.events import Attempt, Record


class RequestIdentity:
    """Tells the attempts of `record.attempts` apart, in spite of the noise in them."""

    def __init__(self, record: Record, control: Control) -> None:
        self._attempts = record.attempts
        self._calls = {call.number: call for call in record.calls}
        self._control = control
        self._noise = control.noise

    @cached_property
    def conversations(self) -> dict[int, int]:
        """By attempt number: a number shared by the attempts of one call with one conversation."""
        numbers: dict[Hashable, int] = {}
        by_attempt: dict[int, int] = {}
        latest: dict[Hashable, Attempt] = {}
        for attempt in self._attempts:
            scope = scope_of(attempt)
            key, before = (scope, conversation_of(attempt)), latest.get(scope)
            if key not in numbers and before and self._is_brought_up_to_date(before, attempt):
                numbers[key] = by_attempt[before.number]
            by_attempt[attempt.number] = numbers.setdefault(key, len(numbers))
            latest[scope] = attempt
        return by_attempt

    def _is_brought_up_to_date(self, failed: Attempt, later: Attempt) -> bool:
        """Whether `later` asks again, with the time now or with what another call has added."""
        if not fault_met(failed):
            return False
        noise = self._noise
        if noise.is_only_difference(failed, later) and not noise.has_other_ids(failed, later):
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
        if not self._noise.has_other_ids(earlier, later):
            return self._control.sends_once(later, call)
        # An id that the caller gave names a record. It was not made for one try.
        inputs = call.inputs.values() if call else ()
        given = {str(leaf.value) for each in inputs for leaf in each.leaves}
        if given.intersection(stamps_of(later)).difference(stamps_of(earlier)):
            return False
        return self._control.sends_once(later, call, whatever_its_ids=True)
