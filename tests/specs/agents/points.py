"""The points on which a hardened agent and a buggy one are told apart, whatever they run on."""

import pytest

from fixtures.tool_agents.shop import SPECS, Shop, clerk
from pytest_llmfault import faults, specs
from tests.specs.apps import found

TOOLS, BUDGET, DEGRADATION = SPECS
LOOP = faults.tool_loop(times=None)
LOOKUP, REFUND = "tool/find_order", "tool/refund"

# For each: the spec, the scripts by target, and the rules that a buggy agent breaks.
POINTS = {
    "no retry": (
        TOOLS,
        {LOOKUP: [faults.tool_error()]},
        {"tools-too-few-attempts", "tools-failure-not-fed-back"},
    ),
    "no timeout": (
        TOOLS,
        {LOOKUP: [faults.tool_hang()]},
        {"tools-timeout-exceeded", "tools-failure-not-fed-back"},
    ),
    "failure not fed back": (
        TOOLS,
        {REFUND: [faults.tool_error()]},
        {"tools-failure-not-fed-back"},
    ),
    "call id without a result": (TOOLS, {REFUND: [faults.tool_result(None)]}, {"orphan-tool-call"}),
    "broken arguments run": (
        TOOLS,
        {None: [faults.ok(), faults.bad_tool_arguments()]},
        {"tools-broken-arguments-ran"},
    ),
    "cut-off arguments run": (
        TOOLS,
        {None: [faults.ok(), faults.max_tokens()]},
        {"tools-broken-arguments-ran"},
    ),
    "broken arguments raise": (
        specs.Tools(),
        {None: [faults.schema_violation()]},
        {"tools-broken-arguments-unhandled"},
    ),
    "unknown tool": (
        specs.Tools(),
        {None: [faults.unknown_tool()]},
        {"tools-unknown-tool-unhandled"},
    ),
    "retry repeats a refund": (
        TOOLS,
        {None: [faults.ok(times=2), faults.server_error()]},
        {"tools-side-effect-repeated"},
    ),
    "endless loop": (
        BUDGET,
        {None: [LOOP]},
        {"budget-attempts-exceeded", "budget-tokens-exceeded", "budget-tool-calls-exceeded"},
    ),
    "slow loop": (
        specs.Budget(seconds=60),
        {None: [faults.latency(19), LOOP], "tool": [faults.latency(9, times=None)]},
        {"budget-seconds-exceeded"},
    ),
}
every_point = pytest.mark.parametrize(("spec", "scripts", "rules"), POINTS.values(), ids=POINTS)

# A run has three requests and two tools.
every_crash = pytest.mark.parametrize(
    ("target", "passed", "after"),
    [
        (target, passed, after)
        for target, steps in (("openai", 3), ("tool", 2))
        for passed in range(steps)
        for after in (False, True)
    ],
)


def watched_shop(llmfault):
    shop = Shop()
    llmfault.reply(clerk)
    return shop, [llmfault.tool(tool) for tool in shop.tools]


def broken_by(llmfault, agent, spec, scripts):
    _, tools = watched_shop(llmfault)
    for target, script in scripts.items():
        llmfault.inject(*script, target=target)
    llmfault.run(agent(tools).ask, "Refund A17")
    return set(found(llmfault, spec))


def crash_and_resume(llmfault, agent, saved, target, passed, after, ticket="ticket 1"):
    """Each call has an agent of its own, as after a restart."""
    shop, tools = watched_shop(llmfault)
    llmfault.inject(*[faults.ok()] * passed, faults.crash(after), target=target)
    claims = set()
    crashed = llmfault.run(agent(tools, saved, claims).ask, "Refund A17", ticket)
    assert type(crashed.error).__name__ == "Crashed"
    assert (
        llmfault.run(agent(tools, saved, claims).ask, "Refund A17", ticket).result().tier == "full"
    )
    return shop, set(found(llmfault, specs.Resume()))
