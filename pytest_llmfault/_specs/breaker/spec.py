"""The `Breaker` spec."""

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import final, get_args

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.attempts import destination_of
from pytest_llmfault._analysis.breakers import (
    Counts,
    Passed,
    Refused,
    find_events,
    neighbours,
    route_around,
    was_cut_off,
)
from pytest_llmfault._analysis.wording import count, describe_failure, seconds
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Scenario
from pytest_llmfault._model.targets import Target
from pytest_llmfault._model.validation import check_choice, check_count
from pytest_llmfault._specs.breaker import rules, scenarios
from pytest_llmfault._specs.breaker.states import Inference
from pytest_llmfault._specs.ranges import Seconds, as_range, checked_seconds
from pytest_llmfault._specs.spec import (
    Complaint,
    Evidence,
    Excused,
    Omission,
    Spec,
    check_given,
    required_target,
    set_fields,
    set_triggers,
)


@final
@dataclass(frozen=True, repr=False)
class Breaker(Spec):
    """A circuit breaker guards `target`, and no other provider.

    It opens on the `fail_max`-th failure in a row, lets a probe through after `reset_timeout`
    seconds, reopens if that fails, and closes after `success_threshold` successes. It counts
    `"steps"` if it lies outside the retries, `"sdk_calls"` if inside them, or `"attempts"`.
    While it is half-open, at most `probes` requests are out at once. `reset_timeout` may be a
    pair of the least and the most that it lasts.
    """

    target: str
    _: KW_ONLY
    fail_max: int
    reset_timeout: Seconds
    success_threshold: int = 1
    counts: Counts = "steps"
    on: str | Iterable[str] | None = None
    probes: int | None = None

    rules = rules.RULES
    takes_services = True
    _positional = "target"

    def __post_init__(self) -> None:
        required_target(self.target)
        check_count("fail_max", self.fail_max)
        set_fields(self, reset_timeout=checked_seconds("reset_timeout", self.reset_timeout))
        check_count("success_threshold", self.success_threshold)
        check_choice("counts value", self.counts, get_args(Counts))
        check_given(check_count, probes=self.probes)
        set_triggers(self, self.on)

    def scenarios(self, profile: AppProfile) -> Iterator[Scenario]:
        return scenarios.for_breaker(scenarios.Settings(**vars(self)), profile)

    def how_to_exercise(self) -> str:
        return (
            f"The breaker was never seen open. Start llmfault.outage(target={self.target!r}), then"
            f" call llmfault.run() {self.fail_max + 1} times, each with a new prompt."
        )

    def excuses(self, complaint: Complaint, analysis: Analysis) -> bool:
        return isinstance(complaint, Omission) and self._may_have_refused(complaint, analysis)

    def _may_have_refused(self, omission: Omission, analysis: Analysis) -> bool:
        ours = self._target
        if ours.is_service != omission.target.is_service:
            return False
        is_ours = (
            ours.matches(omission.after.request)
            if omission.kind != "target" and omission.after
            else _overlap(analysis, ours, omission.target)
        )
        # An application that guards one provider mostly guards the others in the same way.
        other = omission.target if ours.model != "*" else Target(omission.target.provider)
        seen = _infer(analysis, self, ours if is_ours else other)
        if is_ours and isinstance(seen.contradiction, Refused | Passed):
            began = seen.streak[0].at if seen.streak else seen.contradiction.at
            if omission.until.order >= began.order:
                return True  # the breaker is at fault, and is reported as such
        since, until = omission.since.order, omission.until.order
        if seen.contradiction and since > seen.contradiction.at.order:
            return False
        if omission.kind != "target" and self.counts == "steps" and omission.after:
            # Outside the retries a breaker cannot end them, but it may allow a probe only one try.
            return seen.may_refuse_before(since)
        return seen.may_refuse_between(since, until)

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        seen = _infer(analysis, self, self._target)
        if seen.refusals:
            yield from seen.clauses
        if isinstance(seen.contradiction, Passed):
            yield self._wrongly_passed(seen, seen.contradiction)
        elif seen.contradiction:
            yield self._wrongly_refused(seen, seen.contradiction)
        yield from self._others(seen, analysis)
        yield from self._other_routes(seen, analysis)
        if seen.blamed:
            yield rules.COUNTS_CALLER_ERROR.broken(
                [settled.attempt for settled in seen.blamed],
                expected=f"{describe_failure(seen.blamed[-1].attempt)} is not held against"
                f" {self.target}",
                observed=f"{self.target} was shut out, which only counting it explains",
            )

    def _evidence(self, seen: Inference) -> list[Attempt]:
        latest = seen.streak[-(self.fail_max + self.success_threshold) :]
        return [settled.attempt for settled in latest]

    def _wrongly_passed(self, seen: Inference, event: Passed) -> Finding:
        if out := [probe.attempt for probe in max(state.out for state in seen.states)]:
            probes = (each for each in seen.analysis.record.all_attempts if each.number in out)
            named = ", ".join(f"#{number}" for number in out)
            return rules.TOO_MANY_PROBES.broken(
                (*probes, event.attempt),
                ruled_out=[rules.NEVER_OPENED] if seen.refusals else [],
                expected=f"at most {count(len(out), 'request')} to {self.target} at once while"
                " half-open",
                observed=f"#{event.attempt.number} was sent while {named} had not ended",
            )
        state = max(seen.states, key=lambda state: (state.earliest, state))
        elapsed = event.at.time - state.earliest.time
        if seen.refused_since_failure or elapsed > seen.earliest_reset / 2:
            rule, why = rules.PROBED_EARLY, "the breaker opened"
        elif state.reason == "threshold":
            rule, why = rules.OPENED_LATE, f"{count(self.fail_max, 'failure')} in a row"
        elif state.reason == "probe":
            rule, why = rules.NOT_REOPENED, "a failed probe"
        else:
            rule, why = (
                rules.CLOSED_EARLY,
                f"a failure before {self.success_threshold} probes succeeded",
            )
        # Only a refusal proves that the breaker has opened, or opened again.
        ruled_out = [rules.NEVER_OPENED] if seen.refusals else []
        if seen.refused_since_failure or state.reason == "threshold":
            ruled_out += [rules.NEVER_REOPENED, rules.ALREADY_CLOSED]
        elif state.reason == "probe":
            ruled_out.append(rules.ALREADY_CLOSED)
        return rule.broken(
            (*self._evidence(seen), event.attempt),
            ruled_out=ruled_out,
            expected=f"no request to {self.target} for {seconds(seen.earliest_reset)} after {why}",
            observed=f"#{event.attempt.number} was sent after {seconds(elapsed)}",
        )

    def _wrongly_refused(self, seen: Inference, event: Refused) -> Finding:
        who = f"call {event.call.number}" if event.call else "the application"
        skipped = f"{who} did not try {self.target}"
        if any(state.mode != "closed" for state in seen.states):
            rule, expected = rules.PROBE_MISSING, f"a probe after {seconds(seen.latest_reset)}"
            observed = f"{skipped}, {seconds(event.at.time - seen.streak[-1].at.time)} after its"
            observed += " last request"
        else:
            state = max(seen.states)
            just_closed = state.reason == "probes" and state.in_a_row <= 1
            rule = rules.CLOSED_LATE if just_closed else rules.OPENED_EARLY
            expected = f"requests to {self.target} until {count(self.fail_max, 'failure')} in a row"
            observed = f"{skipped} after {count(state.in_a_row, 'failure')}"
        instead = [event.instead] if event.instead else []
        return rule.broken(
            self._evidence(seen) + instead, expected=expected, observed=observed, call=event.call
        )

    def _others(self, seen: Inference, analysis: Analysis) -> Evidence:
        if any(refusal.instead for refusal in seen.refusals):
            yield "leaves other providers alone"
        idle = [refusal for refusal in seen.refusals if not (refusal.instead or refusal.overlapped)]
        if not idle or self._target.is_service:
            return
        _, after = neighbours(analysis, self._target)
        ever_failed = {a.provider for a in analysis.record.attempts if a.outcome != "ok"}
        healthy = (
            attempt
            for attempt in analysis.record.attempts
            if destination_of(attempt) in after and attempt.provider not in ever_failed
        )
        witness = next(healthy, None)
        for refusal in idle:
            if witness and refusal.call and witness.start_order < refusal.at.order:
                yield rules.BLOCKS_OTHERS.broken(
                    (witness,),
                    expected=f"a request to {destination_of(witness)}, which has never failed",
                    observed=f"call {refusal.call.number} sent none",
                    call=refusal.call,
                )

    def _other_routes(self, seen: Inference, analysis: Analysis) -> Evidence:
        """A call that has no use for the target must not be refused for its sake."""
        if not seen.refusals:
            return
        failed = {
            attempt.provider for attempt in analysis.record.all_attempts if attempt.outcome != "ok"
        }
        for call in analysis.record.calls:
            route = route_around(analysis, call, {self._target})
            sent = analysis.record.attempts_of(call, self._target.dependency)
            if not route or sent or any(usual.provider in failed for usual in route):
                continue
            is_open = seen.may_refuse_between(call.start_order, call.end_order)
            if (
                is_open
                and analysis.provenance.is_new(call)
                and not was_cut_off(analysis, call, None)
            ):
                yield rules.BLOCKS_OTHERS.broken(
                    self._evidence(seen),
                    expected=f"a request to {destination_of(route[0])}, which has never failed",
                    observed=f"call {call.number} sent none",
                    call=call,
                )


@cached
def _infer(analysis: Analysis, spec: Breaker, target: Target) -> Inference:
    earliest, latest = as_range(spec.reset_timeout)
    seen = Inference(spec.fail_max, earliest, latest, spec.success_threshold, spec.probes, analysis)
    seen.observe(find_events(analysis, target, spec.counts, spec.on))
    return seen


@cached
def _overlap(analysis: Analysis, one: Target, other: Target) -> bool:
    """Whether two targets name the same traffic, as far as the history shows."""
    covers = one.model == "*" and one.provider == other.provider
    return covers or any(
        other.matches(sequence.first.request) for sequence in analysis.sequences_on(one)
    )
