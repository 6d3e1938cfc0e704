"""Drawn plans, in the marker and under plain `@given`."""

import re
import textwrap

import pytest
from hypothesis import find, given, settings
from hypothesis.vendor.pretty import pretty

from pytest_llmfault import faults, strategies
from tests.sdks import achat, chat

HEAD = """
import pytest
from hypothesis import given, settings
from pytest_llmfault import LLMFault, faults, specs
from pytest_llmfault.strategies import plans
from tests.sdks import achat, chat

FEW = settings(max_examples=20, derandomize=True)
"""
FEW = settings(max_examples=10, database=None, derandomize=True)


@pytest.fixture
def run(project):
    def run(source, *args):
        project.makepyfile(test_it=HEAD + source)
        return project.runpytest(*args)

    return run


def printed_markers(result):
    text = "\n".join(line[1:] for line in result.outlines if line.startswith("E "))
    markers = re.findall(r"^ *@pytest\.mark\.llm_faults\((?:\n.*?\n *\)|[^\n]*)", text, re.M | re.S)
    return "\n".join(map(textwrap.dedent, markers))


def drawn_faults(plan):
    return [fault for script in plan.scripts for fault in script.faults]


@pytest.mark.parametrize("verdict", ["call.result()", "llmfault.check(specs.Retry(5))"])
def test_a_failure_shrinks_to_lines_that_reproduce_it(run, verdict):
    body = f"""
def test_it(llmfault):
    call = llmfault.run(chat, max_retries=RETRIES)
    {verdict}
"""
    marker = '@pytest.mark.llm_faults(plans(kinds=["server_error"]), settings=FEW)'
    result = run("RETRIES = 2\n" + marker + body)
    result.assert_outcomes(failed=1)
    lines = printed_markers(result)
    assert re.fullmatch(
        r".*\((faults.server_error\((times=\d)?\)(, )?)+(allow_unfired=True)?\)", lines
    )
    result.stdout.no_fnmatch_line("*pytest_llmfault/*")
    run("RETRIES = 2\n" + lines + body).assert_outcomes(failed=1)
    run("RETRIES = 4\n" + lines + body).assert_outcomes(passed=1)


def test_the_tutorial_agents_bug_is_found_and_the_hardened_agent_passes(run):
    result = run("""
from fixtures import hardened_agent, tutorial_agent

@pytest.fixture(params=[hardened_agent, tutorial_agent], ids=["hardened", "tutorial"])
def agent(request):
    return request.param.Agent()

@pytest.mark.llm_faults(plans(), settings=settings(derandomize=True))
def test_survives_anything(llmfault, agent):
    llmfault.run(agent.ask, "Where is my refund?")
    llmfault.check()
""")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAILED*tutorial*"])
    assert printed_markers(result).count("faults.") <= 3


def test_function_fixtures_are_rebuilt_and_wider_ones_are_not(run):
    run("""
import logging
events = []

@pytest.fixture(scope="module")
def wide():
    events.append("wide")

@pytest.fixture
def narrow():
    events.append("up")
    yield []
    events.append("down")

class TestIt:
    @pytest.mark.llm_faults(plans(), settings=FEW)
    def test_it(self, llmfault, wide, narrow, tmp_path, caplog, capsys, monkeypatch):
        assert not (narrow or list(tmp_path.iterdir()) or caplog.records or vars(self))
        assert (llmfault.clock.now, llmfault.history.attempts) == (0, [])
        narrow.append(1); (tmp_path / "f").touch(); logging.error("x"); self.used = True
        print("once")
        assert capsys.readouterr().out == "once\\n"
        llmfault.run(chat)

def test_after():
    assert events.count("wide") == 1
    assert events.count("up") == events.count("down") >= 20
""").assert_outcomes(passed=2)


@pytest.mark.asyncio
@pytest.mark.llm_faults(strategies.plans(kinds="expected"), settings=FEW)
async def test_async_with_pytest_asyncio(llmfault):
    assert llmfault.history.attempts == []
    await llmfault.arun(achat)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.llm_faults(strategies.plans(kinds="expected"), settings=FEW)
async def test_async_with_anyio(llmfault, anyio_backend):
    assert llmfault.history.attempts == []
    await llmfault.arun(achat)


@pytest.fixture
def _canned_reply(llmfault):
    llmfault.reply("canned")


@FEW
@given(plan=strategies.plans(kinds="expected"))
@pytest.mark.usefixtures("_canned_reply")
def test_the_fixture_resets_itself_under_given(llmfault, plan):
    assert (llmfault.clock.now, llmfault.history.attempts) == (0, [])
    assert chat() == "canned"
    llmfault.inject(plan)
    llmfault.reply("changed")
    llmfault.run(chat)


@pytest.mark.asyncio
@FEW
@given(plan=strategies.plans(kinds="expected"))
async def test_async_under_given(llmfault, plan):
    assert (llmfault.clock.now, llmfault.history.attempts) == (0, [])
    llmfault.inject(plan)
    await llmfault.arun(achat)


def test_a_failure_under_given_prints_marker_lines(run):
    result = run("""
@FEW
@given(plan=plans(targets=["openai"], kinds=["auth_error"]))
def test_it(llmfault, plan):
    llmfault.inject(plan)
    chat()
""")
    result.assert_outcomes(failed=1)
    assert (
        printed_markers(result) == "@pytest.mark.llm_faults(faults.auth_error(), target='openai')"
    )


