"""Scenarios for the default rules, which every `verify` plays."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._model.faults import Fault, ReplyEdit, StreamBreak
from pytest_llmfault._model.scenarios import (
    AppProfile,
    Ask,
    AskTogether,
    Endpoint,
    Heal,
    Inject,
    Outage,
    Scenario,
    scenario_for,
)
from pytest_llmfault._specs.defaults.recovery_scenarios import recovery_scenarios
from pytest_llmfault._specs.defaults.retries import family_of
from pytest_llmfault._specs.defaults.services import service_scenarios
from pytest_llmfault._specs.spec import DOWN

LIKE_FAULTS = "faults that mean the same"


def default_scenarios(profile: AppProfile) -> Iterator[Scenario]:
    for endpoint in profile.endpoints:
        yield from _every_fault(endpoint, profile.ask)
        yield from _retry_after(endpoint, profile.ask)
        yield from _later_turns(endpoint, profile.ask)
        yield from _like_faults(endpoint, profile)
    yield from _several_calls(profile)
    if profile.can_overlap:
        yield from _overlapping_calls(profile)
    yield from service_scenarios(profile)
    yield from recovery_scenarios(profile)


def _every_fault(endpoint: Endpoint, ask: Ask) -> Iterator[Scenario]:
    for fault in endpoint.faults:
        yield endpoint.scenario("every fault on every model", endpoint.outage(fault), ask)
    for fault in _passing_faults(endpoint):
        yield endpoint.scenario("a fault that passes", endpoint.inject(fault), ask)


def _passing_faults(endpoint: Endpoint) -> Iterator[Fault]:
    """The faults that may leave something behind that damages the next reply."""
    yield DOWN
    for fault in endpoint.faults:
        match fault.effect:
            case StreamBreak() if endpoint.request.stream:
                yield fault
            case ReplyEdit(needs=needs) if needs or not endpoint.setup:
                yield fault


def _retry_after(endpoint: Endpoint, ask: Ask) -> Iterator[Scenario]:
    # These lie on either side of the limits at which SDKs and applications ignore the header.
    told = [faults.rate_limit(retry_after=seconds) for seconds in (30, 90, 300)]
    for fault in (*told, faults.unavailable(retry_after=30)):
        yield endpoint.scenario("Retry-After", endpoint.outage(fault), ask)
    for series in ((5, 30, 10), (30, 5, 45), (None, 30, None)):
        script = endpoint.inject(*(faults.rate_limit(retry_after=seconds) for seconds in series))
        yield endpoint.scenario("Retry-After that rises and falls", script, ask)


def _later_turns(endpoint: Endpoint, ask: Ask) -> Iterator[Scenario]:
    """A call of several requests can fail when part of its work is done."""
    if endpoint.turns <= 1:
        return
    for done in sorted({1, endpoint.turns - 1}):
        passing = [DOWN] if done < endpoint.turns - 1 else list(_passing_faults(endpoint))
        lasting = [replace(fault, times=20) for fault in endpoint.faults]
        for fault in (*passing, *lasting):
            script = endpoint.inject(faults.ok(times=done), fault)
            yield endpoint.scenario("a fault in a later turn", script, ask)


def _like_faults(endpoint: Endpoint, profile: AppProfile) -> Iterator[Scenario]:
    """Each fault of a family, and then the commonest, which shows how the family is handled."""
    families: dict[str | None, list[Fault]] = {}
    for fault in sorted(endpoint.faults, key=lambda fault: fault != DOWN):
        families.setdefault(family_of(fault), []).append(fault)
    new_calls = profile.new_calls()
    ask, other = next(new_calls), next(new_calls)
    for usual, *similar in (group for family, group in families.items() if family):
        for fault in similar:
            first = endpoint.outage(fault), ask, Heal(endpoint.target)
            yield endpoint.scenario(LIKE_FAULTS, *first, endpoint.outage(usual), other)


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
