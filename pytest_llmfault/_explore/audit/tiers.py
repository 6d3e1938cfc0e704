"""Infers `Degradation`."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from pytest_llmfault._checks.analysis.results import has_failed, leaves
from pytest_llmfault._checks.directed.defaults import DOWN
from pytest_llmfault._checks.rules import Breach
from pytest_llmfault._checks.spec import label_of
from pytest_llmfault._checks.specs import degradation as rules
from pytest_llmfault._checks.specs.degradation import Degradation, Tier
from pytest_llmfault._explore.audit.behaviour import Conduct
from pytest_llmfault._explore.audit.bench import Bench
from pytest_llmfault._explore.audit.drafts import Draft, Looser
from pytest_llmfault._model.scenarios import Outage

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
    def source(self) -> str:
        return "lambda result: result" + (
            f".{self.key}" if self.is_attribute else f"[{self.key!r}]"
        )


def drafts(bench: Bench, conducts: Sequence[Conduct]) -> list[Draft]:
    if any(conduct.is_endless for conduct in conducts):
        return []
    asks = conducts[0].terrain.asks()
    ask, other = next(asks), next(asks)
    *_, healthy, repeated = bench.play(ask, Outage(DOWN), ask).provenance
    *_, new = bench.play(Outage(DOWN), other).provenance
    seen = {"full"}
    if not new.failed:
        seen.add("static")
    is_as_before = repeated.result.text == healthy.result.text != new.result.text
    if not repeated.failed and (repeated.reused or is_as_before):
        seen.add("cached")

    results = [c.value for each in bench.evidence() for c in each.record.calls if not has_failed(c)]
    field = _tier_field(healthy.call.value, results)
    reduced = []
    if field:
        seen |= {label_of(field(result), _TIERS) for result in results}
        for conduct in conducts:
            *_, call = bench.play(*conduct.stop.way, conduct.terrain.ask).record.calls
            if conduct.stop.way and label_of(field(call.value), _TIERS) == "reduced":
                reduced.append(conduct.target)
    if seen == {"full"}:
        bench.notes.append("Nothing degrades: when every model is down, the call fails.")
        return []
    if not field and not isinstance(healthy.call.value, str | list):
        bench.notes.append(
            "Degradation has no tier=: no field of the result was seen to name its tier as "
            f"{', '.join(_TIERS[:-1])} or {_TIERS[-1]}."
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


def _loosen(spec: Degradation, breaches: Sequence[Breach]) -> Looser:
    untrue = [b for b in breaches if b.rule in (rules.WRONG_TIER.id, rules.UNDECLARED_TIER.id)]
    if spec.tier is None or not untrue:
        return None
    note = f"Degradation has no tier=, since {untrue[0].observed}. Expected: {untrue[0].expected}."
    return Degradation(*spec.tiers, reduced=spec.reduced), note
