"""`verify`: survey the application, probe each spec, try drawn scenarios, shrink and report."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import hypothesis

from pytest_llmfault import _checks
from pytest_llmfault._checks.directed import defaults
from pytest_llmfault._explore import drawing, jitter, report, survey
from pytest_llmfault._explore import prompts as prompting
from pytest_llmfault._explore.coverage import Coverage
from pytest_llmfault._explore.leaks import LeakWatch
from pytest_llmfault._explore.player import Player, finish
from pytest_llmfault._explore.saving import Saved
from pytest_llmfault._explore.session import Policy, Session
from pytest_llmfault._harness.harness import LLMFault
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.scenarios import Ask, Scenario, Terrain

__tracebackhide__ = True


def verify(
    harness: LLMFault,
    make_app: Callable[[], Any],
    policy: Policy,
    prompts: Sequence[str] | None,
    settings: hypothesis.settings | None,
) -> Coverage:
    with closing(Player(harness, make_app)) as player:
        return finish(_verify(player, policy, prompts, settings))


async def averify(
    harness: LLMFault,
    make_app: Callable[[], Any],
    policy: Policy,
    prompts: Sequence[str] | None,
    settings: hypothesis.settings | None,
) -> Coverage:
    with closing(Player(harness, make_app, on_running_loop=True)) as player:
        return await _verify(player, policy, prompts, settings)


async def _verify(
    player: Player,
    policy: Policy,
    prompts: Sequence[str] | None,
    settings: hypothesis.settings | None,
) -> Coverage:
    policy = replace(policy, specs=tuple(_checks.check_specs(policy.specs)))
    settings = hypothesis.settings() if settings is None else settings
    if not isinstance(settings, hypothesis.settings):
        raise TypeError(f"settings={settings!r} must be a hypothesis.settings(...).")
    given = prompting.checked(prompts)
    _check_usage(player.harness, policy)

    leaks = LeakWatch(player, given)
    try:
        await leaks.start()
    except HarnessError as error:
        if prompts is None and player.harness._options.cassette:
            error.add_note("verify() made this prompt up. Give it the recorded ones in prompts=.")
        raise
    session = Session(player, policy, leaks)
    saved = Saved(settings, player.make_app)
    cases: list[report.Case] = []
    terrains = await survey.find_terrains(session, given, each_prompt=prompts is not None)
    if terrains:
        await leaks.provoke(terrains[0])
        await explore(session, terrains, settings, saved.fetch())
        cases += await jitter.check(session, terrains[0])
        await leaks.check()
    if any(spec.needs_sdk_errors for spec in policy.specs):
        await session.play(Scenario(()))
    if hypothesis.Phase.shrink in settings.phases:
        await session.shrink_failures()
    cases += await report.cases_of(session)
    saved.replace(session.smallest[r].run.scenario for r in session.failures())
    return report.conclude(session, cases, terrains)


async def explore(
    session: Session,
    terrains: Sequence[Terrain],
    settings: hypothesis.settings,
    saved: Sequence[Scenario] = (),
) -> None:
    """Plays the saved scenarios, then the directed ones, then drawn ones."""
    seed = session.player.harness._options.seed
    for scenario in saved:
        # It may have been saved before the prompts were changed.
        if all(a.prompt in terrains[0].prompts for a in scenario.actions if isinstance(a, Ask)):
            await session.attempt(scenario)
    for terrain in terrains:
        directed = [*defaults.scenarios(terrain)]
        directed += (each for spec in session.policy.specs for each in spec.scenarios(terrain))
        for scenario in directed:
            # Each has a seed of its own, so that together they sample the application's jitter.
            own = zlib.crc32(ascii((seed, scenario.actions)).encode()) % 1000
            await session.attempt(replace(scenario, seed=own))
        for scenario in drawing.draw(terrain, directed, settings):
            await session.attempt(scenario)


def _check_usage(harness: LLMFault, policy: Policy) -> None:
    """Refuses bad arguments before the application is run."""
    if not harness._options.virtual_time:
        raise ValueError("verify() waits for hours of simulated time: drop virtual_time=False.")
    _checks.check_rule_ids(policy.ignore)
    for spec in policy.specs:
        spec.check_providers(harness._providers)
