"""The `Retry` spec."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, final

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import (
    Destination,
    Moment,
    end_of,
    fault_met,
    header_of,
    resend_advice,
    retry_after_of,
    start_of,
    triggers,
)
from pytest_llmfault._analysis.steps import Resend, RetrySequence
from pytest_llmfault._analysis.wording import count, describe_failure, seconds
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.findings import Cause, Finding
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Scenario
from pytest_llmfault._model.targets import Target
from pytest_llmfault._model.validation import check_count, check_flag, check_seconds
from pytest_llmfault._specs.backoff import Backoff, wait_range, with_jitter_past_the_cap
from pytest_llmfault._specs.defaults import behaviour, retries
from pytest_llmfault._specs.ranges import Range, Seconds, as_range, checked_list, checked_seconds
from pytest_llmfault._specs.retry_scenarios import around_max_attempts, around_time_limits
from pytest_llmfault._specs.rules import Rule
from pytest_llmfault._specs.spec import (
    LONGEST_WAIT,
    Complaint,
    Evidence,
    Excused,
    Omission,
    Spec,
    check_given,
    set_fields,
    set_triggers,
)

PERMANENT_FAULT = Rule(
    "retry-permanent-fault",
    retries.PERMANENT_RETRIED.message,
    f"{retries.PERMANENT_RETRIED.fix} If this fault is retried on purpose, add it to on=.",
    explained_by=(Cause(retries.PERMANENT_RETRIED.id, "inference"),),
    points_at="retry decision",
)
TOO_MANY = Rule(
    "retry-too-many-attempts",
    "A request was sent more often than max_attempts allows.",
    "Count the first try as an attempt: an SDK's max_retries=2 makes 3 attempts.",
    explained_by=(Cause(PERMANENT_FAULT.id),),
    points_at="retry decision",
)
MULTIPLIED = Rule(
    "retry-multiplied-by-sdk",
    "The SDK retries inside each of the application's tries, which passes max_attempts.",
    retries.STACKED_RETRIES.fix,
    explained_by=(Cause(PERMANENT_FAULT.id),),
    points_at="retry decision",
)
# A breaker that opens too soon ends retries too soon, but only after other failures.
_EARLY_BREAKER = Cause("breaker-opened-early", "search")
TOO_FEW = Rule(
    "retry-too-few-attempts",
    "The application gave up with attempts to spare.",
    "Raise the application's limit. If a time limit or a breaker ends its retries, declare that"
    " with deadline= or specs.Breaker.",
    explained_by=(*behaviour.NEVER_GOT_THERE, _EARLY_BREAKER),
    points_at="retry decision",
)
# A new kind of fault may have met what the application takes for its last attempt.
_OUT_OF_ATTEMPTS = Cause(TOO_FEW.id, "search")
MISSING = Rule(
    "retry-missing",
    "A fault that calls for a retry got none.",
    "Retry timeouts, connection errors, 429 and every 5xx, for each SDK in use. If this fault is"
    " left out on purpose, list those that are retried in on=.",
    explained_by=(*behaviour.NEVER_GOT_THERE, _EARLY_BREAKER, _OUT_OF_ATTEMPTS),
)
PAST_DEADLINE = Rule(
    "retry-past-deadline",
    "The application retried when its deadline had already passed.",
    "Compare the time spent since the first attempt with the deadline before each retry.",
    explained_by=(behaviour.TIMERS_BLOCKED,),
    points_at="retry decision",
)
WAIT_TOO_SHORT = Rule(
    "retry-wait-too-short",
    "A retry came sooner than the backoff allows.",
    "Check the first wait and that waits grow. If they are scaled down at random, declare that"
    " with Backoff(scale=...).",
    points_at="retry wait",
)
WAIT_TOO_LONG = Rule(
    "retry-wait-too-long",
    "A retry came later than the backoff allows.",
    "Check the first wait and the cap, and that each request starts its backoff afresh. If"
    " random time is added, declare that with Backoff(jitter=...).",
    explained_by=(Cause(behaviour.LOOP_BLOCKED.id),),
    points_at="retry wait",
)
# A single history cannot break this rule. `verify` compares several.
NO_JITTER = Rule(
    "retry-no-jitter",
    "The waits are declared random, and are the same under every seed.",
    "Add jitter from a generator that has no fixed seed, or clients that failed together will"
    " retry together. If the waits are meant to be fixed, drop jitter= and scale=, or the ranges"
    " in waits=.",
    points_at="retry wait",
)
_RESTORE_THE_WAIT = "Change this wait back, or if the new one is meant, put it in waits=."
_REPLACED = {retries.PERMANENT_RETRIED.id, retries.RETRY_STORM.id, retries.STACKED_RETRIES.id}


@final
@dataclass(frozen=True, repr=False)
class Retry(Spec):
    """Each request is tried up to `max_attempts` times on a target, SDK retries included.

    Faults that are "expected" to be resent, or those in `on`, must be retried, and "wrong" ones
    must not be. A wait lasts as long as Retry-After asks, unless `retry_after` is false, and
    otherwise fits `backoff`, or its entry in `waits`. The application may give up rather than wait
    past `deadline`, or for a Retry-After above `max_retry_after`. The deadline and each of the
    waits is a number of seconds, or a pair of the least and the most that it may be.
    """

    max_attempts: int
    _: KW_ONLY
    backoff: Backoff | None = None
    waits: Sequence[Seconds] = ()
    deadline: Seconds | None = None
    on: str | Iterable[str] | None = None
    retry_after: bool = True
    max_retry_after: float | None = None
    target: str | None = None

    rules = (
        MISSING,
        TOO_FEW,
        TOO_MANY,
        MULTIPLIED,
        PERMANENT_FAULT,
        WAIT_TOO_SHORT,
        WAIT_TOO_LONG,
        NO_JITTER,
        PAST_DEADLINE,
    )
    takes_services = True

    def __post_init__(self) -> None:
        check_count("max_attempts", self.max_attempts)
        if not isinstance(self.backoff, Backoff | None):
            raise TypeError(f"backoff={self.backoff!r} must be a specs.Backoff(...).")
        set_fields(self, waits=checked_list("waits", self.waits))
        if self.backoff and self.waits:
            raise ValueError("backoff= and waits= both describe the waits. Give only one of them.")
        if self.deadline is not None:
            set_fields(self, deadline=checked_seconds("deadline", self.deadline))
        check_given(check_seconds, max_retry_after=self.max_retry_after)
        check_flag("retry_after", self.retry_after)
        set_triggers(self, self.on)
        Target.parse(self.target)

    def scenarios(self, profile: AppProfile) -> Iterator[Scenario]:
        for endpoint in profile.matching(self.target):
            yield from around_max_attempts(self.max_attempts, endpoint, profile)
            yield from around_time_limits(
                self._longest_retry_after, self.deadline, endpoint, profile
            )

    def how_to_exercise(self) -> str:
        where = f", target={self.target!r}" if self.target else ""
        fault = "a fault of on=" if self.on else f"faults.unavailable(times={self.max_attempts})"
        return f"No request met a fault to retry. Try llmfault.inject({fault}{where})."

    def excuses(self, complaint: Complaint, analysis: Analysis) -> bool:
        """On its target, the declared policy replaces the default rules that it speaks of."""
        if not isinstance(complaint, Finding):
            return False
        rule, attempts = complaint.rule, complaint.attempts
        replaced = (
            rule in _REPLACED
            or (rule == retries.TRANSIENT_UNHANDLED.id and not triggers(self.on, attempts[0]))
            or (rule == retries.RETRY_AFTER_IGNORED.id and not self.retry_after)
            or (rule == retries.NO_BACKOFF.id and bool(self.backoff or self.waits))
            or (rule == retries.SDK_RETRIED_PERMANENT.id and triggers(self.on, attempts[0]))
        )
        return replaced and self._target.matches(attempts[0].request)

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        sequences = analysis.sequences_on(self._target)
        sequences = [
            sequence
            for sequence in sequences
            if sequence.resends or sequence.last.outcome == "failed"
        ]
        judge = _RetryJudge(self, analysis, excused, self._left_to_the_sdk(sequences))
        for sequence in sequences:
            yield from judge.excess(sequence)
            yield from judge.ending(sequence)
            yield from judge.waits(sequence)

    def random_waits(self, analysis: Analysis) -> list[Resend]:
        """The retries whose waits the spec describes, and leaves room to vary."""
        sequences = analysis.sequences_on(self._target)
        left_to_the_sdk = self._left_to_the_sdk(sequences)
        found = []
        for sequence in sequences:
            ours = [
                r for r in sequence.resends if r.by_sdk == (sequence.destination in left_to_the_sdk)
            ]
            for n, resend in enumerate(ours):
                low, high = self._wait_range(n) or (0, 0)
                if resend.wait is not None and high - low > analysis.tolerance:
                    found.append(resend)
        return found

    def _wait_range(self, n: int) -> Range | None:
        """The least and the most that wait `n` may be, or None if the spec does not say."""
        if self.backoff:
            return wait_range(self.backoff, n)
        return as_range(self.waits[n]) if n < len(self.waits) else None

    @property
    def _longest_retry_after(self) -> float | None:
        """The longest Retry-After that must be waited for, or None if the spec does not say."""
        if self.max_retry_after is None and self.backoff:
            return self.backoff.max
        return self.max_retry_after

    def _left_to_the_sdk(self, sequences: list[RetrySequence]) -> set[Destination]:
        """The targets whose backoff is the SDK's, since `max_attempts` allows it only one round."""
        resends = [
            (sequence.destination, resend) for sequence in sequences for resend in sequence.resends
        ]
        filled = {
            destination
            for destination, resend in resends
            if 2 * (resend.attempt.sdk_retry + 1) > self.max_attempts
        }
        return filled - {destination for destination, resend in resends if not resend.by_sdk}


