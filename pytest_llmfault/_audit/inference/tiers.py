"""Infers `Degradation`."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from pytest_llmfault._analysis.results import has_failed, label_of
from pytest_llmfault._analysis.tiers import Tier
from pytest_llmfault._audit.behaviour import Behaviour
from pytest_llmfault._audit.inference.drafts import Draft, WeakerSpec
from pytest_llmfault._audit.prober import Prober
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.scenarios import Outage
from pytest_llmfault._model.values import leaves
from pytest_llmfault._specs.degradation import rules
from pytest_llmfault._specs.degradation.spec import Degradation
from pytest_llmfault._specs.spec import DOWN

_TIERS: tuple[Tier, ...] = get_args(Tier)


@dataclass(frozen=True)
class TierField:
    """The place in a result that names its tier."""

    key: str | int
    is_attribute: bool

    def __call__(self, result: Any) -> object:
        read: Any = getattr if self.is_attribute else operator.getitem
        try:
            return read(result, self.key)
        except (AttributeError, LookupError, TypeError):
            return None

    @property
    def _printed_as(self) -> str:
        """`Source` writes this in the printed test."""
        return "lambda result: result" + (
            f".{self.key}" if self.is_attribute else f"[{self.key!r}]"
        )


def drafts(
    prober: Prober, behaviours: Sequence[Behaviour], given: Callable[[Any], object] | None
) -> list[Draft]:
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

    results = [
        c.value for each in prober.evidence() for c in each.record.calls if not has_failed(c)
    ]
    field = given or _tier_field(healthy.call.value, results)
    reduced = []
    if field:
        seen |= {label_of(field(result), _TIERS) for result in results}
        for behaviour in behaviours:
            *_, call = prober.play(*behaviour.endpoint.setup, behaviour.profile.ask).record.calls
            if behaviour.endpoint.setup and label_of(field(call.value), _TIERS) == "reduced":
                reduced.append(behaviour.target)
    if seen == {"full"}:
        prober.notes.append("When every model is down, the call fails: there is no lesser answer.")
        return []
    if not field and not isinstance(healthy.call.value, str | list):
        prober.notes.append(
            f"No field of the result was seen to say {', '.join(_TIERS[:-1])} or {_TIERS[-1]}, so "
            "the policy does not check how a result is labelled. Name such a field with --tier."
        )
    tiers = (tier for tier in _TIERS if tier in seen)
    return [Draft(Degradation(*tiers, tier=field, reduced=reduced), _loosen)]


def _tier_field(healthy: object, results: Sequence[object]) -> TierField | None:
    for field in _fields(healthy):
        if all(label_of(field(result), _TIERS) in _TIERS for result in results):
            return field
    return None


def _fields(result: object) -> Iterator[TierField]:
    if isinstance(result, Mapping):
        yield from (TierField(key, False) for key in result if isinstance(key, str))
        return
    yield from (TierField(name, True) for name, _ in leaves(result) if name.isidentifier())
    if isinstance(result, tuple):
        yield from (TierField(index, False) for index in range(len(result)))


def _loosen(spec: Degradation, breaches: Sequence[Finding]) -> WeakerSpec:
    untrue = [b for b in breaches if b.rule in (rules.WRONG_TIER.id, rules.UNDECLARED_TIER.id)]
    if spec.tier is None or not untrue:
        return None
    note = (
        f"The policy does not check how a result is labelled, since {untrue[0].observed}. "
        f"Expected: {untrue[0].expected}."
    )
    return Degradation(*spec.tiers, reduced=spec.reduced), note
