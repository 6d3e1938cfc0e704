"""`verify`: survey the application, probe each spec, try drawn scenarios, shrink and report."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import hypothesis

from pytest_llmfault import _specs
from pytest_llmfault._explorer import drawing, survey
from pytest_llmfault._explorer import prompts as prompting
from pytest_llmfault._explorer.budget import Deadline, SearchBudget
from pytest_llmfault._explorer.cases import cases_of
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.explorer import Explorer, SearchMode
from pytest_llmfault._explorer.leaks import Canaries
from pytest_llmfault._explorer.saving import Saved
from pytest_llmfault._explorer.search import Search
from pytest_llmfault._explorer.stand_ins import StandInExecutor, StandInForkExecutor
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._model.validation import check_count, check_flag, check_seconds
from pytest_llmfault._reports import plain
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._simulation.forking.work import obstacle_to_forking
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._specs.defaults import requests
from pytest_llmfault._specs.defaults.scenarios import default_scenarios
from pytest_llmfault._specs.verdict import Policy
from pytest_llmfault._subjects.functions import as_program
from pytest_llmfault._subjects.subject import Conditions
from pytest_llmfault._subjects.web.application import WebApplication
from pytest_llmfault._verify import conclusion, jitter
from pytest_llmfault._verify.conclusion import Coverage
from pytest_llmfault._verify.routes import verify_routes

__tracebackhide__ = True

_FIRST_PROMPT = "How soon is a refund paid?"
_REFUSALS = {rule.id for rule in requests.RULES}


_MODE = SearchMode(
    name="verify", most_bugs_per_rule=1, draws_scenarios=True, spares_the_recorder=True
)


def executor_for(
    simulation: Simulation,
    make_app: object,
    isolate: bool,
    workers: int,
    *,
    on_running_loop: bool = False,
) -> Executor:
    check_flag("isolate", isolate)
    check_count("workers", workers)
    if not isolate:
        if workers > 1:
            raise ValueError(f"workers={workers} needs isolate=True: each worker is a fork.")
        return StandInExecutor(
            as_program(make_app), Conditions(simulation, on_running_loop=on_running_loop)
        )
    if reason := obstacle_to_forking(simulation):
        raise HarnessError(f"isolate=True cannot be used: {plain(reason)}.")
    return StandInForkExecutor(as_program(make_app), Conditions(simulation), workers)


async def verify(
    executor: Executor,
    policy: Policy,
    prompts: Sequence[str] | None,
    settings: hypothesis.settings | None,
    budget: float | None = None,
    exhaustive: bool = False,
) -> Coverage:
    check_flag("exhaustive", exhaustive)
    if budget is not None:
        check_seconds("budget", budget)
    deadline = None if budget is None else Deadline.after(budget)
    policy = replace(policy, specs=tuple(_specs.check_specs(policy.specs)))
    settings = hypothesis.settings() if settings is None else settings
    if not isinstance(settings, hypothesis.settings):
        raise TypeError(f"settings={settings!r} must be a hypothesis.settings(...).")
    given = prompting.checked(prompts)
    _check_usage(executor.conditions.simulation, policy)
    executor.conditions.ignore = policy.ignore
    executor.conditions.exhaustive = exhaustive
    executor.readers += policy.readers
    search = partial(_search, executor, policy, prompts, settings, deadline)
    if isinstance(executor.subject, WebApplication):
        # A cache at module level would keep the answer, so the search never repeats this prompt.
        return await verify_routes(executor, given[0] if prompts else _FIRST_PROMPT, search)
    return await search()


async def _search(
    executor: Executor,
    policy: Policy,
    prompts: Sequence[str] | None,
    settings: hypothesis.settings,
    deadline: Deadline | None,
) -> Coverage:
    given = prompting.checked(prompts)
    try:
        leaks = await _start(executor, policy, given, given if prompts else given[:1])
    except HarnessError as error:
        if prompts is None and executor.conditions.simulation.options.cassette:
            error.add_note("verify() made this prompt up. Give it the recorded ones in prompts=.")
        raise
    explorer = Explorer(
        executor,
        policy,
        _MODE,
        leaks,
        budget=SearchBudget.for_search(executor.conditions, deadline),
    )
    saved = Saved(settings, executor.subject.name)
    cases: list[Case] = []
    profiles: list[AppProfile] = []
    await survey.play_along(explorer, leaks, given if prompts else given[:1])
    with explorer.budget.until_stopped(survey.WORK):
        profiles = await survey.find_profiles(explorer, given, each_prompt=prompts is not None)
        if profiles:
            await survey.provoke_leaks(explorer, leaks, profiles[0])
        if any(spec.needs_sdk_errors for spec in policy.specs):
            await explorer.observe(Scenario(()))
    if profiles:
        await explore(explorer, profiles, settings, saved.fetch())
        with explorer.budget.until_stopped("the check for jitter"):
            cases += await jitter.check(explorer, profiles[0])
    await explorer.drop_known()
    if known := executor.project.known:
        cases = [case for case in cases if not known.accepts_case(_MODE.name, case)]
    if hypothesis.Phase.shrink in settings.phases:
        await explorer.shrink_failures()
    cases += await cases_of(explorer)
    await leaks.check_before_report(explorer.budget)
    failing = [trial.observation.scenario for trial in explorer.failing_examples().values()]
    saved.replace(failing if explorer.budget.is_complete else [*failing, *saved.fetch()])
    return conclusion.conclude(explorer, cases, profiles)


async def _start(
    executor: Executor, policy: Policy, prompts: Sequence[str], surveyed: Sequence[str]
) -> Canaries:
    """Lets the requests of a healthy call pass, if the baseline accepts that they are refused.

    No reply would reach the application otherwise, and little of it could be checked.
    """
    while True:
        leaks = Canaries(executor, prompts)
        await leaks.start()
        if not executor.project.known:
            return leaks
        explorer = Explorer(executor, policy, _MODE, leaks)
        for prompt in surveyed:
            await explorer.observe(Scenario((Ask(prompt),)))
        accepted = [
            attempt.defect.condition
            for trial in explorer.trials.values()
            for finding in trial.verdict.failures
            for attempt in finding.attempts
            if attempt.defect and finding.rule in _REFUSALS and explorer.is_known(trial, finding)
        ]
        if not accepted:
            return leaks
        executor.conditions.tolerated_defects += tuple(accepted)


async def explore(
    explorer: Explorer,
    profiles: Sequence[AppProfile],
    settings: hypothesis.settings,
    saved: Sequence[Scenario] = (),
) -> None:
    """Plays the saved scenarios, then the directed ones, then drawn ones."""
    seed = explorer.executor.conditions.simulation.options.seed
    with explorer.budget.until_stopped("the scenarios that failed last time"):
        for scenario in saved:
            # It may have been saved before the prompts were changed.
            if all(a.prompt in profiles[0].prompts for a in scenario.actions if isinstance(a, Ask)):
                await explorer.attempt(scenario, epilogue=False)

    def propose(profile: AppProfile) -> Iterator[Scenario]:
        of_specs = (each for spec in explorer.policy.specs for each in spec.scenarios(profile))
        for each in (*default_scenarios(profile), *of_specs):
            # Each has a seed of its own, so that together they sample the application's jitter.
            yield replace(each, seed=zlib.crc32(ascii((seed, each.actions)).encode()) % 1000)

    is_drawing = hypothesis.Phase.generate in settings.phases
    draw = partial(drawing.batches, settings=settings) if is_drawing else None
    for profile in profiles:
        await Search(explorer, profile, propose, draw).run()


def _check_usage(simulation: Simulation, policy: Policy) -> None:
    """Refuses bad arguments before the application is run."""
    if not simulation.options.virtual_time:
        raise ValueError("verify() waits for hours of simulated time: drop virtual_time=False.")
    _specs.check_rule_ids(policy.ignore)
    for spec in policy.specs:
        spec.check_providers(simulation.hosts.providers)
