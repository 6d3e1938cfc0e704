import pytest
from hypothesis import settings

from fixtures.tool_agents import buggy_loop, hardened_loop
from fixtures.tool_agents.shop import SPECS, Shop, clerk
from pytest_llmfault import NotExercised, SpecViolation, specs, strategies
from tests.specs.agents.loops import gets, loop, watch
from tests.specs.agents.points import (
    BUDGET,
    DEGRADATION,
    TOOLS,
    broken_by,
    crash_and_resume,
    every_crash,
    every_point,
    watched_shop,
)
from tests.specs.apps import found


@every_point
def test_the_hardened_loop_passes(llmfault, spec, scripts, rules):
    assert broken_by(llmfault, hardened_loop.Agent, spec, scripts) == set()


@every_point
def test_the_buggy_loop_is_caught(llmfault, spec, scripts, rules):
    assert broken_by(llmfault, buggy_loop.Agent, spec, scripts) == rules


def test_a_run_that_stops_early_is_the_partial_tier(llmfault):
    _, tools = watched_shop(llmfault)
    llmfault.outage("tool_loop")
    answer = llmfault.run(hardened_loop.Agent(tools).ask, "Refund A17").result()
    assert answer.tier == "partial"
    assert "Order A17 arrived damaged" in answer.text
    assert found(llmfault, BUDGET, DEGRADATION) == []
    assert found(llmfault, specs.Degradation("partial", tier=lambda _: "cached")) != []


@every_crash
def test_the_hardened_loop_resumes(llmfault, target, passed, after):
    shop, rules = crash_and_resume(llmfault, hardened_loop.Agent, {}, target, passed, after)
    assert rules == set()
    assert len(shop.refunds) <= 1
    assert found(llmfault, TOOLS) == []


def test_the_buggy_loop_starts_again(llmfault):
    shop, rules = crash_and_resume(llmfault, buggy_loop.Agent, {}, "openai", 2, False)
    assert rules == {"resume-model-step-repeated", "resume-tool-step-repeated"}
    assert len(shop.refunds) == 2


@pytest.mark.llm_faults(
    strategies.plans(kinds=["tool_error", "tool_hang", "tool_result", "tool_loop", "server_error"]),
    settings=settings(max_examples=30, database=None),
)
def test_the_hardened_loop_survives_drawn_plans(llmfault):
    _, tools = watched_shop(llmfault)
    llmfault.run(hardened_loop.Agent(tools).ask, "Refund A17")
    llmfault.check(TOOLS)


def verify(llmfault, agent, *chosen, examples=10):
    def make_app():
        return agent([llmfault.tool(tool) for tool in Shop().tools]).ask

    return llmfault.verify(
        make_app, *chosen, settings=settings(max_examples=examples, database=None)
    )


@pytest.mark.slow
def test_verify_passes_the_hardened_loop(llmfault):
    llmfault.reply(clerk)
    verify(llmfault, hardened_loop.Agent, *SPECS, examples=200)


@pytest.mark.slow
def test_verify_finds_every_bug_of_the_buggy_loop(llmfault):
    llmfault.reply(clerk)
    with pytest.raises(SpecViolation) as violation:
        verify(llmfault, buggy_loop.Agent, TOOLS, BUDGET)
    planted = {rule.id for rule in (*TOOLS.rules, *BUDGET.rules)} - {"tools-too-many-attempts"}
    assert {finding.rule for finding in violation.value.findings} >= planted


@pytest.mark.slow
def test_verify_makes_a_synthetic_model_call_a_tool(llmfault):
    with pytest.raises(SpecViolation, match="tools-too-few-attempts"):
        verify(llmfault, buggy_loop.Agent, specs.Tools(max_attempts=3), examples=1)


@pytest.mark.slow
def test_verify_tries_an_error_that_is_not_the_networks(llmfault):
    def catching_too_little(run):
        def call(tool_call):
            try:
                return run(tool_call)
            except (OSError, LookupError, TypeError, ValueError) as error:
                return f"Error: {error!r}"

        return call

    llmfault.reply(lambda request: "Done." if len(request.messages) > 1 else gets("a"))
    with pytest.raises(SpecViolation, match="tools-failure-not-fed-back"):
        llmfault.verify(
            lambda: loop(watch(llmfault), guard=catching_too_little, turns=2),
            specs.Tools(),
            settings=settings(max_examples=1, database=None, phases=["generate"]),
        )


@pytest.mark.slow
@pytest.mark.parametrize("spec", [specs.Tools(), specs.Tools(max_attempts=3)], ids=repr)
def test_verify_does_not_pass_tools_that_it_cannot_see(llmfault, spec):
    llmfault.reply(clerk)
    with pytest.raises(NotExercised, match=r"llmfault\.tool"):
        llmfault.verify(
            lambda: hardened_loop.Agent(Shop().tools).ask,
            spec,
            settings=settings(max_examples=1, database=None),
        )


def test_verify_refuses_resume(llmfault):
    with pytest.raises(TypeError, match=r"Resume\(\) is for check"):
        verify(llmfault, hardened_loop.Agent, specs.Resume())


def test_a_drawn_tool_fault_prints_a_marker_that_replays_it(project):
    source = """
        import pytest
        from fixtures.tool_agents import buggy_loop, shop
        from pytest_llmfault import faults, specs, strategies

        {}
        def test_agent(llmfault):
            llmfault.reply(shop.clerk)
            agent = buggy_loop.Agent([llmfault.tool(tool) for tool in shop.Shop().tools])
            llmfault.run(agent.ask, "Refund A17")
            llmfault.check(specs.Tools())
        """
    drawn = "@pytest.mark.llm_faults(strategies.plans(kinds=['tool_error']))"
    printed = "@pytest.mark.llm_faults(faults.tool_error(), target='tool', allow_unfired=True)"
    first = project.runpytest(project.makepyfile(test_drawn=source.format(drawn)))
    assert printed in first.stdout.str()
    again = project.runpytest(project.makepyfile(test_pasted=source.format(printed)))
    again.stdout.fnmatch_lines(["*1 rule broken: tools-failure-not-fed-back*"])
