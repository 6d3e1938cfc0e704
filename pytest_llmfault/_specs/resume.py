"""The `Resume` spec."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NoReturn, final

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import (
    conversation_of,
    destination_of,
    has_other_ids,
    system_prompt_of,
    unstamped,
)
from pytest_llmfault._analysis.tools import Episode, ToolUse, episodes
from pytest_llmfault._model.events import Attempt, Call, ToolRun
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.scenarios import AppProfile
from pytest_llmfault._specs.rules import Rule
from pytest_llmfault._specs.spec import Evidence, Excused, Spec

MODEL_REPEATED = Rule(
    "resume-model-step-repeated",
    "After a crash, the model was asked what it had answered already.",
    "Save each reply before acting on it, and resume from what is saved. In LangGraph, invoke the"
    " same thread_id with None as the input.",
)
TOOL_REPEATED = Rule(
    "resume-tool-step-repeated",
    "After a crash, a tool call that had finished was run again.",
    "Save each tool's result as soon as it returns, not when all of a reply's tools have. In"
    " LangGraph, give each tool call a task of its own with Send.",
    impact="high",
)


@final
@dataclass(frozen=True, repr=False)
class Resume(Spec):
    """The call after a `faults.crash` repeats no model or tool step that had finished.

    For `check` only. A crash unwinds the stack, so `finally` blocks run where a kill would skip
    them: an application that saves its progress only on the way out passes, and is not safe.
    """

    rules = (MODEL_REPEATED, TOOL_REPEATED)

    def how_to_exercise(self) -> str:
        return (
            "No call resumed after a crash. Inject faults.crash(), llmfault.run() the application,"
            " then run it again; that second call must not fail."
        )

    def scenarios(self, profile: AppProfile) -> NoReturn:
        raise TypeError(
            "specs.Resume() is for check(), not verify(), which cannot know how the application"
            " is restarted. Inject faults.crash(), run it twice, and check(specs.Resume())."
        )

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        for episode in episodes(analysis):
            for crashed, resumed in pairwise(episode.calls):
                crash = episode.crash_in(crashed)
                assert crash
                assert crash.end_order
                yield from _Restart(episode, crash.end_order, resumed).repeats()
                if resumed.raised is None:
                    yield "resumes"


@dataclass
class _Restart:
    episode: Episode
    crash: int  # the order at which the crash came
    resumed: Call[Any]

    def _had_finished(self, step: Attempt | ToolRun) -> bool:
        """A thread that finishes after the crash would not have outlived a kill."""
        return step.outcome == "ok" and (step.end_order or 0) < self.crash

    def _is_earlier(self, step: Attempt | ToolRun) -> bool:
        return (step.call or 0) < self.resumed.number

    def repeats(self) -> Iterator[Finding]:
        # Only the last attempt at a question counts: one that was being asked again is still open.
        asked: dict[Hashable, list[Attempt]] = defaultdict(list)
        for attempt in filter(self._is_earlier, self.episode.attempts):
            asked[_question(attempt)].append(attempt)
        for attempt in self.resumed.attempts:
            alike = asked[_question(attempt)]
            same = [each for each in alike if not has_other_ids(each, attempt)]
            alike[:] = [each for each in alike if each not in same]
            earlier = same[-1] if same else None
            if earlier and self._had_finished(earlier):
                yield MODEL_REPEATED.broken(
                    (earlier, attempt),
                    expected=f"the reply to #{earlier.number} outlives the crash",
                    observed=f"#{attempt.number} asked the same again",
                )
        yield from self._tool_repeats()

    def _tool_repeats(self) -> Iterator[Finding]:
        earlier: dict[Hashable, list[ToolRun]] = {}
        for use in self.episode.uses:
            earlier.setdefault(_purpose(use), []).extend(filter(self._is_earlier, use.runs))
        for use in self.episode.uses:
            again = [run for run in use.runs if run.call == self.resumed.number]
            runs = earlier[_purpose(use)]
            finished = sum(map(self._had_finished, runs))
            if not again or not finished:
                continue
            if use.turn:
                # A reply may hold the same call twice.
                is_repeat = finished + sum(r.outcome == "ok" for r in again) > len(use.tool_calls)
                is_repeat |= finished >= len(use.tool_calls)
            else:
                # What the application runs unasked at every turn, such as a poll, is new each time.
                is_first = all(a.start_order > again[0].start_order for a in self.resumed.attempts)
                is_repeat = is_first and finished == 1 and self._had_finished(runs[-1])
            if is_repeat:
                expected = f"the result of {use} outlives the crash"
                observed = f"call {self.resumed.number} ran it again"
                yield TOOL_REPEATED.broken_by(use, again[0], expected, observed, self.resumed)


def _question(attempt: Attempt) -> Hashable:
    return destination_of(attempt), unstamped(
        repr((system_prompt_of(attempt), conversation_of(attempt)))
    )


def _purpose(use: ToolUse) -> Hashable:
    """A model that is asked the same again gives new call ids, so those cannot name a step."""
    return use.name, use.arguments, use.turn and conversation_of(use.turn)
