"""The `Resume` spec."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NoReturn, final

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import conversation_of
from pytest_llmfault._analysis.effects import effect_of_request, effect_of_run, is_repeat
from pytest_llmfault._analysis.tools import AgentRun, ToolUse, agent_runs
from pytest_llmfault._model.events import Call, Event, ToolRun
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.profiles import AppProfile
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
        for agent_run in agent_runs(analysis):
            for crashed, resumed in pairwise(agent_run.calls):
                crash = agent_run.crash_in(crashed)
                assert crash
                assert crash.end_order
                yield from _Restart(analysis, agent_run, crash.end_order, resumed).repeats()
                if resumed.raised is None:
                    yield "resumes"


@dataclass
class _Restart:
    """A crash, and the call that resumed after it."""

    analysis: Analysis
    agent_run: AgentRun
    crash: int  # the order at which the crash came
    resumed: Call[Any]

    def _had_finished(self, step: Event) -> bool:
        """A thread that finishes after the crash would not have outlived a kill."""
        return step.outcome == "ok" and (step.end_order or 0) < self.crash

    def _is_earlier(self, step: Event) -> bool:
        return (step.call or 0) < self.resumed.number

    def repeats(self) -> Iterator[Finding]:
        yield from self._model_repeats()
        yield from self._tool_repeats()

    def _model_repeats(self) -> Iterator[Finding]:
        asked = [
            effect_of_request(sent) for sent in self.agent_run.attempts if self._is_earlier(sent)
        ]
        for attempt in self.resumed.attempts:
            again = effect_of_request(attempt)
            same = [first for first in asked if is_repeat(first, again, self.analysis)]
            asked = [first for first in asked if first not in same]
            # Only the last attempt counts. A question that was being asked again is still open.
            earlier = same[-1].event if same else None
            if earlier and self._had_finished(earlier):
                yield MODEL_REPEATED.broken(
                    (earlier, attempt),
                    expected=f"the reply to #{earlier.number} outlives the crash",
                    observed=f"#{attempt.number} asked the same again",
                )

    def _tool_repeats(self) -> Iterator[Finding]:
        for use in self.agent_run.uses:
            again = [run for run in use.runs if run.call == self.resumed.number]
            runs = self._earlier_runs(use, again[0]) if again else []
            finished = sum(map(self._had_finished, runs))
            if not finished:
                continue
            if use.turn:
                # A reply may hold the same call twice.
                asked_for, succeeded = len(use.tool_calls), sum(r.outcome == "ok" for r in again)
                is_needless = finished >= asked_for or finished + succeeded > asked_for
            else:
                # What the application runs unasked at every turn, such as a poll, is new each time.
                is_first = all(a.start_order > again[0].start_order for a in self.resumed.attempts)
                is_needless = is_first and finished == 1 and self._had_finished(runs[-1])
            if is_needless:
                expected = f"the result of {use} outlives the crash"
                observed = f"call {self.resumed.number} ran it again"
                yield TOOL_REPEATED.broken_by(use, again[0], expected, observed, self.resumed)

    def _earlier_runs(self, use: ToolUse, run: ToolRun) -> list[ToolRun]:
        """The runs before the restart that `run` repeats, at the same point of the conversation."""
        again = effect_of_run(run, use)
        return [
            earlier
            for other in self.agent_run.uses
            if _place_of(other) == _place_of(use)
            for earlier in filter(self._is_earlier, other.runs)
            if is_repeat(effect_of_run(earlier, other), again, self.analysis)
        ]


def _place_of(use: ToolUse) -> Hashable:
    """A model that is asked the same again gives new call ids, so those cannot name a step."""
    return use.name, use.turn and conversation_of(use.turn)
