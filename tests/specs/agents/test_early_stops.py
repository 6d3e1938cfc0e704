"""Calls that tools spoil while every request succeeds, in `Logged` and in the metrics."""

import logging

import pytest

from pytest_llmfault import NotExercised, faults
from pytest_llmfault.specs import Logged
from tests.specs.agents.loops import create, gets, loop, retried, unguarded, watch
from tests.specs.apps import found


def apologising(ask):
    def call(prompt):
        try:
            return ask(prompt)
        except ConnectionError:
            return "Sorry."

    return call


def run(llmfault, fault, outer, is_logged=False):
    def ask(prompt):
        try:
            return outer(loop(watch(llmfault), guard=unguarded, turns=3))(prompt)
        finally:
            if is_logged:
                logging.getLogger("app").warning("It went wrong.")

    llmfault.reply(gets("a"), "Done.")
    llmfault.outage(fault)
    llmfault.run(ask, "hi")


@pytest.mark.parametrize("is_logged", [False, True])
@pytest.mark.parametrize(
    ("fault", "outer", "rule", "tier"),
    [
        ("tool_error", unguarded, "logged-silent-failure", "failed"),
        ("tool_error", apologising, "logged-silent-degradation", "partial"),
        ("tool_loop", unguarded, "logged-silent-degradation", "partial"),
    ],
)
def test_an_early_stop(llmfault, fault, outer, rule, tier, is_logged):
    run(llmfault, fault, outer, is_logged)
    assert found(llmfault, Logged()) == ([] if is_logged else [rule])
    assert llmfault.history.metrics().tiers == {tier: 1}


def test_a_tool_whose_result_is_the_answer_is_no_early_stop(llmfault):
    def ask(prompt):
        create([{"role": "user", "content": prompt}])
        return retried()(watch(llmfault)["get"], {"key": "a"})

    llmfault.reply(gets("a"))
    llmfault.inject(faults.tool_error())
    llmfault.run(ask, "hi")
    assert llmfault.history.metrics().tiers == {"full": 1}
    with pytest.raises(NotExercised):
        llmfault.check(Logged())


def test_a_call_with_a_slow_tool_is_not_a_healthy_one(llmfault):
    llmfault.simulate(latency=1)
    llmfault.reply(gets("a"), "Done.", gets("a"), "Done.")
    llmfault.inject(faults.ok(), faults.latency(8), target="tool")
    for prompt in "ab":
        llmfault.run(loop(watch(llmfault)), prompt)
    metrics = llmfault.history.metrics()
    assert (metrics.healthy_p95, metrics.p95, len(metrics.flags)) == (2, 10, 1)


def test_bad_input_is_named(llmfault):
    with pytest.raises(ValueError, match="not tools"):
        llmfault.simulate(target="tool", latency=1)
    with pytest.raises(TypeError, match="tier='full'"):
        llmfault.history.metrics(tier="full")
    with pytest.raises(ValueError, match="log level"):
        Logged(-1)
