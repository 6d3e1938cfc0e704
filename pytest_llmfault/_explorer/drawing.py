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
    AppProfile,
    Ask,
    AskTogether,
    Cancel,
    Endpoint,
    Heal,
    Inject,
    Outage,
    Scenario,
    Wait,
)
from pytest_llmfault._model.services import SERVICE
from pytest_llmfault._model.targets import TOOL, Target
from pytest_llmfault._specs.spec import PAUSE

_TIMES = (1, 1, 1, 2, 2, 3, 5, 9)
_WAITS = (1, 10, 60, 600)
_LONGEST_OPENING = 16
_CONVERSATION_SHARE = 4


def draw(
    profile: AppProfile, directed: Sequence[Scenario], settings: hypothesis.settings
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
    @hypothesis.given(_scenarios(profile, directed))
    def collect(scenario: Scenario) -> None:
        drawn.append(scenario)

    collect()
    return drawn


def _scenarios(profile: AppProfile, directed: Sequence[Scenario]) -> st.SearchStrategy[Scenario]:
    """Rounds of trouble, a wait and a call, made of the faults and waits that the specs probe."""
    waits = [Wait(seconds) for seconds in _WAITS]
    waits += dict.fromkeys(a for each in directed for a in each.actions if isinstance(a, Wait))
    waits = [wait for wait in waits if wait != PAUSE]  # PAUSE marks the start of an epilogue.
    # Chance alone would seldom get a breaker open, so some scenarios begin as a directed one does.
    openings = list(dict.fromkeys(filter(None, map(_up_to_first_wait, directed))))
    new_calls: list[Action] = [Ask(prompt) for prompt in profile.prompts[:2] + profile.prompts[-3:]]
    if profile.can_overlap:
        new_calls += [AskTogether(profile.prompts[:2]), AskTogether(profile.prompts[-3:])]
    openings += (turn.before for turn in profile.turns for _ in range(_CONVERSATION_SHARE))
    cancels = [Cancel(1)] if profile.can_cancel else []
    rounds = st.tuples(
        # Faults left over from an earlier round would fire before this round's.
        st.sampled_from([Heal(), Heal(), None]),
        _trouble(profile, directed),
        st.sampled_from([None] * 2 * len(waits) + waits),
        st.sampled_from([None] * 9 + cancels),
        st.sampled_from(new_calls),
    )
    return st.builds(
        lambda opening, rounds, seed: Scenario(
            (*opening, *(action for each in rounds for action in each if action)), seed
        ),
        st.sampled_from([()] * max(1, 24 * len(openings)) + openings),
        st.lists(rounds, min_size=1, max_size=3),
        st.integers(0, 2**16),
    )


def _trouble(profile: AppProfile, directed: Sequence[Scenario]) -> st.SearchStrategy[Action | None]:
    troubles = [a for each in directed for a in each.actions if isinstance(a, Inject | Outage)]
    of_models = (a for a in troubles if Target.parse(a.target).provider not in (TOOL, SERVICE))
    met = [replace(fault, times=1) for fault in Scenario(tuple(of_models)).faults]
    met = [fault for fault in met if fault.hits_requests]
    pool = list(dict.fromkeys([faults.ok(), faults.latency(1), *profile.faults, *met]))
    # Faults that invite a retry lead furthest into an application, so they get a double share.
    fault = st.sampled_from(pool + [each for each in pool if each.resend == "expected"])
    targets = [endpoint.target for endpoint in profile.endpoints]
    target = st.sampled_from([None, *targets[:1] * 2, *targets])
    entry = st.builds(_repeated, fault, st.sampled_from(_TIMES))
    of_tools = dict.fromkeys(a for a in troubles if Target.parse(a.target).provider == TOOL)
    return st.one_of(
        st.builds(Inject, st.lists(entry, min_size=1, max_size=3).map(tuple), target),
        st.builds(Outage, fault, target),
        st.none(),
        st.sampled_from(list(of_tools)) if of_tools else st.nothing(),
        st.one_of([*map(_service_trouble, profile.services)]),
    )


def _service_trouble(service: Endpoint) -> st.SearchStrategy[Action]:
    told = faults.rate_limit(retry_after=5)
    fault = st.sampled_from([faults.ok(), faults.latency(10), told, *service.faults])
    script = st.lists(st.builds(_repeated, fault, st.sampled_from(_TIMES)), min_size=1, max_size=3)
    return st.builds(Inject, script.map(tuple), st.just(service.target)) | fault.map(service.outage)


def _repeated(fault: Fault, times: int) -> Fault:
    return replace(fault, times=times)


def _up_to_first_wait(scenario: Scenario) -> tuple[Action, ...]:
    for index, action in enumerate(scenario.actions[:_LONGEST_OPENING]):
        if isinstance(action, Wait):
            return scenario.actions[: index + 1]
    return ()
