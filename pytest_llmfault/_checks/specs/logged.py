"""The `Logged` spec."""

import logging
from bisect import bisect_left
from dataclasses import dataclass
from typing import final

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import destination_of, fault_met, may_be_whole
from pytest_llmfault._checks.analysis.provenance import Served
from pytest_llmfault._checks.defaults import conduct
from pytest_llmfault._checks.rules import Breach, Rule, describe_failure
from pytest_llmfault._checks.spec import Evidence, Excused, Spec
from pytest_llmfault._checks.specs.tools_stops import calls_with_tool_faults, early_stop
from pytest_llmfault._checks.tiers import inferred_tier
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.validation import check_choice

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
    follows_from=(conduct.UNEXPECTED_ERROR.id,),
)
_CLAUSES = {
    SILENT_FALLBACK: "fallback",
    SILENT_DEGRADATION: "degradation",
    SILENT_FAILURE: "failure",
}

# What needed a record: the rule, what happened, and the attempts that show it.
_Event = tuple[Rule, str, tuple[Attempt, ...]]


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
        fallbacks: dict[int | None, _Event] = {}
        for step in analysis.steps:
            if len(step.legs) > 1:
                failed, instead = step.legs[0].last, step.legs[1].first
                what = f"fell back to {destination_of(instead)} after {describe_failure(failed)}"
                event = SILENT_FALLBACK, what, (failed, instead)
                fallbacks.setdefault(failed.call, event)
                if failed.call is None:
                    is_logged = bool(logs) and logs[-1].order > step.legs[0].first.start_order
                    yield self._verdict(event, None, is_logged)
        for served in analysis.provenance:
            call = served.call
            if found := _outcome(served, analysis) or fallbacks.get(call.number):
                # A record from a thread that no call can be told to own may be anyone's.
                during = bisect_left(unclaimed, call.end_order) - bisect_left(
                    unclaimed, call.start_order
                )
                yield self._verdict(found, call.number, call.number in logged_calls or during > 0)

    def _verdict(self, event: _Event, call: int | None, is_logged: bool) -> Breach | str:
        rule, what, attempts = event
        if is_logged:
            return f"logs a {_CLAUSES[rule]}"
        level = logging.getLevelName(self._threshold)
        return rule.broken(
            attempts,
            expected=f"a record at {level} or above",
            observed=f"{f'call {call}' if call else 'the application'} {what}, and logged none",
            call=call,
        )


def _outcome(served: Served, analysis: Analysis) -> _Event | None:
    call = served.call
    if not isinstance(call.error, Exception | None):
        return None  # crashed or cancelled
    failures = tuple(attempt for attempt in call.attempts if fault_met(attempt))[-1:]
    # With no request of its own, only a breaker that earlier failures opened can be the cause.
    is_shut_out = not call.attempts and analysis.first_trouble < call.start_order
    is_troubled = bool(failures) or is_shut_out
    if served.failed and (is_troubled or call.number in calls_with_tool_faults(analysis)):
        return SILENT_FAILURE, "failed", failures
    if cause := early_stop(served, analysis):
        return SILENT_DEGRADATION, f"stopped {cause}", tuple(call.attempts[-1:])
    if not is_troubled:
        return None
    tier = inferred_tier(served, analysis)
    if tier == "full" or (is_shut_out and tier != "static"):
        return None
    if not served.fresh and not served.reused and any(map(may_be_whole, call.attempts[-1:])):
        return None  # it may have served that reply, rewritten
    return SILENT_DEGRADATION, f"gave a {tier} answer", failures
