"""Scenarios on what a failure leaves behind: in a conversation, a tool, a wait or a pool."""

import glob
import itertools
from collections.abc import Iterator
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.profiles import AppProfile, Endpoint, Turn
from pytest_llmfault._model.scenarios import (
    Action,
    Ask,
    AskTogether,
    Cancel,
    Heal,
    Inject,
    Outage,
    Scenario,
    scenario_for,
)
from pytest_llmfault._model.targets import TOOL
from pytest_llmfault._specs.defaults.recovery import PROBES
from pytest_llmfault._specs.spec import DOWN, PAUSE, SETTLE, SLOW

# One fault stands for each way in which a request can fail, since each takes its own path
# through the application's handlers.
_WAYS_TO_FAIL = (
    DOWN,
    faults.connect_error(),
    faults.hang(),
    faults.bad_request(),
    faults.malformed_body(),
    faults.empty_reply(),
    faults.stream_cut(),
)
# These leave a turn half made, or make the application rewrite its conversation.
_TURN_DAMAGING = (
    faults.context_overflow(),
    faults.content_filter(),
    faults.max_tokens(),
    faults.stream_truncated(),
    faults.bad_tool_arguments(),
)
_TOOL_FAULTS = (faults.tool_error(), faults.tool_hang())
# Together these show a leak from a pool of up to 21 permits.
_FAILURES, _CALLS_AT_ONCE = 10, 12
_MOST_REQUESTS = 4  # of one call, each of which is given its own scenarios
_LEAVE = Cancel(1)


def recovery_scenarios(profile: AppProfile) -> Iterator[Scenario]:
    for turn in profile.turns:
        yield from _in_a_conversation(turn, profile)
    for trouble in _tool_troubles(profile):
        yield scenario_for("a tool that fails or hangs", *trouble, profile.ask)
    for trouble in _after_a_tool(profile):
        yield scenario_for("a request that fails after a tool", *trouble, profile.ask)
    if profile.can_cancel:
        # The last of these closes a generator at its first item.
        for leaving in (*((*wait, _LEAVE) for wait in _waits(profile)), (SLOW, Cancel(0))):
            actions = *leaving, profile.ask, *after_leaving(profile.ask)
            yield scenario_for("a caller who leaves", *actions)
    yield from _many_failures(profile)


def after_leaving(ask: Ask) -> tuple[Action, ...]:
    """What must follow a cancelled call, for a reproduction to tell the bug from its fix.

    Work that the call left running shows only if time passes. Once it is fixed, the call may stop
    before its first request, and `check` fails if no call has sent any.
    """
    return SETTLE, Heal(), ask


def _at_each_request(
    endpoints: tuple[Endpoint, ...],
) -> Iterator[tuple[Endpoint, tuple[Fault, ...]]]:
    """Each request of a call, with the script that lets the model's earlier ones through."""
    for index, endpoint in enumerate(endpoints[:_MOST_REQUESTS]):
        done = sum(other.target == endpoint.target for other in endpoints[:index])
        yield endpoint, (faults.ok(times=done),) if done else ()


def _in_a_conversation(turn: Turn, profile: AppProfile) -> Iterator[Scenario]:
    troubles = [*_tool_troubles(profile), *_after_a_tool(profile)]
    for endpoint, passed in _at_each_request(turn.endpoints):
        fitting = (each for each in (*_WAYS_TO_FAIL, *_TURN_DAMAGING) if each in endpoint.faults)
        (stage,) = endpoint.stages
        for fault in profile.one_of_each_class(fitting, stage):
            lengths = [replace(fault, times=None), *profile.bursts(stage, fault)[:1]]
            if fault == DOWN or fault in _TURN_DAMAGING:
                lengths.append(fault)  # With a history to rewrite, the call may now ask again.
            troubles += [(endpoint.inject(*passed, each),) for each in lengths]
    troubles += [
        (*each.outages[:-1], Outage(DOWN, each.outages[-1].target))
        for each in profile.endpoints
        if each.outages
    ]
    troubles += [(each.outage(DOWN),) for each in profile.healthy_services]
    if profile.can_cancel:
        troubles += [(*wait, _LEAVE) for wait in _waits(profile)]
    for trouble in dict.fromkeys(troubles):
        actions = *turn.before, *trouble, turn.ask, Heal(), *turn.after
        yield scenario_for("a fault in a conversation", *actions)
    # A turn that failed early may upset the summary or the trim that comes later.
    if len(turn.before) < 2:
        return
    for trouble in ((Outage(DOWN),), *_tool_troubles(profile)):
        first, second, *others = turn.before
        actions = first, *trouble, second, Heal(), *others, turn.ask, *turn.after
        yield scenario_for("a fault early in a long conversation", *actions)


