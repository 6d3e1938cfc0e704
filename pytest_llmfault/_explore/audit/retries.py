"""Infers `Retry`: the attempts, the backoff, Retry-After and a deadline."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pytest_llmfault import faults
from pytest_llmfault._checks import Analysis
from pytest_llmfault._checks.directed.defaults import DOWN
from pytest_llmfault._checks.rules import Breach, seconds
from pytest_llmfault._checks.specs import retry as rules
from pytest_llmfault._checks.specs.backoff import Backoff, wait_range
from pytest_llmfault._checks.specs.retry import Retry
from pytest_llmfault._explore.audit import curves, dice
from pytest_llmfault._explore.audit.behaviour import Conduct
from pytest_llmfault._explore.audit.bench import Bench, longest_leg
from pytest_llmfault._explore.audit.drafts import Draft, Looser, blame, culprits, listed, without
from pytest_llmfault._explore.audit.limits import LONGEST, bisecting, digits, find_limit, tidy
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.scenarios import Action, Inject

_MOST_ATTEMPTS = 200
_SPOT_CHECKS = 3
# Past this share of the sampled range, a uniform wait has room once in some ten thousand audits.
_SAMPLES, _WIDENING = 60, 0.17
_GIVES_UP_FREELY_AT = 60  # what `Retry` takes for the longest wait, if no backoff says
_BRIEF = 0.05


@dataclass(frozen=True)
class Habit:
    """How one model's requests are retried."""

    spec: Retry
    remark: str
    notes: tuple[str, ...]
    longest_wait: float


def habit_of(bench: Bench, conduct: Conduct) -> Habit | None:
    """None if its retries have no limit."""
    return None if conduct.is_endless else _Probe(bench, conduct).habit()


def drafts(bench: Bench, habits: dict[str, Habit | None]) -> list[Draft]:
    if unlimited := [target for target, habit in habits.items() if habit is None]:
        bench.notes.append(f"No limit was found to the attempts on {listed(unlimited)}.")
    known = {target: habit for target, habit in habits.items() if habit}
    bench.notes += (note for habit in known.values() for note in habit.notes)
    alike = {habit.spec for habit in known.values()}
    if not unlimited and len(alike) == 1:
        remarks = {f"{name}: {habit.remark}": habit.remark for name, habit in known.items()}
        distinct = set(remarks.values())
        lines = distinct if len(distinct) == 1 else [line for line in remarks if remarks[line]]
        return [Draft(alike.pop(), _loosen, "\n".join(lines))]
    return [Draft(replace(h.spec, target=name), _loosen, h.remark) for name, h in known.items()]


