"""What an application owes the model when the tool call itself is at fault."""

import openai
import pytest

from pytest_llmfault import ToolCall, faults
from pytest_llmfault.specs import Budget, Tools
from tests.specs.agents.loops import DECLARED, create, get, gets, loop, unguarded, watch
from tests.specs.apps import gpt, user
from tests.specs.edges.support import UNSEEN, cases, verdict

UNKNOWN, BROKEN = ["tools-unknown-tool-unhandled"], ["tools-broken-arguments-unhandled"]


@pytest.fixture(autouse=True)
def _watched(llmfault):
    """The spec is not exercised until a watched tool has run."""
    llmfault.run(llmfault.tool(get))


@cases(
    ("ask", "rules"),
    {
        "an undeclared tool": (ToolCall("drop", {}), UNKNOWN),
        "arguments that are no object": (ToolCall("get", "[1]"), BROKEN),
        "sound arguments, as text": (ToolCall("get", '{"key": "a"}'), UNSEEN),
        "no arguments at all": (ToolCall("get", ""), UNSEEN),
    },
)
def test_a_bad_tool_call_that_the_test_wrote(llmfault, ask, rules):
    llmfault.reply(ask)
    llmfault.run(lambda: create(user("hi")) and None)
    assert verdict(llmfault, Tools()) == rules


@cases(
    ("result", "specs", "rules"),
    {
        "no text": ("", [Tools()], UNKNOWN),
        "an explanation": ("I cannot do that.", [Tools()], []),
        "no feedback is promised": ("", [Tools(feed_back=False)], []),
        "the budget is spent": ("", [Tools(), Budget(attempts=1)], []),
    },
)
def test_what_may_follow_an_unknown_tool(llmfault, result, specs, rules):
    llmfault.inject("unknown_tool")
    llmfault.run(lambda: create(user("hi")) and result)
    assert verdict(llmfault, *specs) == rules


@pytest.mark.parametrize(("flag", "rules"), [(True, []), (False, UNKNOWN)])
def test_no_text_may_follow_it_if_a_field_says_so(llmfault, flag, rules):
    def ask():
        message = create(user("hi")).choices[0].message
        return {"text": message.content or "", "error": flag and not message.content}

    llmfault.inject("ok", "unknown_tool")
    llmfault.run(ask)
    llmfault.run(ask)
    assert verdict(llmfault, Tools()) == rules


def test_without_a_control_an_empty_field_after_it_is_a_warning(llmfault):
    llmfault.inject("unknown_tool")
    llmfault.run(lambda: create(user("hi")) and {"texto": ""})
    with pytest.raises(AssertionError, match=r"(?s)WARNING tools-unknown-tool.*control\(\)"):
        llmfault.check(Tools(), strict=True)


def test_a_bad_call_after_a_sound_one_in_the_same_reply(llmfault):
    llmfault.reply([*gets("a"), ToolCall("drop", {})])
    llmfault.run(loop(watch(llmfault), guard=unguarded), "hi")
    assert verdict(llmfault, Tools()) == UNKNOWN


def test_a_model_that_keeps_getting_it_wrong_may_be_given_up(llmfault):
    llmfault.inject(faults.unknown_tool(times=2))
    ask = loop(watch(llmfault), turns=2)
    llmfault.run(lambda: ask("hi") and "")
    assert verdict(llmfault, Tools()) == []


def test_a_slip_in_another_call_is_still_reported(llmfault):
    llmfault.inject("unknown_tool")
    llmfault.run(loop(watch(llmfault), guard=unguarded), "hi")
    llmfault.run(lambda: {}["missing"])
    assert verdict(llmfault, Tools()) == [*UNKNOWN, "unexpected-error"]


def test_a_sound_call_in_the_next_reply_is_no_run_of_the_broken_one(llmfault):
    llmfault.inject("bad_tool_arguments")
    llmfault.reply(gets("a"), gets("a"), "Done.")
    llmfault.run(loop(watch(llmfault)), "hi")
    assert verdict(llmfault, Tools()) == []


def test_a_request_that_declares_no_tools_knows_none_to_be_unknown(llmfault):
    llmfault.reply(ToolCall("search_the_web", {}))
    llmfault.run(gpt, "hi")
    assert verdict(llmfault, Tools()) == UNSEEN


@pytest.mark.parametrize(("choice", "rules"), [("required", []), ("auto", BROKEN)])
def test_structured_output_that_is_forced_may_be_given_up(llmfault, choice, rules):
    def ask(prompt):
        openai.OpenAI().chat.completions.create(
            model="gpt-4o", messages=user(prompt), tools=DECLARED, tool_choice=choice
        )

    llmfault.inject("bad_tool_arguments")
    llmfault.run(ask, "hi")
    assert verdict(llmfault, Tools()) == rules


def test_a_crash_or_a_test_that_drives_the_loop_owes_no_answer(llmfault):
    llmfault.inject(faults.unknown_tool(times=2))
    create(user("without run"))
    tool = llmfault.tool(get, faults.crash())
    llmfault.run(lambda: create(user("hi")) and tool("a"))
    assert verdict(llmfault, Tools()) == []
