"""The scenarios that `verify` plays for `Tools`."""

import glob
from collections.abc import Iterator
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._model.profiles import AppProfile, Endpoint
from pytest_llmfault._model.scenarios import (
    Action,
    Inject,
    Outage,
    Scenario,
    Wait,
    replies_in,
    scenario_for,
)
from pytest_llmfault._model.targets import TOOL
from pytest_llmfault._specs.spec import (
    DOWN,
    inject_after,
)


def for_tools(
    profile: AppProfile, *, max_attempts: int | None, timeout: float | None, has_once: bool
) -> Iterator[Scenario]:
    healthy = profile.healthy_endpoints
    names = dict.fromkeys(name for endpoint in healthy for name in endpoint.request.tools)
    # A model that calls no tool by itself is made to call one.
    openings: list[tuple[Action, ...]] = [()]
    openings += (
        (endpoint.inject(faults.tool_loop()),)
        for endpoint in healthy
        if endpoint.turns == 1 and faults.tool_loop() in endpoint.faults
    )
    openings += (setup for setup in dict.fromkeys(profile.tools.values()) if replies_in(setup))
    for opening in openings:
        for target in (TOOL, *(f"{TOOL}/{glob.escape(name)}" for name in names)):
            for clause, trouble in _troubles(target, max_attempts, timeout):
                # A tool that was left behind has time to finish its work.
                ending = [Wait(timeout)] if timeout and "timeout" in clause else []
                yield scenario_for(clause, *opening, trouble, profile.ask, *ending)
        if not has_once or replies_in(opening):
            continue
        for endpoint in healthy:
            for script in _failures_after_a_tool(endpoint, 0 if opening else 1, profile):
                clause = "a request that fails after a tool"
                yield scenario_for(clause, *opening, script, profile.ask)
    if has_once:
        for branch in profile.branches:
            looping = replace(branch, stages=branch.repeated_stages)
            for script in _failures_after_a_tool(looping, 1, profile):
                yield branch.scenario("a request that fails after a tool", script, profile.ask)


def _failures_after_a_tool(
    endpoint: Endpoint, first_turn: int, profile: AppProfile
) -> Iterator[Inject]:
    """Any layer of retries may start the work again, and each class of fault may have its own."""
    for stage in endpoint.stages:
        failures = [DOWN, faults.unavailable(times=endpoint.attempts), faults.tool_loop()]
        for fault in profile.one_of_each_class(stage.faults, stage):
            failures += profile.bursts(stage, fault)
        for done in (position for position in stage.positions if position >= first_turn):
            yield from (inject_after(done, endpoint, fault) for fault in failures)


def _troubles(
    target: str, max_attempts: int | None, timeout: float | None
) -> Iterator[tuple[str, Action]]:
    yield "a tool that fails once", Inject((faults.tool_error(),), target)
    yield "a tool that is down", Outage(faults.tool_error(), target)
    yield "a tool with a bug", Inject((faults.tool_error(RuntimeError),), target)
    yield "a tool that fails after its work", Inject((faults.tool_error(after=True),), target)
    if max_attempts and max_attempts > 2:
        script = (faults.tool_error(times=max_attempts - 1),)
        yield "one failure short of max_attempts", Inject(script, target)
    if timeout:
        yield "a tool that hangs", Outage(faults.tool_hang(), target)
        for share, clause in ((0.99, "just inside its timeout"), (1.01, "just past its timeout")):
            slow = faults.latency(round(timeout * share, 6))
            yield f"a tool {clause}", Inject((slow,), target)
