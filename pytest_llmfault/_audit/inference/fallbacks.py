"""Infers `Fallback`."""

from collections.abc import Iterator, Sequence

from pytest_llmfault import faults
from pytest_llmfault._audit.behaviour import Behaviour
from pytest_llmfault._audit.inference.drafts import (
    Draft,
    WeakerSpec,
    causes_of,
    causing_kinds,
    without,
)
from pytest_llmfault._audit.prober import Prober, attempts_on, last_attempts
from pytest_llmfault._model.catalogue import plain_faults
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Outage
from pytest_llmfault._specs import fallback as rules
from pytest_llmfault._specs.fallback import Fallback, Permanent
from pytest_llmfault._specs.spec import DOWN

_PERMANENT = {fault.kind for fault in plain_faults() if fault.severity == "permanent"}


def drafts(
    prober: Prober, profiles: Sequence[AppProfile], behaviours: Sequence[Behaviour]
) -> list[Draft]:
    specs = (spec for profile in profiles for spec in _chains(prober, profile, behaviours))
    return [Draft(spec, _loosen) for spec in dict.fromkeys(specs)]


def _chains(
    prober: Prober, profile: AppProfile, behaviours: Sequence[Behaviour]
) -> Iterator[Fallback]:
    """Yields a `Fallback` for each model of a healthy call that others stand in for."""
    firsts = [endpoint.target for endpoint in profile.healthy_endpoints]
    if racing := _racing_models(prober, profile):
        yield Fallback(*racing, ordered=False)
    for first in (first for first in firsts if first not in racing):
        chain = [first]
        while following := _following(prober, profile, chain, firsts):
            chain.append(following)
        if len(chain) > 1:
            yield Fallback(*chain, permanent=_after_permanent(chain, behaviours))
            continue
        # A 503 led to no other model, but another fault may: an overflow can lead to a larger one.
        reactions = [r for each in behaviours if each.target == first for r in each.reactions]
        for second in (s.target for s in profile.endpoints if [o.target for o in s.setup] == chain):
            if on := list(dict.fromkeys(r.fault.kind for r in reactions if second in r.then)):
                yield Fallback(
                    first, second, on=on, permanent=_after_permanent([first, second], behaviours)
                )


def _names(profile: AppProfile, attempts: Sequence[Attempt]) -> list[str]:
    names = (s.target for a in attempts for s in profile.endpoints if attempts_on(s.target, [a]))
    return list(dict.fromkeys(names))


def _racing_models(prober: Prober, profile: AppProfile) -> list[str]:
    """Returns the models that race: a call asks them all at once, and uses only one reply."""
    analysis = prober.play(Outage(faults.latency(0.01)), profile.ask)
    attempts = last_attempts(analysis.record)
    names = _names(profile, [each for each in attempts if each.started == attempts[0].started])
    used = [*analysis.provenance][-1].fresh
    return names if len(names) > 1 and len(used) == 1 else []


def _following(
    prober: Prober, profile: AppProfile, chain: list[str], firsts: list[str]
) -> str | None:
    record = prober.play(*(Outage(DOWN, target) for target in chain), profile.ask).record
    return next((n for n in _names(profile, record.attempts) if n not in chain + firsts), None)


def _after_permanent(chain: list[str], behaviours: Sequence[Behaviour]) -> Permanent:
    goes_on = {
        bool(reaction.then)
        for behaviour in behaviours
        for reaction in behaviour.reactions
        if behaviour.target in chain[:-1] and reaction.fault.severity == "permanent"
    }
    return "continue" if goes_on == {True} else "stop" if goes_on == {False} else "either"


def _loosen(spec: Fallback, findings: Sequence[Finding]) -> WeakerSpec:
    broken = {finding.rule for finding in findings}
    missing = [finding for finding in findings if finding.rule == rules.MISSING.id]
    kinds = causing_kinds(missing)
    on, permanent, ordered = spec.on, spec.permanent, spec.ordered
    if ordered and broken & {rules.OUT_OF_ORDER.id, rules.AFTER_SUCCESS.id, rules.SKIPPED.id}:
        ordered, note = False, "The models are not always tried in the same order."
    elif permanent != "either" and (rules.AFTER_PERMANENT.id in broken or _PERMANENT & {*kinds}):
        permanent, note = "either", "After a permanent fault, some calls fall back and some stop."
    elif kinds and (on := without(spec.on, kinds) or _only_expected(spec)):
        note = f"The policy demands no fallback after {causes_of(missing)}, since none was seen."
    else:
        return None
    return Fallback(*spec.targets, on=on, permanent=permanent, ordered=ordered), note


def _only_expected(spec: Fallback) -> tuple[str, ...] | None:
    """Stating any `on=` excuses requests that must change, as after an overflow, from fallback."""
    return ("expected",) if spec.on is None else None
