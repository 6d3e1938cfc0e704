"""Notices a loop that will never end, without mistaking a fleet or a batch for one."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from pytest_llmfault._model.events import Attempt, ToolRun
from pytest_llmfault._model.markers import find_markers, without_markers

_CONVERSATION_LIMIT = 500
_MOST_TRIES = 50  # of each request of a batch
_USUAL_TRIES = 12  # More than this is a storm of retries, whether or not it ends.
# This limit stops a loop that takes a new task, thread or prompt each time round.
_OVERALL_LIMIT = 20_000
# A conversation that grows costs more with each turn, so it is stopped sooner.
_MESSAGES_PER_EXTRA_ATTEMPT = 50
_END = 100  # characters at each end of a message, by which a loop's requests are known again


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
        self._overall_limit = _OVERALL_LIMIT
        self._streak_limit = _CONVERSATION_LIMIT
        self.most_rounds: int | None = None  # of a healthy loop. Only an explorer sets a limit.
        self._rounds: dict[Hashable, tuple[int, Attempt]] = {}  # each with its latest request

    def expect(self, requests: int) -> None:
        """Fits the limits to an application whose healthy call makes `requests`."""
        self._overall_limit = max(_CONVERSATION_LIMIT, _MOST_TRIES * requests)
        # All the requests of a wide call may share a turn, and so count as one loop.
        self._streak_limit = max(_CONVERSATION_LIMIT, _USUAL_TRIES * requests)

    def note_progress(self) -> None:
        """A call has returned, so whatever came before was not endless."""
        self._overall = 0

    def note_success(self, attempt: Attempt) -> int | None:
        """The rounds of a loop that healthy replies keep going, once it is past the limit."""
        self._overall = 0
        if self._streaks:
            for key in _loops_of(attempt):
                self._streaks.pop(key, None)
        is_in_a_call = attempt.call is not None and attempt.dependency == "model"
        if self.most_rounds is None or not is_in_a_call or not attempt.request.messages:
            return None
        first, last = attempt.request.messages[0].content, attempt.request.messages[-1].content
        key = attempt.call, attempt.site, _unmarked_ends(first), _unmarked_ends(last)
        rounds, previous = self._rounds.get(key, (0, attempt))
        rounds += _follows_from(attempt, previous)
        self._rounds[key] = rounds, attempt
        return rounds if rounds >= self.most_rounds else None

    def note_failure(self, attempt: Attempt, fault_ends_at: float | None) -> int | None:
        """The length of the loop, once it is past the limit."""
        size = len(attempt.request.messages)
        return self._count(_loops_of(attempt), attempt.started, size, fault_ends_at)

    def note_tool_fault(self, run: ToolRun, fault_ends_at: float | None) -> int | None:
        key = run.call or run.actor, run.name, tuple(run.fingerprints.items())
        return self._count([key], run.started, 0, fault_ends_at)

    def _count(self, keys: list[Hashable], at: float, size: int, end: float | None) -> int | None:
        if end is None:
            return None
        streaks = [self._streaks.setdefault(key, _Streak(size)) for key in keys]
        for streak in streaks:
            waited, streak.last_at = at > streak.last_at, at
            if waited and end < math.inf:
                return None
            streak.attempts += 1
            streak.weight += 1 + max(size - streak.first_size, 0) // _MESSAGES_PER_EXTRA_ATTEMPT
            if streak.weight >= self._streak_limit:
                return streak.attempts
        if streaks[0].attempts == 1:
            self._overall += 1
        return self._overall if self._overall >= self._overall_limit else None


def _unmarked_ends(text: str) -> tuple[str, str]:
    """What stays the same in a message to which each round of a loop adds a reply."""
    start, end = without_markers(text[: 4 * _END]), without_markers(text[-4 * _END :])
    return start[:_END], end[-_END:]


def _follows_from(attempt: Attempt, previous: Attempt) -> bool:
    """Whether the request waited for the earlier reply, and asks the same or adds that reply."""
    if previous.end_order is None or attempt.start_order < previous.end_order:
        return False
    now, before = attempt.request.messages, previous.request.messages
    return now[: len(before)] == before or any(previous.stamp in each.content for each in now)


def _loops_of(attempt: Attempt) -> list[Hashable]:
    """The keys of the loops that the attempt may be part of. A success with a key ends its streak.

    A loop that appends turns keeps the first turn. A loop that compacts its history keeps the last.
    A loop that rewrites every turn still sends an earlier reply to the same model.
    """
    scope = attempt.call, attempt.actor if attempt.call is None else 0
    turns = [m.content for m in attempt.request.messages if m.role == "user"] or [""]
    keys: list[Hashable] = [(scope, "first", turns[0]), (scope, "last", turns[-1])]
    if find_markers(turns[-1]):
        keys.append((scope, attempt.provider, attempt.model))
    return keys
