"""Scenarios for the default rules, which every `verify` plays."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._model.faults import Fault, ReplyEdit, StreamBreak
from pytest_llmfault._model.profiles import AppProfile, Endpoint, StageProfile
from pytest_llmfault._model.scenarios import (
    Ask,
    AskTogether,
    Heal,
    Inject,
    Outage,
    Scenario,
    prompts_of,
    scenario_for,
)
from pytest_llmfault._specs.defaults.recovery_scenarios import recovery_scenarios
from pytest_llmfault._specs.defaults.retries import family_of
from pytest_llmfault._specs.defaults.services import service_scenarios
from pytest_llmfault._specs.spec import DOWN, inject_after

# These lie on either side of the limits at which SDKs and applications ignore the header. The
# shortest makes a storm of a loop that only time bounds.
_TOLD_TO_WAIT = (
    *(faults.rate_limit(retry_after=seconds) for seconds in (30, 90, 300, 1)),
    faults.unavailable(retry_after=30),
)


def default_scenarios(profile: AppProfile) -> Iterator[Scenario]:
    for scenario in _of_any_length(profile):
        calls = sum(len(prompts_of(action)) for action in scenario.actions)
        if calls <= (profile.most_calls or calls):
            yield scenario


def _of_any_length(profile: AppProfile) -> Iterator[Scenario]:
    for endpoint in profile.endpoints:
        for stage in endpoint.stages:
            yield from _every_fault(endpoint, stage, profile.ask)
            yield from _faults_that_pass(endpoint, stage, profile)
            yield from _later_turns(endpoint, stage, profile)
        yield from _changing_retry_after(endpoint, profile.ask)
        yield from _like_faults(endpoint, profile)
    for branch in profile.branches:
        for stage in branch.stages:
            yield from _every_fault(branch, stage, profile.ask)
            yield from _faults_that_pass(branch, stage, profile)
        for stage in branch.repeated_stages:
            yield from _later_turns(branch, stage, profile)
    yield from _several_calls(profile)
    if profile.can_overlap:
        yield from _overlapping_calls(profile)
    yield from service_scenarios(profile)
    yield from recovery_scenarios(profile)


def _lasting(done: int, endpoint: Endpoint, fault: Fault) -> Inject | Outage:
    if not done:
        return endpoint.outage(fault)
    return inject_after(done, endpoint, replace(fault, times=None))


def _every_fault(endpoint: Endpoint, stage: StageProfile, ask: Ask) -> Iterator[Scenario]:
    done = stage.positions[0]
    if len(stage.positions) >= len(stage.faults):
        # Calls this wide are dear, and a search may afford only a few. One can meet every fault.
        script = inject_after(done, endpoint, *stage.faults)
        yield endpoint.scenario("every fault in one call", script, ask, aim=stage.aim(None))
    clause = "every fault at a later stage" if done else "every fault on every model"
    for fault in stage.faults:
        yield endpoint.scenario(clause, _lasting(done, endpoint, fault), ask, aim=stage.aim(fault))
    for fault in _TOLD_TO_WAIT[:1] if done else _TOLD_TO_WAIT:
        trouble = _lasting(done, endpoint, fault)
        yield endpoint.scenario("Retry-After", trouble, ask, aim=stage.aim(fault))


def _one_of_each_class(stage: StageProfile, profile: AppProfile) -> list[Fault]:
    """The commonest fault stands for its own class."""
    return profile.one_of_each_class(sorted(stage.faults, key=lambda fault: fault != DOWN), stage)


def _faults_that_pass(
    endpoint: Endpoint, stage: StageProfile, profile: AppProfile
) -> Iterator[Scenario]:
    """What a failure leaves behind may damage the reply that the next layer or stage gets."""
    for fault in _one_of_each_class(stage, profile):
        bursts = profile.bursts(stage, fault)
        if fault == DOWN:  # With one more, the next layer meets a failure too, and has to retry.
            longer = [replace(each, times=each.times + 1) for each in bursts if each.times]
            bursts = [fault, *bursts, *longer]
        for burst in bursts:
            script = inject_after(stage.positions[0], endpoint, burst)
            yield endpoint.scenario("a fault that passes", script, profile.ask)


def _later_turns(
    endpoint: Endpoint, stage: StageProfile, profile: AppProfile
) -> Iterator[Scenario]:
    """A stage that asks again and again can fail when part of its work is done."""
    if len(stage.positions) == 1:
        return
    second, last = stage.positions[1], stage.positions[-1]
    for fault in _one_of_each_class(stage, profile):
        troubles = [_lasting(done, endpoint, fault) for done in (second, last)]
        passing = profile.bursts(stage, fault)
        if fault == DOWN or isinstance(fault.effect, StreamBreak | ReplyEdit):
            passing.append(fault)  # What it leaves behind may damage the next reply.
        troubles += (inject_after(last, endpoint, burst) for burst in passing)
        if fault == DOWN:
            troubles.append(inject_after(second, endpoint, fault))
        for trouble in troubles:
            yield endpoint.scenario("a fault in a later turn", trouble, profile.ask)


def _changing_retry_after(endpoint: Endpoint, ask: Ask) -> Iterator[Scenario]:
    for series in ((5, 30, 10), (30, 5, 45), (None, 30, None)):
        script = endpoint.inject(*(faults.rate_limit(retry_after=seconds) for seconds in series))
        yield endpoint.scenario("Retry-After that rises and falls", script, ask)


def _like_faults(endpoint: Endpoint, profile: AppProfile) -> Iterator[Scenario]:
    """Each fault of a family, and then the commonest, which shows how the family is handled."""
    families: dict[str | None, list[Fault]] = {}
    for fault in sorted(endpoint.faults, key=lambda fault: fault != DOWN):
        families.setdefault(family_of(fault), []).append(fault)
    new_calls = profile.new_calls()
    ask, other = next(new_calls), next(new_calls)
    for group in (group for family, group in families.items() if family):
        usual, *similar = profile.one_of_each_class(group, endpoint.stages[0])
        for fault in similar:
            first = endpoint.outage(fault), ask, Heal(endpoint.target)
            yield endpoint.scenario(
                "faults that mean the same", *first, endpoint.outage(usual), other
            )


def _several_calls(profile: AppProfile) -> Iterator[Scenario]:
    new_calls = profile.new_calls()
    ask, other = next(new_calls), next(new_calls)
    yield scenario_for("repeated prompts", ask, ask, other, Outage(DOWN), ask)
    yield scenario_for("a new prompt in an outage", ask, Outage(DOWN), other, Heal(), other)
    for first, second in profile.similar_prompts:
        yield scenario_for(
            "long prompts that are nearly alike", Ask(first), Outage(DOWN), Ask(second)
        )
    for fault in (faults.max_tokens(), faults.stream_truncated()):
        if fault in profile.faults:
            bad = profile.everywhere(fault)
            yield scenario_for("a bad reply, then an outage", *bad, ask, Heal(), Outage(DOWN), ask)
    # The whole reply shows which words the application always adds, and so are no warning.
    for endpoint in profile.endpoints:
        for fault in (faults.max_tokens(), faults.stream_truncated(), faults.empty_reply()):
            if fault in endpoint.faults:
                cut = endpoint.outage(fault)
                yield endpoint.scenario("a whole reply, then a bad one", ask, cut, other)


def _overlapping_calls(profile: AppProfile) -> Iterator[Scenario]:
    if len(profile.prompts) < 2:
        return
    both = AskTogether(profile.prompts[:2])
    slow, slower = faults.latency(1), faults.latency(2)
    told = faults.rate_limit(retry_after=30)
    for script in ((slower, slow), (DOWN,), (slow, DOWN), (DOWN, DOWN, slow), (told, DOWN)):
        yield scenario_for("overlapping calls", Inject(script), both)
    yield scenario_for("overlapping calls", Outage(DOWN, profile.endpoints[0].target), both)
    again = map(Ask, both.prompts)
    yield scenario_for("overlapping calls", Inject((slower, slow)), both, Outage(DOWN), *again)
