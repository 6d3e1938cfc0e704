"""The `Logged` spec."""

import logging
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, final

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import destination_of, fault_met, may_be_whole
from pytest_llmfault._analysis.provenance import TracedResult
from pytest_llmfault._analysis.results import was_aborted
from pytest_llmfault._analysis.tiers import inferred_tier
from pytest_llmfault._analysis.tools import calls_with_tool_faults, early_stop
from pytest_llmfault._analysis.wording import describe_failure
from pytest_llmfault._model.events import Attempt, Call
from pytest_llmfault._model.faults import has_trait
from pytest_llmfault._model.findings import Cause, Finding
from pytest_llmfault._model.validation import check_choice
from pytest_llmfault._specs.defaults import behaviour
from pytest_llmfault._specs.rules import Rule
from pytest_llmfault._specs.spec import Evidence, Excused, Spec

_FIX = (
    "Log the cause where the error is caught. A record counts only if its logger is enabled for"
    " the level, as it would have to be in production."
)
SILENT_FALLBACK = Rule("logged-silent-fallback", "A fallback left no log record.", _FIX)
SILENT_DEGRADATION = Rule(
    "logged-silent-degradation", "A degraded answer left no log record.", _FIX
)
SILENT_FAILURE = Rule(
    "logged-silent-failure",
    "A failed call left no log record.",
    _FIX,
    explained_by=(Cause(behaviour.UNEXPECTED_ERROR.id),),
)
_CLAUSES = {
    SILENT_FALLBACK: "fallback",
    SILENT_DEGRADATION: "degradation",
    SILENT_FAILURE: "failure",
}

# Something that must be logged: its rule, what happened, and the attempts that show it.
_Loggable = tuple[Rule, str, tuple[Attempt, ...]]


@final
@dataclass(frozen=True, repr=False)
class Logged(Spec):
    """A call that fell back, degraded or failed leaves a record at `level` or above."""

    level: str | int = "WARNING"

    rules = (SILENT_FALLBACK, SILENT_DEGRADATION, SILENT_FAILURE)

    def __post_init__(self) -> None:
        if not isinstance(self.level, int) or isinstance(self.level, bool) or self.level < 0:
            check_choice("log level", str(self.level).upper(), logging.getLevelNamesMapping())

    @property
    def _threshold(self) -> int:
        level = self.level
        return level if isinstance(level, int) else logging.getLevelNamesMapping()[level.upper()]

    def how_to_exercise(self) -> str:
        return (
            "No call fell back, degraded or failed. Start llmfault.outage(), then llmfault.run()."
        )

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        logs = [line for line in analysis.record.logs if line.level >= self._threshold]
        logged_calls = {line.call for line in logs}
        unclaimed = sorted(line.order for line in logs if line.call is None)
        fallbacks: dict[int | None, _Loggable] = {}
        for step in analysis.steps:
            if len(step.sequences) > 1:
                failed, instead = step.sequences[0].last, step.sequences[1].first
                what = f"fell back to {destination_of(instead)} after {describe_failure(failed)}"
                event = SILENT_FALLBACK, what, (failed, instead)
                fallbacks.setdefault(failed.call, event)
                if failed.call is None:
                    is_logged = bool(logs) and logs[-1].order > step.sequences[0].first.start_order
                    yield self._judge_event(event, None, is_logged)
        for traced in analysis.provenance:
            call = traced.call
            if found := _trouble_to_log(traced, analysis) or fallbacks.get(call.number):
                # A log record from a thread of unknown origin counts for any call under way.
                during = bisect_left(unclaimed, call.end_order) - bisect_left(
                    unclaimed, call.start_order
                )
                yield self._judge_event(found, call, call.number in logged_calls or during > 0)
            elif any(has_trait(attempt.fault, "keeps_content") for attempt in call.attempts):
                yield "owes no record for a flawed reply that is whole"

    def _judge_event(
        self, event: _Loggable, call: Call[Any] | None, is_logged: bool
    ) -> Finding | str:
        rule, what, attempts = event
        if is_logged:
            return f"logs a {_CLAUSES[rule]}"
        level = logging.getLevelName(self._threshold)
        who = f"call {call.number}" if call else "the application"
        return rule.broken(
            attempts,
            expected=f"a record at {level} or above",
            observed=f"{who} {what}, and logged none",
            call=call,
        )


def _trouble_to_log(traced: TracedResult, analysis: Analysis) -> _Loggable | None:
    call = traced.call
    if was_aborted(call):
        return None
    failures = tuple(attempt for attempt in call.attempts if fault_met(attempt))[-1:]
    # A call that sent no request can only have been refused by a breaker that was already open.
    is_shut_out = not call.attempts and analysis.first_trouble < call.start_order
    is_troubled = bool(failures) or is_shut_out
    beside = call.number in calls_with_tool_faults(analysis) or analysis.service_failures(call)
    if traced.failed and (is_troubled or beside):
        return SILENT_FAILURE, "failed", failures
    if cause := early_stop(traced, analysis):
        return SILENT_DEGRADATION, f"stopped {cause}", tuple(call.attempts[-1:])
    if not is_troubled:
        return None
    tier = inferred_tier(traced, analysis)
    if tier == "full" or (is_shut_out and tier != "static"):
        return None
    if not traced.fresh and not traced.reused and any(map(may_be_whole, call.attempts[-1:])):
        return None  # the application may have served that reply, rewritten
    return SILENT_DEGRADATION, f"gave a {tier} answer", failures
