"""Infers `Timeouts`."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.wording import seconds
from pytest_llmfault._audit.behaviour import Behaviour
from pytest_llmfault._audit.inference.drafts import Draft, WeakerSpec, causes_of, join_names
from pytest_llmfault._audit.inference.limits import LONGEST, round_off
from pytest_llmfault._audit.inference.retries import RetryPattern
from pytest_llmfault._audit.prober import Prober, attempts_on
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.scenarios import Inject, Outage
from pytest_llmfault._specs import timeouts as rules
from pytest_llmfault._specs.spec import DOWN
from pytest_llmfault._specs.timeouts import Timeouts

_TRICKLE = faults.trickle(LONGEST)
_FIELDS = {rules.CONNECT.id: "connect", rules.READ.id: "read", rules.TOTAL.id: "total"}


def drafts(
    prober: Prober, behaviours: Sequence[Behaviour], patterns: dict[str, RetryPattern | None]
) -> list[Draft]:
    limits = {
        each.target: (
            _longest_wait(prober, each, faults.connect_timeout()),
            _longest_wait(prober, each, faults.hang()),
        )
        for each in behaviours
    }
    total, remark = _total(prober, behaviours, patterns, limits)
    if waiting := [target for target, (_, read) in limits.items() if read is None]:
        prober.notes.append(f"No timeout was found on {join_names(waiting)}.")
    shared = set(limits.values())
    stated: list[tuple[str | None, tuple[float | None, float | None]]]
    stated = [(None, shared.pop())] if len(shared) == 1 else [*limits.items(), (None, (None, None))]
    found = []
    for target, (connect, read) in stated:
        whole = None if target else total
        if connect or read or whole:
            spec = Timeouts(connect=connect, read=read, total=whole, target=target)
            found.append(Draft(spec, _loosen, remark if whole else ""))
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


def _total(
    prober: Prober,
    behaviours: Sequence[Behaviour],
    patterns: dict[str, RetryPattern | None],
    limits: dict[str, tuple[float | None, float | None]],
) -> tuple[float | None, str]:
    ask = behaviours[0].profile.ask
    slow = prober.play(Outage(_TRICKLE), ask).record
    if slow.now >= LONGEST:
        prober.notes.append(
            "Nothing limits a whole call: a provider that sent a byte now and then held one for "
            f"{seconds(LONGEST)}, since a client's timeout starts again with each byte."
        )
        return None, ""
    # One deadline around the call ends it at the same time, however that time is spent.
    mixed = prober.play(Inject((DOWN, replace(_TRICKLE, times=None))), ask).record
    if round_off(mixed.now) == round_off(slow.now) > 0:
        return round_off(slow.now), ""
    worst = 0.0
    for behaviour in behaviours:
        pattern, waits = patterns[behaviour.target], limits[behaviour.target]
        each = max(
            limit or math.inf for limit in (*waits, _longest_wait(prober, behaviour, _TRICKLE))
        )
        if pattern is None or each >= LONGEST or pattern.longest_wait == math.inf:
            prober.notes.append("No limit was found to the time that a whole call may take.")
            return None, ""
        attempts = pattern.spec.max_attempts
        worst += behaviour.endpoint.turns * (
            attempts * each + (attempts - 1) * pattern.longest_wait
        )
    return math.ceil(worst), "The total is a sum: every attempt and every wait at its longest."


def _loosen(spec: Timeouts, findings: Sequence[Finding]) -> WeakerSpec:
    name = _FIELDS[findings[0].rule]
    limits = {field: getattr(spec, field) for field in _FIELDS.values()}
    limit = limits.pop(name)
    if not any(limits.values()):
        return None
    causes = causes_of([finding for finding in findings if finding.rule == findings[0].rule])
    cause = f" under {causes}" if causes else " at times"
    note = f"The {name} timeout of {seconds(limit)} is passed{cause}, so the policy leaves it out."
    return Timeouts(**limits, target=spec.target), note
