"""The `Breaker` spec."""

from bisect import bisect_right
from collections.abc import Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import final, get_args

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import destination_of
from pytest_llmfault._checks.directed import breaker as directed
from pytest_llmfault._checks.rules import Breach, Rule, count, describe_failure, seconds
from pytest_llmfault._checks.spec import (
    Evidence,
    Excused,
    Lapse,
    Spec,
    as_source,
    required_target,
    set_triggers,
)
from pytest_llmfault._checks.specs.breaker_events import (
    Counts,
    Passed,
    Refused,
    find_events,
    neighbours,
)
from pytest_llmfault._checks.specs.breaker_states import Inference
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.scenarios import Scenario, Terrain
from pytest_llmfault._model.targets import Target
from pytest_llmfault._model.validation import check_choice, check_count, check_seconds

_COUNTS = 'If the breaker sits inside the retries, say so with counts="sdk_calls".'

OPENED_LATE = Rule(
    "breaker-opened-late",
    "Requests went on after fail_max failures in a row.",
    "Keep one breaker for each provider across calls, let every transient error reach it, and"
    " open it at fail_max, not after. Around a coroutine it must await the result.",
)
OPENED_EARLY = Rule(
    "breaker-opened-early",
    "The target was shut out before fail_max failures in a row.",
    f"Reset the count on a success, and count no other provider's failures. {_COUNTS}",
)
PROBED_EARLY = Rule(
    "breaker-probed-early",
    "A request was sent while the breaker was open.",
    "Send nothing until reset_timeout has passed since the breaker last opened.",
)
PROBE_MISSING = Rule(
    "breaker-probe-missing",
    "The breaker let no request through after reset_timeout.",
    "Go half-open once reset_timeout has passed. A refused call must not restart the timer, and"
    " a probe that ends in any way must make room for the next.",
)
NOT_REOPENED = Rule(
    "breaker-not-reopened",
    "Requests went on after a failed probe.",
    "Open again on the first failure while half-open, and restart the timer.",
)
CLOSED_EARLY = Rule(
    "breaker-closed-early",
    "The breaker closed before success_threshold probes had succeeded.",
    "Stay half-open until success_threshold successes in a row, counted afresh each time.",
)
CLOSED_LATE = Rule(
    "breaker-closed-late",
    "The breaker had not closed after success_threshold probes had succeeded.",
    "Close on the success that reaches success_threshold, and reset the count of failures then.",
)
BLOCKS_OTHERS = Rule(
    "breaker-blocks-others",
    "While the breaker was open, a healthy provider was not tried either.",
    "Give each provider a breaker of its own, and treat an open one as a reason to fall back.",
)
COUNTS_CALLER_ERROR = Rule(
    "breaker-counts-caller-error",
    "Errors of the caller's opened the breaker, which shuts out a healthy provider.",
    "Exclude bad requests, overflows and content filters from the count.",
    "warning",
)