def test_other_function_fixtures_still_trip_the_health_check(run):
    result = run("""
@given(plan=plans())
def test_it(llmfault, tmp_path, plan): pass
""")
    result.stdout.fnmatch_lines(["*FailedHealthCheck*"])


def test_evidence_is_judged_over_all_examples(run):
    result = run("""
@pytest.mark.llm_faults(plans(kinds=["server_error"]), settings=FEW)
def test_some_example_exercises_it(llmfault):
    llmfault.run(chat)
    llmfault.check(specs.Retry(3))

@FEW
@given(plan=plans(kinds=["server_error"]))
def test_with_a_harness_of_its_own(plan):
    with LLMFault() as llmfault:
        llmfault.inject(plan)
        llmfault.run(chat)
        llmfault.check(specs.Retry(3))

@pytest.mark.llm_faults(plans(kinds=["model_drift"]), settings=FEW)
def test_no_example_does(llmfault):
    llmfault.run(chat)
    llmfault.check(specs.Fallback("openai", "anthropic"))

@pytest.mark.llm_faults(plans(targets=["anthropic"]), settings=FEW)
def test_no_fault_ever_fires():
    chat()
""")
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["*Nothing exercised specs.Fallback*", "*No drawn fault fired*"])


def test_state_that_outlives_an_example_is_named(run):
    result = run("""
seen = []

@pytest.mark.llm_faults(plans(), settings=FEW)
def test_it():
    seen.append(1)
    assert len(seen) != 3
""")
    result.stdout.fnmatch_lines(["*Some state outlives an example*"])


def test_a_saved_failure_is_tried_first(run, project):
    source = """
from hypothesis.database import DirectoryBasedExampleDatabase
SAVED = settings(database=DirectoryBasedExampleDatabase("db"), derandomize=False)

@pytest.mark.llm_faults(plans(kinds=["auth_error"]), settings=SAVED)
def test_it(llmfault):
    call = llmfault.run(chat)
    with open("log", "a") as log:
        print(call.error is not None, file=log)
    call.result()
"""
    run(source)
    (project.path / "log").unlink()
    run(source).assert_outcomes(failed=1)
    assert (project.path / "log").read_text().startswith("True")


@given(plan=strategies.plans(targets=["openai", "anthropic"], kinds=["permanent"], max_size=3))
def test_plans_keep_to_their_arguments(plan):
    assert len(drawn_faults(plan)) <= 3
    assert {script.target for script in plan.scripts} <= {"openai", "anthropic"}
    assert all(f.severity == "permanent" or f.kind == "ok" for f in drawn_faults(plan))


def test_plans_shrink_to_the_mildest_fault():
    plan = find(strategies.plans(), lambda plan: any(f.severity for f in drawn_faults(plan)))
    assert (drawn_faults(plan), plan.seed) == ([faults.rate_limit()], 0)


def test_a_burst_of_mixed_faults_shrinks_to_one_kind():
    def ends_in_a_third_failure(plan):
        sent = [f.kind for f in drawn_faults(plan) for _ in range(f.times or 3)][:3]
        return len(sent) == 3 and "ok" not in sent and sent[2] == "hang"

    plan = find(
        strategies.plans(kinds=["rate_limit", "hang"]),
        ends_in_a_third_failure,
        settings=settings(database=None, derandomize=True),
    )
    assert {fault.kind for fault in drawn_faults(plan)} == {"hang"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"kinds": ["transent"]}, "'transient'"), ({"kinds": []}, "empty"), ({"max_size": 0}, "max_")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        strategies.plans(**arguments)


def test_a_settings_decorator_beside_the_marker_is_honoured(run):
    run("""
seen = []

from hypothesis import seed

@seed(3)
@settings(max_examples=7)
@pytest.mark.llm_faults(plans(), allow_unfired=True)
def test_it():
    seen.append(1)

def test_after():
    assert len(seen) == 7
""").assert_outcomes(passed=2)


def test_a_cache_that_outlives_an_example_does_not_pass_for_resilience(run):
    result = run("""
import functools
cached = functools.cache(chat)

@pytest.mark.llm_faults(plans(), settings=FEW)
def test_it():
    assert cached()
""")
    result.stdout.fnmatch_lines(["*Only 1 of 20 examples sent a request. Some state outlives*"])


@given(plan=strategies.plans())
def test_a_plan_prints_as_it_can_be_pasted(plan):
    names = {"Plan": strategies.Plan, "Script": strategies.Script, "faults": faults}
    assert eval(pretty(plan), names) == plan


def test_every_kind_is_tried_alone_within_max_examples(run):
    run("""
seen = []

@pytest.mark.llm_faults(plans(kinds=["permanent"]), settings=settings(max_examples=12))
def test_it(llmfault):
    fault = llmfault.run(chat).attempts[0].fault
    seen.append(fault and fault.kind)

def test_after():
    assert len(seen) <= 12
    assert {"auth_error", "permission_denied", "bad_request", "quota_exhausted"} <= set(seen)
""").assert_outcomes(passed=2)


def test_a_kind_that_fails_only_when_tried_alone_shrinks_too(run):
    result = run("""
@pytest.mark.llm_faults(plans(kinds=["unavailable"]), settings=settings(max_examples=2))
def test_it():
    chat()
""")
    assert "faults.unavailable(times=3)" in printed_markers(result)
