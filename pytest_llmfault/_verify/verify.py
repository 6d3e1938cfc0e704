"""`verify`: survey the application, probe each spec, try drawn scenarios, shrink and report."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import hypothesis

from pytest_llmfault import _specs
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.scenarios import AppProfile, Ask, Scenario
from pytest_llmfault._model.validation import check_count, check_flag
from pytest_llmfault._reports import plain
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._specs.defaults import requests
from pytest_llmfault._specs.defaults.scenarios import default_scenarios
from pytest_llmfault._specs.verdict import Policy
from pytest_llmfault._verify import conclusion, drawing, isolation, jitter, survey
from pytest_llmfault._verify import prompts as prompting
from pytest_llmfault._verify.conclusion import Coverage
from pytest_llmfault._verify.leaks import LeakWatch
from pytest_llmfault._verify.runner import Runner
from pytest_llmfault._verify.saving import Saved
from pytest_llmfault._verify.search import Search

__tracebackhide__ = True

_REFUSALS = {rule.id for rule in requests.RULES}


def runner_for(
    simulation: Simulation,
    make_app: Callable[..., Any],
    isolate: bool,
    workers: int,
    *,
    on_running_loop: bool = False,
) -> Runner:
    check_flag("isolate", isolate)
    check_count("workers", workers)
    if not isolate:
        if workers > 1:
            raise ValueError(f"workers={workers} needs isolate=True: each worker is a fork.")
        return Runner(simulation, make_app, on_running_loop=on_running_loop)
    if reason := isolation.obstacle(simulation):
        raise HarnessError(f"isolate=True cannot be used: {plain(reason)}.")
    return isolation.IsolatedRunner(simulation, make_app, workers)


async def verify(
    runner: Runner,
    policy: Policy,
    prompts: Sequence[str] | None,
    settings: hypothesis.settings | None,
) -> Coverage:
    policy = replace(policy, specs=tuple(_specs.check_specs(policy.specs)))
    settings = hypothesis.settings() if settings is None else settings
    if not isinstance(settings, hypothesis.settings):
        raise TypeError(f"settings={settings!r} must be a hypothesis.settings(...).")
    given = prompting.checked(prompts)
    _check_usage(runner.simulation, policy)
    runner.ignore = policy.ignore

    try:
        leaks = await _start(runner, policy, given, given if prompts else given[:1])
    except HarnessError as error:
        if prompts is None and runner.simulation.options.cassette:
            error.add_note("verify() made this prompt up. Give it the recorded ones in prompts=.")
        raise
    search = Search(runner, policy, leaks)
    saved = Saved(settings, runner.factory.make_app)
    cases: list[Case] = []
    profiles = await survey.find_profiles(search, given, each_prompt=prompts is not None)
    if profiles:
        await leaks.provoke(profiles[0])
        await explore(search, profiles, settings, saved.fetch())
        cases += await jitter.check(search, profiles[0])
        await leaks.check()
    if any(spec.needs_sdk_errors for spec in policy.specs):
        await search.play(Scenario(()))
    await search.drop_known("verify")
    if known := runner.simulation.project.known:
        cases = [case for case in cases if not known.accepts_case("verify", case)]
    if hypothesis.Phase.shrink in settings.phases:
        await search.shrink_failures()
    cases += await conclusion.cases_of(search)
    saved.replace(search.smallest[r].run.scenario for r in search.failures())
    return conclusion.conclude(search, cases, profiles)


async def _start(
    runner: Runner, policy: Policy, prompts: Sequence[str], surveyed: Sequence[str]
) -> LeakWatch:
    """Lets the requests of a healthy call pass, if the baseline accepts that they are refused.

    No reply would reach the application otherwise, and little of it could be checked.
    """
    while True:
        leaks = LeakWatch(runner, prompts)
        await leaks.start()
        if not runner.simulation.project.known:
            return leaks
        search = Search(runner, policy, leaks)
        for prompt in surveyed:
            await search.play(Scenario((Ask(prompt),)))
        accepted = [
            attempt.defect.condition
            for trial in search.trials.values()
            for breach in trial.verdict.failures
            for attempt in breach.attempts
            if attempt.defect and breach.rule in _REFUSALS and search.is_known(trial, breach)
        ]
        if not accepted:
            return leaks
        runner.tolerated_defects += tuple(accepted)


async def explore(
    search: Search,
    profiles: Sequence[AppProfile],
    settings: hypothesis.settings,
    saved: Sequence[Scenario] = (),
) -> None:
    """Plays the saved scenarios, then the directed ones, then drawn ones."""
    seed = search.runner.simulation.options.seed
    for scenario in saved:
        # It may have been saved before the prompts were changed.
        if all(a.prompt in profiles[0].prompts for a in scenario.actions if isinstance(a, Ask)):
            await search.attempt(scenario)
    for profile in profiles:
        search.prompts = profile.prompts
        directed = [*default_scenarios(profile)]
        directed += (each for spec in search.policy.specs for each in spec.scenarios(profile))
        # Each has a seed of its own, so that together they sample the application's jitter.
        seeded = [
            replace(each, seed=zlib.crc32(ascii((seed, each.actions)).encode()) % 1000)
            for each in directed
        ]
        await search.attempt_all([*seeded, *drawing.draw(profile, directed, settings)])


def _check_usage(simulation: Simulation, policy: Policy) -> None:
    """Refuses bad arguments before the application is run."""
    if not simulation.options.virtual_time:
        raise ValueError("verify() waits for hours of simulated time: drop virtual_time=False.")
    _specs.check_rule_ids(policy.ignore)
    for spec in policy.specs:
        spec.check_providers(simulation.hosts.providers)
