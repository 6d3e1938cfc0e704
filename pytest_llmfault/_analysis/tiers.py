"""The tier that a call served, as far as its traffic and its result show."""

from typing import Any, Literal, get_args

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import (
    destination_of,
    instructions_of,
    is_embedding,
    may_be_whole,
)
from pytest_llmfault._analysis.provenance import Served
from pytest_llmfault._analysis.tools import early_stop
from pytest_llmfault._model.events import Attempt, Call

Tier = Literal["full", "reduced", "cached", "partial", "static"]
TIERS = get_args(Tier)


def inferred_tier(served: Served, analysis: Analysis) -> str:
    """Infers any tier but "reduced": only the user knows which models are the lesser ones."""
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
    if hands_replies_on(call, analysis):
        return "static"
    received = [a for a in call.attempts if a.end_order and a.end_order < call.end_order]
    # An embedding only prepares for an answer, unless it is all that the call asked for.
    received = [a for a in received if not is_embedding(a)] or received
    if received and received[-1].outcome == "ok":
        return "full"  # the application rewrites its replies
    last = received[-1] if received else None
    if last and any(a.outcome == "ok" and _is_same_job(a, last) for a in received):
        return "partial"
    return "static" if call.attempts or analysis.provenance.is_new(call) else "cached"


def hands_replies_on(call: Call[Any], analysis: Analysis) -> bool:
    """Whether the control's results hold the markers of their replies, so that ours would too."""
    samples = analysis.samples(call)
    return bool(samples) and all(
        any(source.source == "synthetic" for source in sample.fresh) for sample in samples
    )


def _is_same_job(one: Attempt, other: Attempt) -> bool:
    return (destination_of(one), instructions_of(one)) == (
        destination_of(other),
        instructions_of(other),
    )
