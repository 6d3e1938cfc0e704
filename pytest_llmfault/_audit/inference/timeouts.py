"""Infers `Timeouts`."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.wording import seconds
from pytest_llmfault._audit.behaviour import Behaviour, attempts_on
from pytest_llmfault._audit.inference.kinds import join_names
from pytest_llmfault._audit.inference.limits import LONGEST, round_off
from pytest_llmfault._audit.inference.prober import Prober
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.scenarios import Ask, Inject, Outage
from pytest_llmfault._specs.spec import DOWN
from pytest_llmfault._specs.timeouts import Timeouts

_TRICKLE = faults.trickle(LONGEST)


def infer(prober: Prober, behaviours: Sequence[Behaviour]) -> list[Timeouts]:
    limits = {
        each.target: (
            _longest_wait(prober, each, faults.connect_timeout()),
            _longest_wait(prober, each, faults.hang()),
        )
        for each in behaviours
    }
    total = _total(prober, behaviours[0].profile.ask)
    if waiting := [target for target, (_, read) in limits.items() if read is None]:
        prober.notes.append(f"No timeout was found on {join_names(waiting)}.")
    shared = set(limits.values())
    stated: list[tuple[str | None, tuple[float | None, float | None]]]
    stated = [(None, shared.pop())] if len(shared) == 1 else [*limits.items(), (None, (None, None))]
    found = []
    for target, (connect, read) in stated:
        whole = None if target else total
        if connect or read or whole:
            found.append(Timeouts(connect=connect, read=read, total=whole, target=target))
    return found


def _longest_wait(prober: Prober, behaviour: Behaviour, fault: Fault) -> float | None:
    """Returns how long the application waits for a request with this fault, or None if for ever."""
    analysis = prober.play(
        *behaviour.endpoint.setup, Outage(fault, behaviour.target), behaviour.profile.ask
    )
    attempts = [a for a in attempts_on(behaviour.target, analysis.record.attempts) if a.fault]
    if len(behaviour.profile.endpoints) > 1 and attempts and not _waited(attempts[0], analysis):
        # The request lost a race at once, so the other models must be made slow too.
        analysis = prober.play(Outage(fault), behaviour.profile.ask)
        attempts = [a for a in attempts_on(behaviour.target, analysis.record.attempts) if a.fault]
    # A request abandoned in a thread seems to last until its retry, and the last has no retry.
    # So requests that really ended are preferred.
    ended = [a for a in attempts if a.outcome != "pending" and analysis.let_go(a).time == a.ended]
    if not attempts or any(attempt.endless for attempt in ended):
        return None
    return max(_waited(attempt, analysis) for attempt in ended or attempts[-1:]) or None


def _waited(attempt: Attempt, analysis: Analysis) -> float:
    return round_off(min(analysis.let_go(attempt).time, analysis.record.now) - attempt.started)


def _total(prober: Prober, ask: Ask) -> float | None:
    """Returns the one deadline around a whole call, if there is one."""
    slow = prober.play(Outage(_TRICKLE), ask).record
    if slow.now >= LONGEST:
        prober.notes.append(
            "Nothing limits a whole call: a provider that sent a byte now and then held one for "
            f"{seconds(LONGEST)}, since a client's timeout starts again with each byte."
        )
        return None
    # One deadline around the call ends it at the same time, however that time is spent.
    mixed = prober.play(Inject((DOWN, replace(_TRICKLE, times=None))), ask).record
    if round_off(mixed.now) == round_off(slow.now) > 0:
        return round_off(slow.now)
    prober.notes.append("The policy states no total time, as no one deadline ends a whole call.")
    return None
