"""Infers `Retry`: the attempts, the backoff, Retry-After and a deadline."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.wording import seconds
from pytest_llmfault._audit.behaviour import Behaviour
from pytest_llmfault._audit.inference import curves
from pytest_llmfault._audit.inference.drafts import (
    Draft,
    WeakerSpec,
    causes_of,
    causing_kinds,
    join_names,
    without,
)
from pytest_llmfault._audit.inference.limits import (
    LONGEST,
    bisecting,
    digits,
    find_limit,
    round_off,
)
from pytest_llmfault._audit.prober import Prober, RandomEnd, longest_sequence
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.scenarios import Action, Inject
from pytest_llmfault._specs import retry as rules
from pytest_llmfault._specs.backoff import Backoff, wait_range
from pytest_llmfault._specs.retry import Retry
from pytest_llmfault._specs.spec import DOWN, LONGEST_WAIT
from pytest_llmfault._wire import asks_to_wait

_MOST_ATTEMPTS = 200
_SPOT_CHECKS = 3
# A range seen in 60 samples is widened by 17% at each end. A uniformly random wait then falls
# outside it in about one audit in ten thousand.
_SAMPLES, _WIDENING = 60, 0.17
_BRIEF = 0.05  # This time is shorter than any real wait or deadline.
_SLACK = 1e-3  # Waits that differ by less than this many seconds are equal.


@dataclass(frozen=True)
class RetryPattern:
    """How one model's requests are retried."""

    spec: Retry
    remark: str
    notes: tuple[str, ...]
    longest_wait: float


def pattern_of(prober: Prober, behaviour: Behaviour) -> RetryPattern | None:
    """Returns None if the application retries without limit."""
    return None if behaviour.is_endless else _RetryExperiment(prober, behaviour).pattern()


def drafts(prober: Prober, patterns: dict[str, RetryPattern | None]) -> list[Draft]:
    if unlimited := [target for target, pattern in patterns.items() if pattern is None]:
        prober.notes.append(f"No limit was found to the attempts on {join_names(unlimited)}.")
    known = {target: pattern for target, pattern in patterns.items() if pattern}
    prober.notes += (note for pattern in known.values() for note in pattern.notes)
    alike = {pattern.spec for pattern in known.values()}
    if not unlimited and len(alike) == 1:
        remarks = {f"{name}: {pattern.remark}": pattern.remark for name, pattern in known.items()}
        distinct = set(remarks.values())
        lines = distinct if len(distinct) == 1 else [line for line in remarks if remarks[line]]
        return [Draft(alike.pop(), _loosen, "\n".join(lines))]
    return [Draft(replace(h.spec, target=name), _loosen, h.remark) for name, h in known.items()]