class _Probe:
    def __init__(self, bench: Bench, conduct: Conduct) -> None:
        self._bench, self._conduct = bench, conduct
        self._notes: list[str] = []
        # The fault that is retried most, and among those one that takes no time.
        plain = (r for r in conduct.reactions if r.fault.resend == "expected")
        best = max(plain, key=lambda r: (r.attempts, r.fault == DOWN, -r.seconds))
        self._fault, self._seen = best.fault, best.attempts
        self._lasting = replace(best.fault, times=_MOST_ATTEMPTS)

    def habit(self) -> Habit | None:
        quickest = self._loaded("lowest", self._lasting)
        attempts = max(self._attempts(quickest), self._seen)
        if attempts >= _MOST_ATTEMPTS:
            return None
        if attempts <= 1:
            return Habit(Retry(1), "", (), 0)
        backoff = self._backoff(self._waits(quickest))
        patience, remark = self._patience()
        deadline = self._deadline(attempts, patience, self._waits(quickest))
        highest = wait_range(backoff, attempts)[1] if backoff else math.inf
        if backoff and backoff.max is None:
            highest = wait_range(backoff, len(self._waits(quickest)) - 1)[1]
            if highest <= patience < min(_GIVES_UP_FREELY_AT, deadline or math.inf):
                backoff = replace(backoff, max=patience)  # which lets it give up on a longer one
            elif backoff.factor > 1:
                self._notes.append(
                    "Backoff has no max=: the attempts run out before any cap shows."
                )
        spec = Retry(attempts, backoff=backoff, deadline=deadline)
        return Habit(spec, remark, tuple(self._notes), max(highest, patience))

    def _actions(self, *script: Fault) -> tuple[Action, ...]:
        conduct = self._conduct
        return *conduct.stop.way, Inject(script, conduct.target), conduct.terrain.ask

    def _loaded(self, end: dice.End, *script: Fault) -> Analysis:
        return self._bench.play_loaded(end, *self._actions(*script))

    def _attempts(self, analysis: Analysis) -> int:
        leg = longest_leg(self._conduct.target, analysis)
        return len(leg.attempts) if leg else 0

    def _waits(self, analysis: Analysis) -> list[float]:
        """The application's, or the SDK's if it alone retries."""
        leg = longest_leg(self._conduct.target, analysis)
        resends = leg.resends if leg else []
        resends = [resend for resend in resends if not resend.by_sdk] or resends
        return [resend.wait for resend in resends if resend.wait is not None and resend.direct]

    def _sample(self, seeds: range) -> list[list[float]]:
        actions = self._actions(self._lasting)
        return [self._waits(self._bench.play(*actions, seed=seed)) for seed in seeds]

    def _backoff(self, lowest: list[float]) -> Backoff | None:
        highest = self._waits(self._loaded("highest", self._lasting))
        ranges = [(min(pair), max(pair)) for pair in zip(lowest, highest, strict=False)]
        samples = self._sample(range(_SPOT_CHECKS))
        if not any(wait > 1e-3 for series in (highest, *samples) for wait in series):
            return None
        obeys_the_dice = all(
            low - 1e-3 <= wait <= high + 1e-3
            for series in samples
            for wait, (low, high) in zip(series, ranges, strict=False)
        )
        if obeys_the_dice and ranges and (curve := curves.exact_curve(ranges)):
            return curve
        if obeys_the_dice and ranges and (curve := curves.curve_with_late_jitter(ranges)):
            self._notes.append(
                "Backoff's scale= makes room for jitter that is added after the cap."
            )
            return curve
        if all(series == lowest for series in (highest, *samples)):
            waits = listed([seconds(wait) for wait in lowest])
            self._notes.append(f"Retry has no backoff=: no exponential curve gives {waits}.")
            return None
        self._notes.append(
            f"Backoff is a loose fit around {_SAMPLES} samples. Put in the true values."
        )
        series = [lowest, highest, *self._sample(range(_SAMPLES))]
        columns = ([s[n] for s in series if n < len(s)] for n in range(max(map(len, series))))
        return curves.enclosing_curve([_widened(min(each), max(each)) for each in columns])

    def _patience(self) -> tuple[float, str]:
        """The longest Retry-After that is waited for, and that in words."""

        def wait_after(told: float) -> float | None:
            analysis = self._loaded("lowest", faults.rate_limit(retry_after=told))
            leg = longest_leg(self._conduct.target, analysis)
            return leg.resends[0].wait if leg and leg.resends else None

        plain_wait = wait_after(_BRIEF)
        if plain_wait is None:
            return 0, ""
        limit = find_limit(bisecting(lambda told: (wait_after(told) or 0) < told - 1e-3))
        if limit is None:
            return math.inf, "Honours any Retry-After."
        if wait_after(LONGEST) is None and wait_after(limit + 1) is None:
            return (
                limit,
                f"Honours Retry-After up to {seconds(limit)}, and gives up beyond.",
            )
        if limit <= plain_wait + 0.1:
            return 0, "Ignores Retry-After."
        return limit, f"Ignores a Retry-After above {seconds(limit)}."

    def _deadline(self, attempts: int, patience: float, waits: list[float]) -> float | None:
        """Spends time in one way or another, and looks whether a failure is still retried."""
        spenders: list[tuple[Callable[[float], Fault], int]] = [(faults.trickle, 2)]
        if attempts > 2 and patience:
            spenders.append((lambda time: faults.rate_limit(retry_after=min(time, patience)), 3))
        for spend, needed in spenders:

            def gives_up(
                time: float, spend: Callable[[float], Fault] = spend, needed: int = needed
            ) -> bool:
                script = spend(time), replace(self._fault, times=needed - 1)
                return self._attempts(self._loaded("lowest", *script)) < needed

            if gives_up(LONGEST) and not gives_up(_BRIEF):
                limit = find_limit(bisecting(gives_up)) or LONGEST
                # Some libraries count the coming wait against the deadline.
                with_wait = tidy(limit + sum(waits[needed - 2 :][:1]), 1)
                best = min(limit, with_wait, key=_oddness)
                # Retry-After is sent in whole seconds, so a limit that excludes its end reads low.
                if needed == 3 and best > 10 and best % 5 and (with_wait + 1) % 5 == 0:
                    return with_wait + 1
                return best
        return None


def _oddness(number: float) -> tuple[int, bool]:
    return digits(number), number % 5 != 0


def _widened(low: float, high: float) -> tuple[float, float]:
    margin = (high - low) * _WIDENING
    return max(low - margin, 0), high + margin


def _loosen(spec: Retry, breaches: Sequence[Breach]) -> Looser:
    broken = {breach.rule for breach in breaches}
    where = f" on {spec.target}" if spec.target else ""
    if rules.PAST_DEADLINE.id in broken:
        note = f"Some retries{where} stop after {seconds(spec.deadline or 0)}, and others go on."
        return replace(spec, deadline=None), note
    misfits = [b for b in breaches if b.rule in (rules.WAIT_TOO_LONG.id, rules.WAIT_TOO_SHORT.id)]
    if misfits:
        note = f"Retry has no backoff=: the waits{where} differ after {blame(misfits)}."
        return replace(spec, backoff=None), note
    lacking = [b for b in breaches if b.rule in (rules.MISSING.id, rules.TOO_FEW.id)]
    if on := without(spec.on, culprits(lacking)):
        return replace(spec, on=on), (
            f"Retry's on= leaves out faults that deserve retries too: fewer than "
            f"{spec.max_attempts} attempts{where} followed {blame(lacking)}."
        )
    return None