def _tool_troubles(profile: AppProfile) -> list[tuple[Action, ...]]:
    return [
        (*setup, Outage(fault, f"{TOOL}/{glob.escape(name)}"))
        for name, setup in profile.tools.items()
        for fault in _TOOL_FAULTS
    ]


def _after_a_tool(profile: AppProfile) -> Iterator[tuple[Action, ...]]:
    """Faults in the request after an injected tool call. Unprompted ones are covered elsewhere."""
    for calling in profile.tool_setup:
        fitting = profile.matching(calling.target)[0].faults
        for fault in (each for each in (DOWN, *_TURN_DAMAGING) if each in fitting):
            yield (replace(calling, faults=(*calling.faults, replace(fault, times=None))),)


def _waits(profile: AppProfile) -> Iterator[tuple[Action, ...]]:
    """What makes a call wait for a request, a backoff, a stream or a tool."""
    slow = faults.latency(5)
    for endpoint in profile.healthy_endpoints:
        scripts: list[tuple[Fault, ...]] = [(slow,), (faults.rate_limit(retry_after=5),)]
        if endpoint.turns > 1:
            scripts.append((faults.ok(times=endpoint.turns - 1), slow))
        if endpoint.request.stream:
            scripts.append((faults.stream_stall(),))
        yield from ((endpoint.inject(*script),) for script in scripts)
    for calling in profile.tool_setup:
        yield (replace(calling, faults=(*calling.faults, slow)),)
    for service in profile.healthy_services:
        yield (service.inject(slow),)
    for name, setup in profile.tools.items():
        yield *setup, Inject((faults.tool_hang(),), f"{TOOL}/{glob.escape(name)}")


def _many_failures(profile: AppProfile) -> Iterator[Scenario]:
    healthy = profile.healthy_endpoints
    ways: list[tuple[Action, ...]] = [
        (Outage(DOWN),),
        *((each.outage(DOWN),) for each in healthy[1:]),
    ]
    last = healthy[-1]
    fitting = (fault for fault in _WAYS_TO_FAIL if fault in last.faults)
    ways += [
        (last.outage(f),) for f in profile.one_of_each_class(fitting, *last.stages) if f != DOWN
    ]
    for service in profile.healthy_services:
        failures = profile.one_of_each_class((DOWN, faults.connect_error()), *service.stages)
        ways += [(service.outage(fault),) for fault in failures]
    setups = dict.fromkeys(profile.tools.values())
    ways += [(Outage(faults.tool_error(), TOOL), *setup) for setup in setups]
    if profile.can_cancel:
        ways.append((Outage(faults.latency(5)), _LEAVE))
    for outage, *each_time in ways:
        new_calls = profile.new_calls()
        calls = [a for ask in itertools.islice(new_calls, _FAILURES) for a in (*each_time, ask)]
        probes = tuple(itertools.islice(new_calls, PROBES))
        together = AskTogether(
            tuple(ask.prompt for ask in itertools.islice(new_calls, _CALLS_AT_ONCE))
        )
        if profile.can_overlap:
            calls += (Heal(), PAUSE, *probes, SLOW, together)
        yield scenario_for("many failures, and then overlapping calls", outage, *calls)