class _RetryExperiment:
    def __init__(self, prober: Prober, behaviour: Behaviour) -> None:
        self._prober, self._behaviour = prober, behaviour
        self._notes: list[str] = []
        # The experiment uses the fault that is retried most, and prefers one that takes no time.
        plain = (r for r in behaviour.reactions if r.fault.resend == "expected")
        best = max(plain, key=lambda r: (r.attempts, r.fault == DOWN, -r.seconds))
        self._fault, self._seen = best.fault, best.attempts
        # If the application retries around the SDK, each of its tries makes this many attempts.
        rounds = best.attempts - best.by_sdk
        self._inner = behaviour.endpoint.sdk_attempts if best.by_sdk and rounds > 1 else 1
        self._lasting = replace(best.fault, times=_MOST_ATTEMPTS)

    def pattern(self) -> RetryPattern | None:
        quickest = self._pinned("lowest", self._lasting)
        attempts = max(self._attempts(quickest), self._seen)
        if attempts >= _MOST_ATTEMPTS:
            return None
        if attempts <= 1:
            return RetryPattern(Retry(1), "", (), 0)
        backoff = self._backoff(self._waits(quickest))
        honoured, remark = self._longest_wait()
        deadline = self._deadline(attempts, honoured, self._waits(quickest))
        highest = wait_range(backoff, attempts)[1] if backoff else math.inf
        if backoff and backoff.max is None:
            highest = wait_range(backoff, len(self._waits(quickest)) - 1)[1]
            if highest <= honoured < min(LONGEST_WAIT, deadline or math.inf):
                # With this cap, the spec lets the application give up on a longer Retry-After.
                backoff = replace(backoff, max=honoured)
            elif backoff.factor > 1:
                self._notes.append(
                    "The attempts run out before the waits reach a cap, so the policy states none."
                )
        spec = Retry(attempts, backoff=backoff, deadline=deadline)
        return RetryPattern(spec, remark, tuple(self._notes), max(highest, honoured))

    def _actions(self, *script: Fault) -> tuple[Action, ...]:
        behaviour = self._behaviour
        return *behaviour.endpoint.setup, Inject(script, behaviour.target), behaviour.profile.ask

    def _pinned(self, end: RandomEnd, *script: Fault) -> Analysis:
        return self._prober.play_pinned(end, *self._actions(*script))

    def _attempts(self, analysis: Analysis) -> int:
        sequence = longest_sequence(self._behaviour.target, analysis)
        return len(sequence.attempts) if sequence else 0

    def _waits(self, analysis: Analysis) -> list[float]:
        """Returns the application's own waits, or the SDK's if only the SDK retries."""
        sequence = longest_sequence(self._behaviour.target, analysis)
        resends = sequence.resends if sequence else []
        resends = [resend for resend in resends if not resend.by_sdk] or resends
        return [resend.wait for resend in resends if resend.wait is not None and resend.direct]

    def _sample(self, seeds: range) -> list[list[float]]:
        actions = self._actions(self._lasting)
        return [self._waits(self._prober.play(*actions, seed=seed)) for seed in seeds]

    def _backoff(self, lowest: list[float]) -> Backoff | None:
        highest = self._waits(self._pinned("highest", self._lasting))
        ranges = [(min(pair), max(pair)) for pair in zip(lowest, highest, strict=False)]
        samples = self._sample(range(_SPOT_CHECKS))
        if not any(wait > _SLACK for series in (highest, *samples) for wait in series):
            return None
        uses_random = all(
            low - _SLACK <= wait <= high + _SLACK
            for series in samples
            for wait, (low, high) in zip(series, ranges, strict=False)
        )
        if uses_random and ranges and (curve := curves.exact_curve(ranges)):
            return curve
        if uses_random and ranges and (curve := curves.curve_with_late_jitter(ranges)):
            self._notes.append(
                "Jitter is added after the cap, and the policy's scale= makes room for that."
            )
            return curve
        if all(series == lowest for series in (highest, *samples)):
            waits = join_names([seconds(wait) for wait in lowest])
            self._notes.append(
                f"The policy states no backoff, as no exponential curve gives {waits}."
            )
            return None
        self._notes.append(
            f"The backoff is a loose fit around {_SAMPLES} samples. Put in the true values."
        )
        series = [lowest, highest, *self._sample(range(_SAMPLES))]
        columns = ([s[n] for s in series if n < len(s)] for n in range(max(map(len, series))))
        return curves.enclosing_curve([_widened(min(each), max(each)) for each in columns])

    def _longest_wait(self) -> tuple[float, str]:
        """Returns the longest Retry-After that the application waits for, and a remark on it."""

        def waits_after(retry_after: float) -> list[float]:
            """One wait of each layer, since a loop around the SDK may not read the header."""
            told = faults.rate_limit(retry_after=retry_after, times=self._inner)
            sequence = longest_sequence(self._behaviour.target, self._pinned("lowest", told))
            return [resend.wait or 0 for resend in sequence.resends] if sequence else []

        def wait_after(retry_after: float) -> float | None:
            return min(waits_after(retry_after), default=None)

        plain_waits = waits_after(_BRIEF)
        if not plain_waits or not asks_to_wait(self._behaviour.endpoint.request):
            return 0, ""
        limit = find_limit(bisecting(lambda asked: (wait_after(asked) or 0) < asked - _SLACK))
        if limit is None:
            return math.inf, "Honours any Retry-After."
        if wait_after(LONGEST) is None and wait_after(limit + 1) is None:
            return limit, f"Honours Retry-After up to {seconds(limit)}, and gives up beyond."
        if limit <= max(plain_waits) + 0.1:  # Its usual wait alone is about this long.
            if self._inner > 1:
                return 0, "Ignores Retry-After, except in the SDK's retries."
            return 0, "Ignores Retry-After."
        return limit, f"Ignores a Retry-After above {seconds(limit)}."

    def _deadline(self, attempts: int, honoured: float, waits: list[float]) -> float | None:
        """Uses up time with a slow reply or a Retry-After, and sees whether retries still come."""
        if self._inner > 1:
            return self._deadline_around_the_sdk(waits)
        if (limit := self._time_limit(faults.trickle, attempts=2)) is not None:
            return min(limit, round_off(limit + sum(waits[:1]), 1), key=_roundest)
        if attempts <= 2 or not honoured:
            return None
        limit = self._time_limit(lambda t: faults.rate_limit(retry_after=min(t, honoured)), 3)
        if limit is None:
            return None
        with_wait = round_off(limit + sum(waits[1:2]), 1)
        best = min(limit, with_wait, key=_roundest)
        # Retry-After is sent in whole seconds, so a deadline of 30 that excludes its end reads as
        # 29. Above 10 seconds, the round number is far more likely to be the one in the code.
        if best > 10 and not _is_round(best) and _is_round(with_wait + 1):
            return with_wait + 1
        return best

    def _deadline_around_the_sdk(self, waits: list[float]) -> float | None:
        """The SDK knows of no deadline, so only the application's first retry can show one."""

        def gives_up(time: float) -> bool:
            """The SDK spends the time on Retry-After, which is sent in whole seconds."""
            retries = self._inner - 1
            whole = min(max(int(time), retries), retries * LONGEST_WAIT)
            shares = ((whole + n) // retries for n in range(retries))
            script = *(faults.rate_limit(retry_after=each) for each in shares), self._fault
            return self._attempts(self._pinned("lowest", *script)) <= self._inner

        if not gives_up(LONGEST) or gives_up(0) or not (limit := find_limit(bisecting(gives_up))):
            return None
        # The deadline may include its end, or count the wait that is to come.
        near = (limit, limit - 1, *(round(limit + n + sum(waits[:1])) for n in (0, -1)))
        return next(filter(_is_round, near), limit)

    def _time_limit(self, delay: Callable[[float], Fault], attempts: int) -> float | None:
        """Finds how long `delay` must last before fewer than `attempts` are made.

        Some libraries count the coming wait against the deadline, so it may be that much longer.
        """

        def gives_up(time: float) -> bool:
            script = delay(time), replace(self._fault, times=attempts - 1)
            return self._attempts(self._pinned("lowest", *script)) < attempts

        if gives_up(LONGEST) and not gives_up(_BRIEF):
            return find_limit(bisecting(gives_up)) or LONGEST
        return None


def _is_round(number: float) -> bool:
    """People mostly choose deadlines that are multiples of five seconds."""
    return number % 5 == 0


def _roundest(number: float) -> tuple[int, bool]:
    return digits(number), not _is_round(number)


def _widened(low: float, high: float) -> tuple[float, float]:
    margin = (high - low) * _WIDENING
    return max(low - margin, 0), high + margin


def _loosen(spec: Retry, findings: Sequence[Finding]) -> WeakerSpec:
    broken = {finding.rule for finding in findings}
    where = f" on {spec.target}" if spec.target else ""
    if rules.PAST_DEADLINE.id in broken:
        note = f"Some retries{where} stop after {seconds(spec.deadline or 0)}, and others go on."
        return replace(spec, deadline=None), note
    misfits = [b for b in findings if b.rule in (rules.WAIT_TOO_LONG.id, rules.WAIT_TOO_SHORT.id)]
    if misfits:
        note = (
            f"The policy states no backoff, as the waits{where} differ after {causes_of(misfits)}."
        )
        return replace(spec, backoff=None), note
    lacking = [b for b in findings if b.rule in (rules.MISSING.id, rules.TOO_FEW.id)]
    if on := without(spec.on, causing_kinds(lacking)):
        return replace(spec, on=on), (
            f"Fewer than {spec.max_attempts} attempts{where} follow {causes_of(lacking)}, so the "
            "policy does not demand retries after those faults."
        )
    return None
