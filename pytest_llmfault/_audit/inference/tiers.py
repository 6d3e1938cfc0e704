"""Infers `Degradation`."""

from collections.abc import Sequence
from typing import get_args

from pytest_llmfault._analysis.results import has_failed, label_of
from pytest_llmfault._analysis.tiers import Tier
from pytest_llmfault._audit.behaviour import Behaviour
from pytest_llmfault._audit.inference.prober import Prober
from pytest_llmfault._model.scenarios import Outage
from pytest_llmfault._model.snapshots import Reader
from pytest_llmfault._specs.degradation.spec import Degradation
from pytest_llmfault._specs.spec import DOWN

_TIERS: tuple[Tier, ...] = get_args(Tier)


def infer(
    prober: Prober, behaviours: Sequence[Behaviour], field: Reader | None
) -> list[Degradation]:
    if any(behaviour.is_endless for behaviour in behaviours):
        return []
    new_calls = behaviours[0].profile.new_calls()
    ask, other = next(new_calls), next(new_calls)
    *_, healthy, repeated = prober.play(ask, Outage(DOWN), ask).provenance
    *_, new = prober.play(Outage(DOWN), other).provenance
    seen = {"full"}
    if not new.failed:
        seen.add("static")
    is_as_before = repeated.result.text == healthy.result.text != new.result.text
    if not repeated.failed and (repeated.reused or is_as_before):
        seen.add("cached")

    reduced = []
    if field:
        calls = (call for analysis in prober.evidence() for call in analysis.record.calls)
        seen |= {label_of(c.snapshot.read(field), _TIERS) for c in calls if not has_failed(c)}
        for behaviour in behaviours:
            *_, call = prober.play(*behaviour.endpoint.setup, behaviour.profile.ask).record.calls
            if (
                behaviour.endpoint.setup
                and not has_failed(call)
                and label_of(call.snapshot.read(field), _TIERS) == "reduced"
            ):
                reduced.append(behaviour.target)
    if seen == {"full"}:
        prober.notes.append("When every model is down, the call fails: there is no lesser answer.")
        return []
    if (
        not field
        and healthy.call.snapshot.text is None
        and healthy.call.snapshot.type_name != "list"
    ):
        prober.notes.append(
            f"No field of the result was seen to say {', '.join(_TIERS[:-1])} or {_TIERS[-1]}, so "
            "the policy does not check how a result is labelled. Name such a field with --tier."
        )
    tiers = (tier for tier in _TIERS if tier in seen)
    return [Degradation(*tiers, tier=field, reduced=reduced)]