@final
@dataclass(frozen=True, repr=False)
class Breaker(Spec):
    """A circuit breaker guards `target`, and no other provider.

    It opens on the `fail_max`-th failure in a row, lets a probe through after `reset_timeout`
    seconds, reopens if that fails, and closes after `success_threshold` successes. It counts
    `"steps"` if it lies outside the retries, `"sdk_calls"` if inside them, or `"attempts"`.
    """

    target: str
    _: KW_ONLY
    fail_max: int
    reset_timeout: float
    success_threshold: int = 1
    counts: Counts = "steps"
    on: str | Iterable[str] | None = None

    rules = (
        OPENED_LATE,
        OPENED_EARLY,
        PROBED_EARLY,
        PROBE_MISSING,
        NOT_REOPENED,
        CLOSED_EARLY,
        CLOSED_LATE,
        BLOCKS_OTHERS,
        COUNTS_CALLER_ERROR,
    )

    def __post_init__(self) -> None:
        required_target(self.target)
        check_count("fail_max", self.fail_max)
        check_seconds("reset_timeout", self.reset_timeout)
        check_count("success_threshold", self.success_threshold)
        check_choice("counts value", self.counts, get_args(Counts))
        set_triggers(self, self.on)

    def __repr__(self) -> str:
        return as_source(self, self.target, without=["target"])

    def named_targets(self) -> Collection[Target]:
        return (Target.parse(self.target),)

    def scenarios(self, terrain: Terrain) -> Iterable[Scenario]:
        return directed.scenarios(self, terrain)

    def how_to_exercise(self) -> str:
        return (
            f"The breaker was never seen open. Start llmfault.outage(target={self.target!r}), then"
            f" call llmfault.run() {self.fail_max + 1} times, each with a new prompt."
        )

    def _infer(self, analysis: Analysis, target: Target) -> Inference:
        def infer() -> Inference:
            seen = Inference(self.fail_max, self.reset_timeout, self.success_threshold, analysis)
            seen.run(find_events(analysis, target, self.counts, self.on))
            return seen

        return analysis.memo((self, target), infer)

    def excuses(self, lapse: Lapse, analysis: Analysis) -> bool:
        ours = Target.parse(self.target)
        is_ours = (
            ours.matches(lapse.after.request)
            if lapse.kind != "target" and lapse.after
            else (_overlap(ours, lapse.target, analysis))
        )
        # An application that guards one provider mostly guards the others in the same way.
        other = lapse.target if ours.model != "*" else Target(lapse.target.provider)
        seen = self._infer(analysis, ours if is_ours else other)
        if is_ours and isinstance(seen.contradiction, Refused | Passed):
            began = seen.streak[0].at if seen.streak else seen.contradiction.at
            if lapse.until.order >= began.order:
                return True  # the breaker is at fault, and is reported as such
        since, until = lapse.since.order, lapse.until.order
        if lapse.kind != "target" and self.counts == "steps" and lapse.after:
            # Outside the retries it cannot end them, though it may allow a probe only one try.
            since = until = since - 0.25
        if seen.contradiction and since > seen.contradiction.at.order:
            return False
        position = bisect_right(seen.edges, since)
        return position % 2 == 1 or bisect_right(seen.edges, until) > position

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        seen = self._infer(analysis, Target.parse(self.target))
        if seen.refusals:
            yield from seen.clauses
        if isinstance(seen.contradiction, Passed):
            yield self._wrongly_passed(seen, seen.contradiction)
        elif seen.contradiction:
            yield self._wrongly_refused(seen, seen.contradiction)
        yield from self._others(seen, analysis)
        if seen.blamed:
            yield COUNTS_CALLER_ERROR.broken(
                [settled.attempt for settled in seen.blamed],
                expected=f"{describe_failure(seen.blamed[-1].attempt)} is not held against"
                f" {self.target}",
                observed=f"{self.target} was shut out, which only counting it explains",
            )

    def _evidence(self, seen: Inference) -> list[Attempt]:
        return [
            settled.attempt for settled in seen.streak[-self.fail_max - self.success_threshold :]
        ]

    def _wrongly_passed(self, seen: Inference, event: Passed) -> Breach:
        state = max(seen.states, key=lambda state: (state.earliest, state))
        elapsed = event.at.time - state.earliest.time
        if seen.refused_since_failure or elapsed > self.reset_timeout / 2:
            rule, why = PROBED_EARLY, "the breaker opened"
        elif state.cause == "threshold":
            rule, why = OPENED_LATE, f"{count(self.fail_max, 'failure')} in a row"
        elif state.cause == "probe":
            rule, why = NOT_REOPENED, "a failed probe"
        else:
            rule, why = CLOSED_EARLY, f"a failure before {self.success_threshold} probes succeeded"
        # Unless it was seen to open, it may never have opened.
        unless = [] if seen.refusals else [OPENED_LATE]
        if not seen.refused_since_failure and state.cause != "threshold":
            unless += [NOT_REOPENED, CLOSED_EARLY] if state.cause != "probe" else [NOT_REOPENED]
        return rule.broken(
            (*self._evidence(seen), event.attempt),
            unless=tuple(other.id for other in unless if other is not rule),
            expected=f"no request to {self.target} for {seconds(self.reset_timeout)} after {why}",
            observed=f"#{event.attempt.number} was sent after {seconds(elapsed)}",
        )

    def _wrongly_refused(self, seen: Inference, event: Refused) -> Breach:
        who = f"call {event.call.number}" if event.call else "the application"
        skipped = f"{who} did not try {self.target}"
        if any(state.mode != "closed" for state in seen.states):
            rule, expected = PROBE_MISSING, f"a probe after {seconds(self.reset_timeout)}"
            observed = f"{skipped}, {seconds(event.at.time - seen.streak[-1].at.time)} after its"
            observed += " last request"
        else:
            state = max(seen.states)
            rule = CLOSED_LATE if state.cause == "probes" and state.run <= 1 else OPENED_EARLY
            expected = f"requests to {self.target} until {count(self.fail_max, 'failure')} in a row"
            observed = f"{skipped} after {count(state.run, 'failure')}"
        instead = [event.instead] if event.instead else []
        return rule.broken(
            self._evidence(seen) + instead, expected=expected, observed=observed, call=event.call
        )

    def _others(self, seen: Inference, analysis: Analysis) -> Evidence:
        if any(refusal.instead for refusal in seen.refusals):
            yield "leaves other providers alone"
        idle = [refusal for refusal in seen.refusals if refusal.instead is None]
        if not idle:
            return
        _, after = neighbours(analysis, Target.parse(self.target))
        ever_failed = {a.provider for a in analysis.record.attempts if a.outcome != "ok"}
        healthy = (
            attempt
            for attempt in analysis.record.attempts
            if destination_of(attempt) in after and attempt.provider not in ever_failed
        )
        witness = next(healthy, None)
        for refusal in idle:
            if witness and refusal.call and witness.start_order < refusal.at.order:
                yield BLOCKS_OTHERS.broken(
                    (witness,),
                    expected=f"a request to {destination_of(witness)}, which has never failed",
                    observed=f"call {refusal.call.number} sent none",
                    call=refusal.call,
                )


def _overlap(one: Target, other: Target, analysis: Analysis) -> bool:
    """Whether two targets name the same traffic, as far as the history shows."""

    def compare() -> bool:
        requests = (leg.first.request for leg in analysis.legs)
        return any(one.matches(request) and other.matches(request) for request in requests) or (
            one.model == "*" and one.provider == other.provider
        )

    return analysis.memo((one, other), compare)
