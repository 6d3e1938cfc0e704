"""The one rule that no single history can show: waits declared random must differ by seed."""

from collections.abc import Iterator

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.wording import seconds
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.reproduction import jitter_test
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Scenario
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._specs.retry import NO_JITTER, Retry, jitter_scenarios

__tracebackhide__ = True

# A jitter of one bit, on one wait, goes unseen once in two thousand times.
_SEEDS = 12


async def check(explorer: Explorer, profile: AppProfile) -> list[Case]:
    if NO_JITTER.id in explorer.ignored:
        return []
    for spec, scenario in _candidates(explorer, profile):
        if case := await _without_jitter(explorer, spec, scenario):
            return [case]
    return []


def _candidates(explorer: Explorer, profile: AppProfile) -> Iterator[tuple[Retry, Scenario]]:
    for spec in explorer.policy.specs:
        if isinstance(spec, Retry):
            yield from ((spec, scenario) for scenario in jitter_scenarios(spec, profile))


async def _without_jitter(explorer: Explorer, spec: Retry, scenario: Scenario) -> Case | None:
    seen = set()
    for seed in range(_SEEDS):
        observation = await explorer.observe(Scenario(scenario.actions, seed))
        analysis = Analysis(observation.record)
        resends = spec.random_waits(analysis)
        seen.add(tuple(resend.wait for resend in resends))
        if len(seen) > 1 or not resends:
            return None
    waits = ", ".join(seconds(resend.wait or 0) for resend in resends)
    finding = NO_JITTER.broken(
        [resend.attempt for resend in resends],
        expected=f"waits that vary, as {spec.backoff or spec.waits!r} declares",
        observed=f"{waits}, under each of {_SEEDS} seeds",
    )
    positions = [analysis.timed_resends.index(resend) for resend in resends]
    test = jitter_test(observation.played, _SEEDS, positions, explorer.executor)
    return Case(finding, observation.record, fails=True, reproduction=test)
