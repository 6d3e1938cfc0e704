"""The tier that a call served, as far as its traffic and its result show."""

from typing import Any, Literal, get_args

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.attempts import (
    destination_of,
    is_embedding,
    may_be_whole,
)
from pytest_llmfault._analysis.noise import Noise
from pytest_llmfault._analysis.provenance import TracedResult
from pytest_llmfault._analysis.tools import early_stop
from pytest_llmfault._model.events import Attempt, Call
from pytest_llmfault._model.values import Vector

Tier = Literal["full", "reduced", "cached", "partial", "static"]
TIERS = get_args(Tier)


def inferred_tier(traced: TracedResult, analysis: Analysis) -> str:
    """Infers any tier but "reduced": only the user knows which models are the lesser ones."""
    tier = _by_replies(traced, analysis)
    return "partial" if tier in ("full", "static") and early_stop(traced, analysis) else tier


def _by_replies(traced: TracedResult, analysis: Analysis) -> str:
    if traced.failed:
        return "failed"
    if has_made_up_vector(traced, analysis):
        return "partial" if traced.fresh or traced.reused else "static"
    if traced.fresh:
        return "full" if any(map(may_be_whole, traced.fresh)) else "partial"
    if traced.reused:
        return "cached"
    call = traced.call
    if hands_replies_on(call, analysis):
        return "static"
    received = [a for a in call.attempts if a.end_order and a.end_order < call.end_order]
    # An embedding only prepares for an answer, unless it is all that the call asked for.
    received = [a for a in received if not is_embedding(a)] or received
    if received and received[-1].outcome == "ok":
        return "full"  # the application rewrites its replies
    last = received[-1] if received else None
    if last and any(a.outcome == "ok" and _is_same_job(a, last, analysis.noise) for a in received):
        return "partial"
    return "static" if call.attempts or analysis.provenance.is_new(call) else "cached"


def hands_replies_on(call: Call[Any], analysis: Analysis) -> bool:
    """Whether the control's results hold the markers of their replies, so that ours would too."""
    samples = analysis.samples(call)
    return bool(samples) and all(
        any(source.source == "synthetic" for source in sample.fresh) for sample in samples
    )


def has_made_up_vector(traced: TracedResult, analysis: Analysis) -> bool:
    """Whether a call that lost an embedding returned numbers of its own, such as zeros, for it."""
    call = traced.call
    if traced.failed or not all(map(is_embedding, call.attempts)):
        return False
    if call.number not in calls_that_lost_a_request(analysis):
        return False
    samples, leaves = analysis.samples(call), call.snapshot.leaves
    if any(leaves == sample.call.snapshot.leaves for sample in samples):
        return False  # a cache has kept what the control got
    is_real = analysis.provenance.is_embedding
    usual = (leaf for sample in samples for leaf in sample.call.snapshot.leaves)
    places = {path for path, value in usual if analysis.healthy.provenance.is_embedding(value)}
    places |= {path for path, value in leaves if is_real(value)}
    if places:
        numbers = (value for path, value in leaves if path in places and _is_numeric(value))
        return not all(map(is_real, numbers))
    # Embeddings cannot be traced here, but this call got none, and no cache can have held one.
    has_vector = is_list_of_numbers(call) or any(isinstance(v, Vector) for _, v in leaves)
    got_none = not any(map(may_be_whole, call.attempts))
    return has_vector and got_none and analysis.provenance.is_new(call)


def is_list_of_numbers(call: Call[Any]) -> bool:
    leaves = call.snapshot.leaves
    return len(leaves) > 1 and all(not path and _is_numeric(value) for path, value in leaves)


def _is_numeric(value: object) -> bool:
    return isinstance(value, Vector | int | float) and not isinstance(value, bool)


@cached
def calls_that_lost_a_request(analysis: Analysis) -> set[int | None]:
    """The calls in which neither a retry nor a fallback got some request its whole reply."""
    lasts = (step.sequences[-1].last for step in analysis.steps)
    return {last.call for last in lasts if last.outcome != "ok"}


def _is_same_job(one: Attempt, other: Attempt, noise: Noise) -> bool:
    has_same_instructions = noise.instructions_of(one) == noise.instructions_of(other)
    return has_same_instructions and destination_of(one) == destination_of(other)
