"""Infers `Fallback`."""

from collections.abc import Iterator, Sequence

from pytest_llmfault import faults
from pytest_llmfault._audit.behaviour import Behaviour, attempts_on
from pytest_llmfault._audit.inference.prober import Prober
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Outage
from pytest_llmfault._specs.fallback import Fallback, Permanent
from pytest_llmfault._specs.spec import DOWN


def infer(
    prober: Prober, profiles: Sequence[AppProfile], behaviours: Sequence[Behaviour]
) -> list[Fallback]:
    specs = (spec for profile in profiles for spec in _chains(prober, profile, behaviours))
    return list(dict.fromkeys(specs))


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
        for second in (
            s.target for s in profile.endpoints if [o.target for o in s.outages] == chain
        ):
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
    sent = analysis.record.attempts
    attempts = [attempt for attempt in sent if attempt.call == sent[-1].call]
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
