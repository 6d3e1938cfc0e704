"""Runs the audit's search, tells the user how it is going, and keeps what the tables show."""

from collections.abc import Hashable, Iterator, Sequence

from pytest_llmfault._audit.behaviour import TOLD_TO_WAIT, Tabulator
from pytest_llmfault._audit.progress import Progress
from pytest_llmfault._explorer.budget import calls_in
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.outcomes import meaning_of
from pytest_llmfault._explorer.search import Search
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model.faults import StreamBreak
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Scenario
from pytest_llmfault._specs.defaults.scenarios import default_scenarios
from pytest_llmfault._specs.spec import SETTLE
from pytest_llmfault._subjects.program import finish


def search(
    explorer: Explorer,
    profiles: Sequence[AppProfile],
    progress: Progress,
    *,
    is_brief: bool = False,
) -> Tabulator:
    """Every scenario has the same seed, so that faults treated alike get the same waits."""
    searches = [
        Search(explorer, profile, _propose_few if is_brief else _propose) for profile in profiles
    ]
    tabulator = Tabulator(explorer, profiles)
    scenarios_before, requests_before, calls = explorer.scenarios, explorer.requests, 0

    def why_slow() -> str:
        scenarios = max(explorer.scenarios - scenarios_before, 1)
        requests = (explorer.requests - requests_before) / scenarios
        how = ", in a process of its own," if explorer.executor.is_isolated else ""
        return (
            f"a scenario takes {progress.seconds / scenarios:.2f} s. Each builds the application"
            f"{how} and sends {requests:.0f} requests on average. --budget and --only shorten it"
        )

    def report(scenario: Scenario, trial: Trial) -> None:
        nonlocal calls
        calls += calls_in(scenario)
        left = sum(each.calls_left for each in searches)
        progress.step(explorer.scenarios, calls / max(calls + left, 1))
        progress.announce(f for f in trial.verdict.findings if not explorer.is_known(trial, f))
        progress.explain_if_slow(why_slow)

    with explorer.budget.until_stopped():  # From this line on, Ctrl-C must end in a report.
        progress.begin("Trying every fault")
    with explorer.observed_by(tabulator.note), explorer.observed_by(report):
        for each in searches:
            explorer.budget.allow_work(1 / len(searches))
            with explorer.budget.until_stopped("choosing further scenarios"):
                finish(each.run())
    return tabulator


def _propose(profile: AppProfile) -> Iterator[Scenario]:
    yield from default_scenarios(profile)
    for service in profile.services:  # Their tables have the same rows as a model's.
        for fault in TOLD_TO_WAIT:
            actions = service.outage(fault), profile.ask, SETTLE
            yield service.scenario(
                "a service's Retry-After", *actions, aim=service.stages[0].aim(fault)
            )


def _propose_few(profile: AppProfile) -> Iterator[Scenario]:
    """For a route whose stages another route has had searched in full.

    What is its own is how it reads a result or a failure, and what it does when its client leaves.
    So its last stage meets one fault of each meaning, and the others only the commonest.
    """
    last = profile.healthy_endpoints[-1].stages[-1].key
    seen: set[Hashable] = set()
    for scenario in _propose(profile):
        if aim := scenario.aim:
            kind: Hashable = aim.target, aim.stage
            if aim.fault and aim.fault.retry_after is not None:
                continue
            if aim.fault and aim.stage == last:
                # A stream that merely ends raises nothing, unlike one that breaks.
                effect = aim.fault.effect
                ends = isinstance(effect, StreamBreak) and effect.form == "truncated"
                kind = kind, meaning_of(aim.fault), ends
            if kind not in seen:
                seen.add(kind)
                yield scenario
        elif scenario.has_cancel:
            yield scenario
