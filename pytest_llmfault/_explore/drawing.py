"""Has Hypothesis draw whole scenarios.

They are drawn first and played afterwards. Hypothesis cannot await, as `averify` must, and it
would stop at the first bug, where `verify` goes on to find the others.
"""

from collections.abc import Sequence
from dataclasses import replace

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st

from pytest_llmfault import faults
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.scenarios import (
    Action,
    Ask,
    AskTogether,
    Heal,
    Inject,
    Outage,
    Scenario,
    Terrain,
    Wait,
)
from pytest_llmfault._model.targets import TOOL, Target

_TIMES = (1, 1, 1, 2, 2, 3, 5, 9)
_WAITS = (1, 10, 60, 600)
_LONGEST_OPENING = 16


def draw(
    terrain: Terrain, directed: Sequence[Scenario], settings: hypothesis.settings
) -> list[Scenario]:
    if Phase.generate not in settings.phases:
        return []
    drawn: list[Scenario] = []

    @hypothesis.settings(
        settings,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(_scenarios(terrain, directed))
    def collect(scenario: Scenario) -> None:
        drawn.append(scenario)

    collect()
    return drawn


def _scenarios(terrain: Terrain, directed: Sequence[Scenario]) -> st.SearchStrategy[Scenario]:
    """Rounds of trouble, a wait and a call, made of the faults and waits that the specs probe."""
    waits = [Wait(seconds) for seconds in _WAITS]
    waits += dict.fromkeys(a for each in directed for a in each.actions if isinstance(a, Wait))
    # Chance alone would seldom get a breaker open, so some begin as a directed scenario does.
    openings = list(dict.fromkeys(filter(None, map(_up_to_first_wait, directed))))
    asks: list[Action] = [Ask(prompt) for prompt in terrain.prompts[:2] + terrain.prompts[-3:]]
    if terrain.is_async and len(terrain.prompts) > 1:
        asks += [AskTogether(terrain.prompts[:2]), AskTogether(terrain.prompts[-3:])]
    rounds = st.tuples(
        st.sampled_from([Heal(), Heal(), None]),  # what is left of earlier trouble would come first
        _trouble(terrain, directed),
        st.sampled_from([None] * 2 * len(waits) + waits),
        st.sampled_from(asks),
    )
    return st.builds(
        lambda opening, rounds, seed: Scenario(
            (*opening, *(action for each in rounds for action in each if action)), seed
        ),
        st.sampled_from([()] * max(1, 24 * len(openings)) + openings),
        st.lists(rounds, min_size=1, max_size=3),
        st.integers(0, 2**16),
    )


def _trouble(terrain: Terrain, directed: Sequence[Scenario]) -> st.SearchStrategy[Action | None]:
    met = [replace(fault, times=1) for each in directed for fault in each.faults]
    met = [fault for fault in met if fault.hits_requests]
    pool = list(dict.fromkeys([faults.ok(), faults.latency(1), *terrain.faults, *met]))
    # Faults that invite a retry lead furthest into an application, so they get a double share.
    fault = st.sampled_from(pool + [each for each in pool if each.resend == "expected"])
    targets = [stop.target for stop in terrain.stops]
    target = st.sampled_from([None, *targets[:1] * 2, *targets])
    entry = st.builds(_repeated, fault, st.sampled_from(_TIMES))
    of_tools = dict.fromkeys(
        action
        for each in directed
        for action in each.actions
        if isinstance(action, Inject | Outage) and Target.parse(action.target).provider == TOOL
    )
    return st.one_of(
        st.builds(Inject, st.lists(entry, min_size=1, max_size=3).map(tuple), target),
        st.builds(Outage, fault, target),
        st.none(),
        st.sampled_from(list(of_tools)) if of_tools else st.nothing(),
    )


def _repeated(fault: Fault, times: int) -> Fault:
    return replace(fault, times=times)


def _up_to_first_wait(scenario: Scenario) -> tuple[Action, ...]:
    for index, action in enumerate(scenario.actions[:_LONGEST_OPENING]):
        if isinstance(action, Wait):
            return scenario.actions[: index + 1]
    return ()
