"""The healthy replies that `reply_from` takes from a cassette, for one run."""

from collections import defaultdict
from typing import TYPE_CHECKING

from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.messages import Reply
from pytest_llmfault._provider.journal import Journal

if TYPE_CHECKING:
    from pytest_llmfault._cassette.by_stage import RepliesByStage


class RecordedReplies:
    def __init__(self, replies: "RepliesByStage", journal: Journal) -> None:
        self._replies, self._journal = replies, journal
        self.used: defaultdict[int | None, set[int]] = defaultdict(set)  # recordings, by call

    def take(self, attempt: Attempt, *, consume: bool) -> Reply | None:
        prompts, used = self._journal.texts_of(attempt.call), self.used[attempt.call]
        found = self._replies.find(attempt.request, prompts, used)
        if found and consume:
            used.add(found.number)
        return found.reply if found else None
