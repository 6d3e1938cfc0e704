"""Notices a loop that will never end, without mistaking a fleet or a batch for one."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from pytest_llmfault._model.events import Attempt, ToolRun

_CONVERSATION_LIMIT = 500
# For a loop that takes a new task, thread or prompt each time round.
_OVERALL_LIMIT = 20_000
# A conversation that grows costs more with each turn, so it is stopped sooner.
_MESSAGES_PER_EXTRA_ATTEMPT = 50


@dataclass(slots=True)
class _Streak:
    first_size: int
    last_at: float = -1
    attempts: int = 0
    weight: int = 0


class RunawayWatch:
    def __init__(self) -> None:
        self._streaks: dict[Hashable, _Streak] = {}
        self._overall = 0

    def note_progress(self) -> None:
        """A call has returned, so whatever came before was not endless."""
        self._overall = 0

    def note_success(self, attempt: Attempt) -> None:
        self._overall = 0
        if self._streaks:
            self._streaks.pop(_conversation(attempt), None)

    def note_failure(self, attempt: Attempt, fault_ends_at: float | None) -> int | None:
        """The length of the loop, once it is past the limit."""
        size = len(attempt.request.messages)
        return self._count(_conversation(attempt), attempt.started, size, fault_ends_at)

    def note_tool_fault(self, run: ToolRun, fault_ends_at: float | None) -> int | None:
        key = run.call or run.actor, run.name, repr(run.arguments)
        return self._count(key, run.started, 0, fault_ends_at)

    def _count(self, key: Hashable, at: float, size: int, ends_at: float | None) -> int | None:
        if ends_at is None:
            return None
        streak = self._streaks.setdefault(key, _Streak(size))
        waited, streak.last_at = at > streak.last_at, at
        if waited and ends_at < math.inf:
            return None
        streak.attempts += 1
        streak.weight += 1 + max(size - streak.first_size, 0) // _MESSAGES_PER_EXTRA_ATTEMPT
        if streak.weight >= _CONVERSATION_LIMIT:
            return streak.attempts
        self._overall += streak.attempts == 1
        return self._overall if self._overall >= _OVERALL_LIMIT else None


def _conversation(attempt: Attempt) -> Hashable:
    opening = next((m.content for m in attempt.request.messages if m.role == "user"), "")
    return attempt.call, attempt.actor if attempt.call is None else 0, opening
