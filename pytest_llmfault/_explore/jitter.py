"""The one rule that no single history can show: waits declared random must differ by seed."""

from collections.abc import Iterator

from pytest_llmfault import _checks
from pytest_llmfault._checks.directed import retry as directed
from pytest_llmfault._checks.rules import seconds
from pytest_llmfault._checks.specs.retry import NO_JITTER, Retry
from pytest_llmfault._explore.report import Case
from pytest_llmfault._explore.reproduction import jitter_test
from pytest_llmfault._explore.session import Session
from pytest_llmfault._model.scenarios import Scenario, Terrain

__tracebackhide__ = True

# A jitter of one bit, on one wait, goes unseen once in two thousand times.
_SEEDS = 12


async def check(session: Session, terrain: Terrain) -> list[Case]:
    if NO_JITTER.id in session.ignored:
        return []
    for spec, scenario in _candidates(session, terrain):
        if case := await _without_jitter(session, spec, scenario):
            return [case]
    return []


def _candidates(session: Session, terrain: Terrain) -> Iterator[tuple[Retry, Scenario]]:
    for spec in session.policy.specs:
        if isinstance(spec, Retry):
            yield from ((spec, scenario) for scenario in directed.for_jitter(spec, terrain))


async def _without_jitter(session: Session, spec: Retry, scenario: Scenario) -> Case | None:
    seen = set()
    for seed in range(_SEEDS):
        run = await session.play(Scenario(scenario.actions, seed))
        analysis = _checks.analyse(run.record)
        resends = spec.random_waits(analysis)
        seen.add(tuple(resend.wait for resend in resends))
        if len(seen) > 1 or not resends:
            return None
    waits = ", ".join(seconds(resend.wait or 0) for resend in resends)
    breach = NO_JITTER.broken(
        [resend.attempt for resend in resends],
        expected=f"waits that vary, as {spec.backoff!r} declares",
        observed=f"{waits}, under each of {_SEEDS} seeds",
    )
    positions = [analysis.timed_resends.index(resend) for resend in resends]
    test = jitter_test(run.played, _SEEDS, positions, session.player)
    return Case(breach, run.record, fails=True, reproduction=test)
