"""Infers `Fallback`."""

from collections.abc import Iterator, Sequence

from pytest_llmfault import faults
from pytest_llmfault._checks.directed.defaults import DOWN
from pytest_llmfault._checks.rules import Breach
from pytest_llmfault._checks.specs import fallback as rules
from pytest_llmfault._checks.specs.fallback import Fallback, Permanent
from pytest_llmfault._explore.audit.behaviour import Conduct
from pytest_llmfault._explore.audit.bench import Bench, attempts_on, last_attempts
from pytest_llmfault._explore.audit.drafts import Draft, Looser, blame, culprits, without
from pytest_llmfault._model.catalogue import plain_faults
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.scenarios import Outage, Terrain

_PERMANENT = {fault.kind for fault in plain_faults() if fault.severity == "permanent"}


def drafts(bench: Bench, terrains: Sequence[Terrain], conducts: Sequence[Conduct]) -> list[Draft]:
    specs = (spec for terrain in terrains for spec in _chains(bench, terrain, conducts))
    return [Draft(spec, _loosen) for spec in dict.fromkeys(specs)]


def _chains(bench: Bench, terrain: Terrain, conducts: Sequence[Conduct]) -> Iterator[Fallback]:
    """One for each model of a healthy call that others stand in for."""
    firsts = [stop.target for stop in terrain.stops if not stop.way]
    if rivals := _rivals(bench, terrain):
        yield Fallback(*rivals, ordered=False)
    for first in (first for first in firsts if first not in rivals):
        chain = [first]
        while following := _following(bench, terrain, chain, firsts):
            chain.append(following)
        if len(chain) > 1:
            yield Fallback(*chain, permanent=_after_permanent(chain, conducts))
            continue
        # A 503 leads nowhere, but another fault may, as an overflow leads to a larger model.
        reactions = [r for each in conducts if each.target == first for r in each.reactions]
        for second in (s.target for s in terrain.stops if [o.target for o in s.way] == chain):
            if on := list(dict.fromkeys(r.fault.kind for r in reactions if second in r.then)):
                yield Fallback(
                    first, second, on=on, permanent=_after_permanent([first, second], conducts)
                )


def _names(terrain: Terrain, attempts: Sequence[Attempt]) -> list[str]:
    names = (s.target for a in attempts for s in terrain.stops if attempts_on(s.target, [a]))
    return list(dict.fromkeys(names))


def _rivals(bench: Bench, terrain: Terrain) -> list[str]:
    """The models that race: a call asks them all at once, and uses only one reply."""
    analysis = bench.play(Outage(faults.latency(0.01)), terrain.ask)
    attempts = last_attempts(analysis.record)
    names = _names(terrain, [each for each in attempts if each.started == attempts[0].started])
    used = [*analysis.provenance][-1].fresh
    return names if len(names) > 1 and len(used) == 1 else []


def _following(bench: Bench, terrain: Terrain, chain: list[str], firsts: list[str]) -> str | None:
    record = bench.play(*(Outage(DOWN, target) for target in chain), terrain.ask).record
    return next((n for n in _names(terrain, record.attempts) if n not in chain + firsts), None)


def _after_permanent(chain: list[str], conducts: Sequence[Conduct]) -> Permanent:
    goes_on = {
        bool(reaction.then)
        for conduct in conducts
        for reaction in conduct.reactions
        if conduct.target in chain[:-1] and reaction.fault.severity == "permanent"
    }
    return "continue" if goes_on == {True} else "stop" if goes_on == {False} else "either"


def _loosen(spec: Fallback, breaches: Sequence[Breach]) -> Looser:
    broken = {breach.rule for breach in breaches}
    missing = [breach for breach in breaches if breach.rule == rules.MISSING.id]
    kinds = culprits(missing)
    on, permanent, ordered = spec.on, spec.permanent, spec.ordered
    if ordered and broken & {rules.OUT_OF_ORDER.id, rules.AFTER_SUCCESS.id, rules.SKIPPED.id}:
        ordered, note = False, "Fallback has ordered=False: calls do not keep to one order."
    elif permanent != "either" and (rules.AFTER_PERMANENT.id in broken or _PERMANENT & {*kinds}):
        permanent, note = "either", "After a permanent fault, some calls fall back and some stop."
    elif kinds and (on := without(spec.on, kinds) or _only_expected(spec)):
        note = f"Fallback's on= is narrowed: a model was left untried after {blame(missing)}."
    else:
        return None
    return Fallback(*spec.targets, on=on, permanent=permanent, ordered=ordered), note


def _only_expected(spec: Fallback) -> tuple[str, ...] | None:
    """Any `on=` lets a request that must change, as after an overflow, go without a fallback."""
    return ("expected",) if spec.on is None else None
