from functools import cache

import pytest

from pytest_llmfault import NotExercised, faults
from pytest_llmfault.specs import Resume
from tests.specs.agents.loops import create, get, gets, loop, watch
from tests.specs.apps import found, gpt

MODEL, TOOL = "resume-model-step-repeated", "resume-tool-step-repeated"


def twice(llmfault, *call):
    assert llmfault.run(*call).error is not None
    llmfault.run(*call).result()
    return found(llmfault, Resume())


def polling(request):
    return gets("a") if len(request.messages) < 7 else "Done."


def test_the_model_may_ask_for_the_same_tool_again(llmfault):
    llmfault.reply(polling)
    llmfault.inject(faults.ok(times=2), "crash")
    assert twice(llmfault, loop(watch(llmfault)), "hi", []) == []


def test_a_reply_that_is_saved_only_with_its_results_is_lost(llmfault):
    llmfault.reply(polling)
    llmfault.inject("crash", target="tool")
    assert twice(llmfault, loop(watch(llmfault)), "hi", []) == [MODEL]


def test_a_replay_of_saved_replies_repeats_the_tools(llmfault):
    replies = {}

    def send(messages):
        if len(messages) not in replies:
            replies[len(messages)] = create(messages)
        return replies[len(messages)]

    llmfault.reply(gets("a"), gets("b"), "Done.")
    llmfault.inject(faults.ok(times=2), "crash")
    assert twice(llmfault, loop(watch(llmfault), send=send), "hi") == [TOOL, TOOL]


@pytest.mark.parametrize(("remember", "rules"), [(cache, []), (lambda step: step, [MODEL, TOOL])])
def test_a_workflow_that_runs_its_own_steps(llmfault, remember, rules):
    fetch, summarize = remember(llmfault.tool(get)), remember(gpt)
    llmfault.inject("ok", "crash")
    assert twice(llmfault, lambda: gpt(summarize(fetch("a")))) == rules


@pytest.mark.parametrize("target", ["openai", "tool"])
def test_a_step_whose_result_never_arrived_has_not_finished(llmfault, target):
    fetch = cache(llmfault.tool(get))
    llmfault.inject(faults.crash(after=True), target=target)
    assert twice(llmfault, lambda: gpt(fetch("a"))) == []


def test_a_step_outlives_a_second_crash_too(llmfault):
    first = cache(gpt)
    llmfault.inject("ok", faults.crash(times=2))
    llmfault.run(lambda: gpt(first("hi")))
    llmfault.run(lambda: gpt(first("hi")))
    llmfault.run(lambda: gpt(gpt("hi")))
    assert found(llmfault, Resume()) == [MODEL]


def test_only_the_next_call_resumes(llmfault):
    llmfault.inject("crash")
    for _ in range(3):
        llmfault.run(gpt, "hi")
    assert found(llmfault, Resume()) == []


@pytest.mark.parametrize("script", [["ok", "ok"], ["ok", "crash"], ["crash", "auth_error"]])
def test_without_a_call_that_resumed_there_is_no_evidence(llmfault, script):
    llmfault.inject(*script)
    for _ in script:
        llmfault.run(gpt, "hi")
    with pytest.raises(NotExercised, match="crash"):
        llmfault.check(Resume())
