"""One healthy call with made-up replies, and how far it has taken the program."""

import itertools
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import text_of
from pytest_llmfault._analysis.results import has_failed
from pytest_llmfault._explorer.playing_along.kinds import ChosenReplies, RequestKind
from pytest_llmfault._explorer.reach.clauses import clause_at
from pytest_llmfault._model.events import Attempt, Record
from pytest_llmfault._model.markers import has_marker
from pytest_llmfault._model.stages import stage_of
from pytest_llmfault._wire import has_text

_SourceLine = tuple[str, int]


def works(record: Record) -> bool:
    """Whether every call of a healthy run has ended well."""
    is_refused = any(attempt.defect for attempt in record.attempts)
    if record.halt or record.failed_assertion or is_refused:
        return False
    return bool(record.calls) and not any(map(has_failed, record.calls))


@dataclass(frozen=True, eq=False)
class Run:
    chosen: ChosenReplies
    record: Record
    requests: Mapping[RequestKind, list[Attempt]]
    files_with_a_reply: int
    files_written: int

    @cached_property
    def works(self) -> bool:
        return works(self.record)

    @cached_property
    def tools_called(self) -> frozenset[str]:
        """Those that a reply has called although it could also have answered."""
        free = (a for a in self.record.attempts if a.reply and not a.request.required_tools)
        return frozenset(call.name for a in free if a.reply for call in a.reply.tool_calls)

    @cached_property
    def places(self) -> frozenset[Hashable]:
        """Where a fault could strike: stages, services, other hosts and tools."""
        record = self.record
        return frozenset(
            {
                *((attempt.target, stage_of(attempt)) for attempt in record.all_attempts),
                *(each.origin for each in record.undeclared),
                *(run.target for run in record.tool_runs),
                *self.tools_called,
            }
        )

    @cached_property
    def reached(self) -> frozenset[Hashable]:
        """A run that reaches none of this for the first time has nothing to add."""
        ending = self.works, self.delivers, self.files_with_a_reply, self.files_written
        return frozenset({*self.places, *self.requests, *self.record.lines, ending})

    @cached_property
    def delivers(self) -> bool:
        """Whether a reply's free text has come into the result."""
        return any(has_marker("".join(call.snapshot.strings)) for call in self.record.calls)

    def passes_on(self, kind: RequestKind) -> bool:
        """Whether the reply to that kind has come, word for word, into a request or the result."""
        reply = text_of(self.requests[kind][0])
        later = (turn.content for each in self.record.attempts for turn in each.request.messages)
        results = ("".join(call.snapshot.strings) for call in self.record.calls)
        return self.works and any(reply in text for text in itertools.chain(results, later))

    @property
    def is_dead_end(self) -> bool:
        """Whether it has asked a model, and nothing shows that it made use of a reply."""
        if not self.works or not self.record.attempts or self.files_with_a_reply:
            return False
        if self.files_written and not self.requests:
            return False  # It has only asked for embeddings, which cannot be traced into a file.
        return not any(traced.fresh or traced.reused for traced in Analysis(self.record).provenance)

    @cached_property
    def failed_tries(self) -> frozenset[_SourceLine]:
        """The first line in each `try` of the application whose `except` has run."""
        entered = (
            clause_at(handler.site, is_finally=False)
            for handler in self.record.handlers
            if handler.kind == "except" and handler.was_entered
            if handler.path[-1].role == "application"
        )
        return frozenset((each.file, each.statement.body[0].lineno) for each in entered if each)


class Ranking:
    """Says which of some runs has taken the program furthest."""

    def __init__(self, runs: Collection[Run]) -> None:
        # An `except` that always runs, as for a missing cache, says nothing about a reply.
        failed = frozenset().union(*(run.failed_tries for run in runs))
        self._avoidable = {
            line
            for line in failed
            if any(line in run.record.lines and line not in run.failed_tries for run in runs)
        }

    def progress(self, run: Run) -> tuple[int, ...]:
        """A stage that only repairs a reply is no progress, and neither is a needless tool call."""
        failures = len(run.failed_tries & self._avoidable)
        embedding = (each for each in run.record.attempts if not has_text(each.request))
        stages = len(run.requests) + len(set(map(stage_of, embedding)))
        outputs = run.files_with_a_reply + run.delivers, run.files_written
        ending = run.works, not run.record.halt
        return *ending, stages - failures, -failures, -len(run.tools_called), *outputs

    def rank(self, run: Run) -> tuple[int, ...]:
        return *self.progress(run), len(run.record.lines)