@dataclass(frozen=True)
class _RetryJudge:
    spec: Retry
    analysis: Analysis
    excused: Excused
    left_to_the_sdk: set[Destination]

    def _is_forbidden(self, attempt: Attempt) -> bool:
        return resend_advice(attempt) == "wrong" and not triggers(self.spec.on, attempt)

    def excess(self, sequence: RetrySequence) -> Evidence:
        if sequence.resends:
            yield "retries"
        if sequence.maybe_several:
            return
        own = [resend for resend in sequence.resends if not resend.by_sdk]
        if futile := [resend for resend in own if self._is_forbidden(resend.failed)]:
            yield retries.resent_in_vain(PERMANENT_FAULT, futile)
        sent, limit = len(sequence.attempts), self.spec.max_attempts
        if sent > limit:
            by_sdk = len(sequence.resends) - len(own)
            rule = MULTIPLIED if by_sdk and 0 < len(own) < limit else TOO_MANY
            observed = f"{sent} attempts"
            if by_sdk:
                observed += f", {by_sdk} of them SDK retries"
            yield rule.broken(
                sequence.attempts,
                expected=f"at most {count(limit, 'attempt')} on {sequence.destination}",
                observed=observed,
            )
        if self.spec.deadline is None:
            return
        _, deadline = as_range(self.spec.deadline)
        for resend in own:
            spent = self.analysis.let_go(resend.failed).time - sequence.first.started
            if spent > self.analysis.at_most(deadline):
                yield PAST_DEADLINE.broken(
                    (resend.failed, resend.attempt),
                    ruled_out=behaviour.loop_ran_freely(self.analysis),
                    expected=f"no retry after the deadline of {seconds(deadline)}",
                    observed=f"{describe_failure(resend.failed)} ended {seconds(spent)} after"
                    " the first attempt began, and was retried",
                )
                return

    def ending(self, sequence: RetrySequence) -> Evidence:
        last, sent = sequence.last, len(sequence.attempts)
        if last.outcome != "failed" or self.analysis.was_interrupted(sequence):
            return
        if self._is_forbidden(last):
            yield "does not retry permanent faults"
        elif not triggers(self.spec.on, last):
            return
        elif max(sent, _spent(sequence)) >= self.spec.max_attempts:
            yield "stops at max_attempts"
        elif reason := self._reason_to_stop(sequence):
            yield reason
        elif not (
            sequence.maybe_longer
            or self.analysis.lost_race(sequence)
            or self.analysis.was_overtaken(sequence)
        ):
            retried = {fault_met(resend.failed) for resend in sequence.resends}
            kinds = {fault.kind for fault in retried if fault}
            fault = fault_met(last)
            failed_before = any(
                attempt.outcome == "failed" and attempt.dependency == last.dependency
                for attempt in self.analysis.record.all_attempts[: last.number - 1]
            )
            rule = TOO_FEW if fault and fault.kind in kinds else MISSING
            ruled_out = []
            if not failed_before:
                ruled_out.append(_EARLY_BREAKER)
            if not sequence.resends:
                ruled_out.append(_OUT_OF_ATTEMPTS)
            yield rule.broken(
                sequence.attempts,
                ruled_out=ruled_out,
                expected=f"up to {self.spec.max_attempts} attempts on {sequence.destination}",
                observed=f"{count(sent, 'attempt')}, and none after {describe_failure(last)}",
            )

    def _reason_to_stop(self, sequence: RetrySequence) -> str | None:
        spec, last = self.spec, sequence.last
        fault, asked = fault_met(last), retry_after_of(last) or 0
        if fault and header_of(fault, "x-should-retry") == "false":
            return "obeys x-should-retry"
        longest = spec._longest_retry_after
        if spec.retry_after and asked > (LONGEST_WAIT if longest is None else longest):
            return "gives up on a long Retry-After"
        # If the next wait is not declared, it may be twice the longest so far, and 2 s more.
        waited = max((resend.wait or 0 for resend in sequence.resends), default=0)
        _, wait = spec._wait_range(len(sequence.resends)) or (0, 2 * waited + 2)
        until = self.analysis.moved_on(last)
        due = max(end_of(last).time + max(wait, asked), until.time)
        if spec.deadline is not None:
            call = self.analysis.call_of(last)
            began = call.started if call else sequence.first.started
            if self.analysis.at_most(due - began) >= as_range(spec.deadline)[0]:
                return "gives up at the deadline"
        return "yields to another spec" if self._is_excused("retry", last, until, due) else None

    def _is_excused(
        self, kind: Literal["retry", "wait"], failed: Attempt, until: Moment, due: float
    ) -> bool:
        target, call = Target(failed.provider, failed.model), self.analysis.call_of(failed)
        return self.excused(Omission(kind, target, call, failed, end_of(failed), until, due))

    def waits(self, sequence: RetrySequence) -> Evidence:
        by_sdk = sequence.destination in self.left_to_the_sdk
        # Policies differ on whether a wait that we do not judge, such as a Retry-After, advances
        # the backoff. Its position is therefore only known to lie between these two.
        fewest = most = 0
        for resend in sequence.resends:
            asked = retry_after_of(resend.failed)
            if asked and self.spec.retry_after:
                yield "waits for Retry-After"
            if resend.by_sdk != by_sdk:
                continue
            if self._follows_backoff(resend, asked):
                if self.spec._wait_range(most) and not sequence.maybe_longer:
                    yield "backs off"
                    if finding := self._misfit(resend, fewest, most):
                        yield finding
                        return
                fewest += 1
            most += 1

    def _follows_backoff(self, resend: Resend, asked: float | None) -> bool:
        if resend.wait is None or not resend.direct or not triggers(self.spec.on, resend.failed):
            return False
        if asked is None:
            return True
        return not self.spec.retry_after and resend.wait < asked - self.analysis.tolerance

    def _misfit(self, resend: Resend, fewest: int, most: int) -> Finding | None:
        assert resend.wait is not None
        ranges = [*filter(None, map(self.spec._wait_range, range(fewest, most + 1)))]
        low, high = min(least for least, _ in ranges), max(longest for _, longest in ranges)
        if resend.wait < low - self.analysis.tolerance:
            rule = WAIT_TOO_SHORT
        elif resend.wait > self.analysis.at_most(high):
            rule, start = WAIT_TOO_LONG, start_of(resend.attempt)
            if self.analysis.may_have_queued(resend.attempt):
                return None
            if self._is_excused("wait", resend.failed, start, start.time):
                return None
        else:
            return None
        span = seconds(low) if low == high else f"{seconds(low)} to {seconds(high)}"
        finding = rule.broken(
            (resend.failed, resend.attempt),
            expected=f"a wait of {span} after {describe_failure(resend.failed)}",
            observed=f"{resend.sender} waited {seconds(resend.wait)}",
        )
        if self.spec.backoff is None:
            return replace(finding, fix=_RESTORE_THE_WAIT)
        wider = with_jitter_past_the_cap(self.spec.backoff)
        if rule is WAIT_TOO_LONG and resend.wait <= wait_range(wider, most)[1]:
            fix = "max= bounds the jitter too. Apply the cap after the jitter, or if waits may"
            return replace(finding, fix=f"{fix} pass it, declare {wider!r}.")
        return finding


def jitter_scenarios(spec: Retry, profile: AppProfile) -> Iterator[Scenario]:
    """The scenario whose waits `verify` compares between seeds."""
    if endpoints := profile.matching(spec.target):
        endpoint = endpoints[0]
        failures = endpoint.inject(faults.unavailable(times=spec.max_attempts))
        yield endpoint.scenario("jitter", failures, profile.ask)


def _spent(sequence: RetrySequence) -> int:
    """The attempts used up, counting each earlier try as a full round of the SDK's retries.

    If the SDK gave up early, the retries that it did not make are lost to the application.
    """
    per_try = 1 + max(attempt.sdk_retry for attempt in sequence.attempts)
    return (
        per_try * sum(not resend.by_sdk for resend in sequence.resends)
        + sequence.last.sdk_retry
        + 1
    )
