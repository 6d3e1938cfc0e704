"""The tier that a call served, as far as its traffic and its result show."""

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import may_be_whole
from pytest_llmfault._checks.analysis.provenance import Served
from pytest_llmfault._checks.specs.tools_stops import early_stop


def inferred_tier(served: Served, analysis: Analysis) -> str:
    """Never "reduced": only the application's owner knows which models count as such."""
    tier = _by_replies(served, analysis)
    return "partial" if tier in ("full", "static") and early_stop(served, analysis) else tier


def _by_replies(served: Served, analysis: Analysis) -> str:
    if served.failed:
        return "failed"
    if served.fresh:
        return "full" if any(map(may_be_whole, served.fresh)) else "partial"
    if served.reused:
        return "cached"
    call = served.call
    received = [a for a in call.attempts if a.end_order and a.end_order < call.end_order]
    last = received[-1] if received else None
    if last and last.outcome == "ok":
        return "full"  # the application rewrites its replies
    if any(attempt.outcome == "ok" for attempt in received):
        return "partial"
    return "static" if call.attempts or analysis.provenance.is_new(call) else "cached"
