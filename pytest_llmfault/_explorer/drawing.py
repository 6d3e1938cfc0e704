"""Has Hypothesis draw whole scenarios, and variations of those that reached something new.

They are drawn first and played afterwards. Hypothesis cannot await, as `averify` must, and it
would stop at the first bug, where `verify` goes on to find the others.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st

from pytest_llmfault import faults
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.profiles import AppProfile, Endpoint
from pytest_llmfault._model.scenarios import (
    Action,
    Ask,
    AskTogether,
    Cancel,
    Heal,
    Inject,
    Outage,
    Scenario,
    Wait,
)
from pytest_llmfault._model.services import SERVICE
from pytest_llmfault._model.targets import TOOL, Target
from pytest_llmfault._specs.spec import PAUSE

_TIMES = (1, 1, 1, 2, 2)
_WAITS = (1, 10, 60, 600)
_LONGEST_OPENING = 16
_CONVERSATION_SHARE = 4
# A search goes on for as long as each batch reaches something new. A batch is this share of
# `max_examples`, so that a user who asks for more examples gets more patience too.
_BATCHES, _SMALLEST_BATCH = 6, 8
_MOST_PARENTS = 64


@dataclass(frozen=True)
class Draw:
    """A drawn scenario, which may be meant to follow one that is not known yet."""

    scenario: Scenario
    parent: int | None  # which of the scenarios that are worth varying

    def __call__(self, parents: Sequence[Scenario]) -> Scenario:
        if self.parent is None or not parents:
            return self.scenario
        opening = _opening_of(parents[self.parent % len(parents)])
        return replace(self.scenario, actions=opening + self.scenario.actions)


def batches(
    profile: AppProfile, directed: Sequence[Scenario], settings: hypothesis.settings
) -> Iterator[list[Draw]]:
    most = settings.max_examples
    size = min(max(most // _BATCHES, _SMALLEST_BATCH), most)
    draws = _draws(profile, directed)
    yield _drawn(draws, settings, size)  # Drawing takes time, and a search may end here.
    rest = _drawn(draws, settings, most)[size:] if most > size else []
    for start in range(0, len(rest), size):
        yield rest[start : start + size]


def _drawn(draws: st.SearchStrategy[Draw], settings: hypothesis.settings, most: int) -> list[Draw]:
    drawn: list[Draw] = []

    @hypothesis.settings(
        settings,
        max_examples=most,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(draws)
    def collect(draw: Draw) -> None:
        drawn.append(draw)

    collect()
    return drawn


def _draws(profile: AppProfile, directed: Sequence[Scenario]) -> st.SearchStrategy[Draw]:
    """Rounds of trouble, a wait and a call, made of the faults and waits that the specs probe."""
    waits = [Wait(seconds) for seconds in _WAITS]
    waits += dict.fromkeys(a for each in directed for a in each.actions if isinstance(a, Wait))
    waits = [wait for wait in waits if wait != PAUSE]  # PAUSE marks the start of an epilogue.
    new_calls: list[Action] = [Ask(prompt) for prompt in profile.prompts[:2] + profile.prompts[-3:]]
    if profile.can_overlap:
        new_calls += [AskTogether(profile.prompts[:2]), AskTogether(profile.prompts[-3:])]
    cancels = [Cancel(1)] if profile.can_cancel else []
    rounds = st.tuples(
        # Faults left over from an earlier round would fire before this round's.
        st.sampled_from([Heal(), Heal(), None]),
        _trouble(profile, directed),
        st.sampled_from([None] * 2 * len(waits) + waits),
        st.sampled_from([None] * 9 + cancels),
        st.sampled_from(new_calls),
    )

    def scenarios(openings: Sequence[tuple[Action, ...]], most: int) -> st.SearchStrategy[Scenario]:
        return st.builds(
            lambda opening, rounds, seed: Scenario(
                (*opening, *(action for each in rounds for action in each if action)), seed
            ),
            st.sampled_from(openings),
            st.lists(rounds, min_size=1, max_size=most),
            st.integers(0, 2**16),
        )

    conversations = [turn.before for turn in profile.turns]
    fresh = scenarios([()] * _CONVERSATION_SHARE + conversations, most=3)
    return st.one_of(
        st.builds(Draw, fresh, st.none()),
        st.builds(Draw, scenarios([()], most=2), st.sampled_from(range(_MOST_PARENTS))),
    )


def _opening_of(parent: Scenario) -> tuple[Action, ...]:
    """The start of a scenario, for other rounds to follow."""
    opening = tuple(takewhile(lambda action: action != PAUSE, parent.actions[:_LONGEST_OPENING]))
    scripted = (fault for a in opening if isinstance(a, Inject) for fault in a.faults)
    # No other script could fire after one that never ends.
    return (*opening, Heal()) if any(fault.times is None for fault in scripted) else opening


def _trouble(profile: AppProfile, directed: Sequence[Scenario]) -> st.SearchStrategy[Action | None]:
    troubles = [a for each in directed for a in each.actions if isinstance(a, Inject | Outage)]
    of_models = (a for a in troubles if Target.parse(a.target).provider not in (TOOL, SERVICE))
    met = [replace(fault, times=1) for fault in Scenario(tuple(of_models)).faults]
    met = [fault for fault in met if fault.hits_requests]
    every = dict.fromkeys([faults.ok(), faults.latency(1), *profile.faults, *met])
    pool = profile.one_of_each_class(every, *profile.stages)
    # Faults that invite a retry lead furthest into an application, so they get a double share.
    fault = st.sampled_from(pool + [each for each in pool if each.resend == "expected"])
    targets = [endpoint.target for endpoint in profile.endpoints]
    target = st.sampled_from([None, *targets[:1] * 2, *targets])
    entry = st.builds(_repeated, fault, _counts(profile.endpoints))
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
    script = st.lists(st.builds(_repeated, fault, _counts([service])), min_size=1, max_size=3)
    return st.builds(Inject, script.map(tuple), st.just(service.target)) | fault.map(service.outage)


def _counts(endpoints: Sequence[Endpoint]) -> st.SearchStrategy[int]:
    """Short bursts, and those that just exhaust or outlast the application's own attempts."""
    layers = {count for each in endpoints for count in (each.sdk_attempts, each.attempts)}
    learned = sorted({count + more for count in layers for more in (0, 1)})
    return st.sampled_from([*_TIMES, *learned])


def _repeated(fault: Fault, times: int) -> Fault:
    return replace(fault, times=times)
