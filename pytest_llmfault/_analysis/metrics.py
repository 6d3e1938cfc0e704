"""A history in numbers."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, final

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import destination_of
from pytest_llmfault._analysis.breakers import (
    BreakerChange,
    Refused,
    breaker_changes,
    traffic_by_target,
)
from pytest_llmfault._analysis.provenance import TracedResult
from pytest_llmfault._analysis.results import label_of
from pytest_llmfault._analysis.steps import Step
from pytest_llmfault._analysis.tiers import TIERS, inferred_tier
from pytest_llmfault._analysis.tools import calls_with_tool_faults
from pytest_llmfault._analysis.wording import count, seconds
from pytest_llmfault._model.events import Attempt, Record
from pytest_llmfault._model.validation import check_function

_HIGH_RETRY_RATE, _HIGH_FALLBACK_RATE, _SLOW_P95 = 0.2, 0.1, 1.5


@final
@dataclass(frozen=True, kw_only=True)
class Metrics:
    """Rates run from 0 to 1, and times are seconds. Figures per call are None without calls."""

    calls: int
    attempts: int
    attempts_per_call: float | None
    retry_rate: float  # of the steps
    fallback_rate: float  # of the steps, those sent past an open breaker included
    breaker_changes: list[BreakerChange]
    p50: float | None
    p95: float | None
    p99: float | None
    healthy_p95: float | None  # of the calls that met no fault, in a request or a tool
    tiers: dict[str, float]
    tokens: int
    tokens_by_model: dict[str, int]  # by "provider/model", the greatest first
    wasted_tokens: int  # spent on replies that were broken, abandoned or beaten in a race
    peak_rps: int
    peak_concurrency: int

    @property
    def flags(self) -> list[str]:
        """What a reader of a report should look at."""
        flags = []
        if self.retry_rate > _HIGH_RETRY_RATE:
            flags.append(f"retry rate {self.retry_rate:.0%} is above {_HIGH_RETRY_RATE:.0%}")
        if self.fallback_rate > _HIGH_FALLBACK_RATE:
            flags.append(
                f"fallback rate {self.fallback_rate:.0%} is above {_HIGH_FALLBACK_RATE:.0%}"
            )
        healthy = self.healthy_p95
        if self.p95 is not None and healthy is not None and self.p95 > _SLOW_P95 * healthy:
            flags.append(
                f"p95 {seconds(self.p95)} is more than {_SLOW_P95 - 1:.0%} above the healthy "
                f"{seconds(healthy)}"
            )
        return flags

    def __str__(self) -> str:
        rows = {"calls": f"{self.calls}", "attempts": f"{self.attempts}"}
        if self.p50 is not None and self.p95 is not None and self.p99 is not None:
            rows["attempts"] += f" ({self.attempts_per_call:.2f} a call)"
            rows["p50, p95, p99"] = ", ".join(map(seconds, (self.p50, self.p95, self.p99)))
            rows["tiers"] = ", ".join(f"{name} {share:.0%}" for name, share in self.tiers.items())
        rows |= {
            "retry rate": f"{self.retry_rate:.0%}",
            "fallback rate": f"{self.fallback_rate:.0%}",
            "breaker changes": f"{len(self.breaker_changes)}",
            "tokens": f"{self.tokens} ({self.wasted_tokens} wasted)",
        }
        if len(self.tokens_by_model) > 1:
            rows["tokens by model"] = ", ".join(f"{m} {n}" for m, n in self.tokens_by_model.items())
        rows |= {
            "peak": f"{count(self.peak_rps, 'request')} a second, {self.peak_concurrency} at once",
        }
        lines = [f"{name:<16} {value}" for name, value in rows.items()]
        return "\n".join([*lines, *(f"! {flag}" for flag in self.flags)])


def measure(
    record: Record,
    *,
    during: tuple[float, float] = (0, math.inf),
    tier: Callable[[Any], object] | None = None,
    analysis: Analysis | None = None,
) -> Metrics:
    """Measures everything that began between the two orders of `during`."""
    if tier is not None:
        check_function("tier", tier, "from a call's result to its tier")
    analysis = analysis or Analysis(record)
    began, ended = during
    attempts = [a for a in record.attempts if began < a.start_order < ended]
    steps = [step for step in analysis.steps if began < step.sequences[0].first.start_order < ended]
    traced = [one for one in analysis.provenance if began < one.call.start_order < ended]
    calls = [one.call for one in traced]
    durations = sorted(call.duration for call in calls)
    healthy = [call for call in calls if call.attempts and all(map(_is_clean, call.attempts))]
    healthy = [call for call in healthy if call.number not in calls_with_tool_faults(analysis)]
    healthy = [call for call in healthy if not analysis.service_failures(call)]
    tiers = Counter(_tier(one, analysis, tier) for one in traced)
    tokens = Counter[str]()
    for attempt in attempts:
        tokens[str(destination_of(attempt))] += _tokens(attempt)
    since = attempts[0].started if attempts else math.inf
    return Metrics(
        calls=len(calls),
        attempts=len(attempts),
        attempts_per_call=sum(len(call.attempts) for call in calls) / len(calls) if calls else None,
        retry_rate=_share([any(sequence.resends for sequence in step.sequences) for step in steps]),
        fallback_rate=_share(_fell_back(steps, analysis)),
        breaker_changes=[change for change in breaker_changes(analysis) if change.at >= since],
        p50=_percentile(durations, 50),
        p95=_percentile(durations, 95),
        p99=_percentile(durations, 99),
        healthy_p95=_percentile(sorted(call.duration for call in healthy), 95),
        tiers={name: number / len(calls) for name, number in tiers.most_common()},
        tokens=tokens.total(),
        tokens_by_model=dict((+tokens).most_common()),
        wasted_tokens=sum(_tokens(a) for a in attempts if _was_wasted(a, analysis)),
        peak_rps=_peak_rps(attempts),
        peak_concurrency=_peak_concurrency(attempts),
    )


def _is_clean(attempt: Attempt) -> bool:
    return attempt.fault is None and attempt.outcome == "ok"


def _tier(traced: TracedResult, analysis: Analysis, tier: Callable[[Any], object] | None) -> str:
    if tier is None or traced.failed:
        return inferred_tier(traced, analysis)
    return label_of(traced.call.snapshot.read(tier), TIERS)


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / len(flags) if flags else 0.0


def _fell_back(steps: Sequence[Step], analysis: Analysis) -> list[bool]:
    opened = {change.target for change in breaker_changes(analysis)}
    diverted = {
        event.instead.number
        for target in opened
        for event in traffic_by_target(analysis)[target]
        if isinstance(event, Refused) and event.instead
    }
    return [len(step.sequences) > 1 or step.sequences[0].first.number in diverted for step in steps]


def _percentile(ordered: Sequence[float], percent: int) -> float | None:
    """Uses the nearest rank, so that the result is the duration of a real call."""
    return round(ordered[math.ceil(len(ordered) * percent / 100) - 1], 9) if ordered else None


def _tokens(attempt: Attempt) -> int:
    reply, intact = attempt.reply, attempt.intact
    if reply is None:
        return 0
    if intact and not reply.usage.output_tokens:
        # The reply broke off before it reported its usage, but what was generated is paid for.
        share = len(reply.text) / len(intact.text) if intact.text else 0
        return intact.usage.input_tokens + round(intact.usage.output_tokens * share)
    return reply.usage.input_tokens + reply.usage.output_tokens


def _was_wasted(attempt: Attempt, analysis: Analysis) -> bool:
    if attempt.outcome != "ok":
        return True
    traced = analysis.provenance.by_call.get(attempt.call or 0)
    rivals = traced.fresh if traced else ()
    conversation = analysis.conversation_number(attempt)
    return all(a.number != attempt.number for a in rivals) and any(
        analysis.conversation_number(a) == conversation for a in rivals
    )


def _peak_rps(attempts: Sequence[Attempt]) -> int:
    starts = [attempt.started for attempt in attempts]
    windows = (bisect_left(starts, round(at + 1, 9)) - index for index, at in enumerate(starts))
    return max(windows, default=0)


def _peak_concurrency(attempts: Sequence[Attempt]) -> int:
    edges = [(attempt.start_order, 1) for attempt in attempts]
    edges += [(attempt.end_order, -1) for attempt in attempts if attempt.end_order]
    return max(accumulate(step for _, step in sorted(edges)), default=0)
