"""Infers `Timeouts`."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._checks import Analysis
from pytest_llmfault._checks.directed.defaults import DOWN
from pytest_llmfault._checks.rules import Breach, seconds
from pytest_llmfault._checks.specs import timeouts as rules
from pytest_llmfault._checks.specs.timeouts import Timeouts
from pytest_llmfault._explore.audit.behaviour import Conduct
from pytest_llmfault._explore.audit.bench import Bench, attempts_on
from pytest_llmfault._explore.audit.drafts import Draft, Looser, blame, listed
from pytest_llmfault._explore.audit.limits import LONGEST, tidy
from pytest_llmfault._explore.audit.retries import Habit
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.scenarios import Inject, Outage

_TRICKLE = faults.trickle(LONGEST)
_FIELDS = {rules.CONNECT.id: "connect", rules.READ.id: "read", rules.TOTAL.id: "total"}


def drafts(
    bench: Bench, conducts: Sequence[Conduct], habits: dict[str, Habit | None]
) -> list[Draft]:
    limits = {
        each.target: (
            _patience(bench, each, faults.connect_timeout()),
            _patience(bench, each, faults.hang()),
        )
        for each in conducts
    }
    total, remark = _total(bench, conducts, habits, limits)
    if waiting := [target for target, (_, read) in limits.items() if read is None]:
        bench.notes.append(f"No timeout was found on {listed(waiting)}.")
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


def _patience(bench: Bench, conduct: Conduct, fault: Fault) -> float | None:
    """How long a request with this fault is waited for. None: for ever."""
    analysis = bench.play(*conduct.stop.way, Outage(fault, conduct.target), conduct.terrain.ask)
    attempts = [a for a in attempts_on(conduct.target, analysis.record.attempts) if a.fault]
    if len(conduct.terrain.stops) > 1 and attempts and not _waited(attempts[0], analysis):
        # It lost a race at once, so its rivals must be slow too.
        analysis = bench.play(Outage(fault), conduct.terrain.ask)
        attempts = [a for a in attempts_on(conduct.target, analysis.record.attempts) if a.fault]
    # One that was left to a thread seems to last until its retry, which the last does not have.
    ended = [a for a in attempts if a.outcome != "pending" and analysis.let_go(a).time == a.ended]
    if not attempts or any(attempt.endless for attempt in ended):
        return None
    return max(_waited(attempt, analysis) for attempt in ended or attempts[-1:]) or None


def _waited(attempt: Attempt, analysis: Analysis) -> float:
    return tidy(min(analysis.let_go(attempt).time, analysis.record.now) - attempt.started)


def _total(
    bench: Bench,
    conducts: Sequence[Conduct],
    habits: dict[str, Habit | None],
    limits: dict[str, tuple[float | None, float | None]],
) -> tuple[float | None, str]:
    ask = conducts[0].terrain.ask
    slow = bench.play(Outage(_TRICKLE), ask).record
    if slow.now >= LONGEST:
        bench.notes.append(
            "Timeouts has no total=: a provider that trickles keep-alives held a call for "
            f"{seconds(LONGEST)}. A client's timeout starts again with each byte."
        )
        return None, ""
    # One deadline around the call ends it at the same time, however that time is spent.
    mixed = bench.play(Inject((DOWN, replace(_TRICKLE, times=None))), ask).record
    if tidy(mixed.now) == tidy(slow.now) > 0:
        return tidy(slow.now), ""
    worst = 0.0
    for conduct in conducts:
        habit, waits = habits[conduct.target], limits[conduct.target]
        each = max(limit or math.inf for limit in (*waits, _patience(bench, conduct, _TRICKLE)))
        if habit is None or each >= LONGEST or habit.longest_wait == math.inf:
            bench.notes.append("Timeouts has no total=: no bound on a whole call was found.")
            return None, ""
        attempts = habit.spec.max_attempts
        worst += conduct.stop.turns * (attempts * each + (attempts - 1) * habit.longest_wait)
    return math.ceil(worst), "The total is a sum: every attempt and every wait at its longest."


def _loosen(spec: Timeouts, breaches: Sequence[Breach]) -> Looser:
    name = _FIELDS[breaches[0].rule]
    limits = {field: getattr(spec, field) for field in _FIELDS.values()}
    limit = limits.pop(name)
    if not any(limits.values()):
        return None
    causes = blame([breach for breach in breaches if breach.rule == breaches[0].rule])
    cause = f" under {causes}" if causes else " at times"
    note = f"Timeouts has no {name}=: the limit seems to be {seconds(limit)}, and is passed{cause}."
    return Timeouts(**limits, target=spec.target), note
