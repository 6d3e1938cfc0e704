"""Metrics and load runs as plain data."""

from itertools import count
from typing import Any

from pytest_llmfault._checks import Analysis
from pytest_llmfault._checks.metrics import Metrics, measure
from pytest_llmfault._checks.tiers import inferred_tier

Data = dict[str, Any]

_MOST_BUCKETS = 120
# Named one by one, so that a change to `Metrics` cannot change the stored format unseen.
_FIGURES = (
    *("calls", "attempts", "attempts_per_call", "retry_rate", "fallback_rate"),
    *("p50", "p95", "p99", "healthy_p95", "tokens", "wasted_tokens"),
    *("peak_rps", "peak_concurrency"),
)


def rounded(number: float | None) -> float | None:
    return None if number is None else round(number, 6)


def metrics_data(metrics: Metrics) -> Data:
    return {
        **{name: rounded(getattr(metrics, name)) for name in _FIGURES},
        "tiers": {name: rounded(share) for name, share in metrics.tiers.items()},
        "flags": metrics.flags,
    }


def load_data(analysis: Analysis, during: tuple[int, int]) -> Data:
    """Counts a load's requests by when they began, and its calls by when they ended."""
    began, ended = during
    attempts = [a for a in analysis.record.attempts if began < a.start_order < ended]
    served = [one for one in analysis.provenance if began < one.call.start_order < ended]
    start = min((one.call.started for one in served), default=0)
    end = max([start, *(one.call.ended for one in served), *(a.started for a in attempts)])
    widths = (step * 10**power for power in count() for step in (1, 2, 5))
    width = next(width for width in widths if end - start < width * _MOST_BUCKETS)

    def bucket(at: float) -> int:
        return max(int(round(at - start, 6) // width), 0)

    names = "requests_ok", "requests_failed", "calls_full", "calls_degraded", "calls_failed"
    series = {name: [0] * (bucket(end) + 1) for name in names}
    for attempt in attempts:
        series["requests_ok" if attempt.outcome == "ok" else "requests_failed"][
            bucket(attempt.started)
        ] += 1
    for one in served:
        tier = inferred_tier(one, analysis)
        name = f"calls_{tier}" if tier in ("full", "failed") else "calls_degraded"
        series[name][bucket(one.call.ended)] += 1
    return {
        "started": rounded(start),
        "ended": rounded(end),
        "bucket_seconds": width,
        "series": series,
        "metrics": metrics_data(measure(analysis.record, during=during, analysis=analysis)),
    }
