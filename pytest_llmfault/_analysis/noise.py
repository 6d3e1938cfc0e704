"""Noise: the values that an application makes anew each time, such as a time or a request id.

Every comparison of two requests, two tool runs or two texts asks `Analysis.noise`.
"""

from collections.abc import Hashable
from typing import TypeVar

from pytest_llmfault._analysis.attempts import (
    has_other_ids,
    instructions_of,
    is_restamped,
    unstamped,
)
from pytest_llmfault._model.events import Attempt, Record, ToolRun

Event = TypeVar("Event", Attempt, ToolRun)


class Noise:
    """What is noise in one history."""

    def __init__(self, record: Record) -> None:
        self._record = record

    def removed_from(self, text: str) -> str:
        return unstamped(text)

    def is_only_difference(self, earlier: Event, later: Event) -> bool:
        """Whether two requests, or the arguments of two tool runs, differ in nothing but noise."""
        if isinstance(earlier, ToolRun):
            return unstamped(repr(earlier.fingerprints)) == unstamped(repr(later.fingerprints))
        return is_restamped(earlier, later)

    def has_other_ids(self, earlier: Attempt, later: Attempt) -> bool:
        """Whether two like requests differ in more than the time at which each was sent.

        They may then be about two records, or be two tries that each have an id of their own.
        """
        return has_other_ids(earlier, later)

    def instructions_of(self, attempt: Attempt) -> Hashable:
        """What a request asks for besides its conversation, sampling options and noise."""
        return instructions_of(attempt)
