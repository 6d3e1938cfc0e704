"""Replies that are chosen by the text of the request."""

import json

import openai
import pytest

from pytest_llmfault import SpecViolation, ToolCall, faults
from tests.sdks import chat, user

TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]


def test_the_first_pattern_that_is_found_gives_the_reply(llmfault):
    llmfault.reply_when(r"order \d+", "by number")
    llmfault.reply_when("order", {"found": False})
    assert chat("Where is order 17?") == "by number"
    assert chat("Where is my order?") == '{"found": false}'
    assert chat("Hi").startswith("Simulated reply")


def test_each_call_gets_the_replies_from_the_first_and_the_last_repeats(llmfault):
    llmfault.reply_when("", "one", "two")
    for _ in range(2):
        assert llmfault.run(lambda: [chat() for _ in range(3)]).value == ["one", "two", "two"]


def test_a_fault_uses_no_reply_up(llmfault):
    llmfault.reply_when("", "one", "two")
    llmfault.inject(faults.max_tokens(), faults.unavailable())
    assert llmfault.run(lambda: [chat(), chat()]).value[1] == "one"


def test_a_tool_is_found_by_its_name_and_none_is_the_usual_reply(llmfault):
    llmfault.reply_when("^find$|\nfind", ToolCall("find", {"order": "{text}"}), None)
    create = openai.OpenAI().chat.completions.create
    first, second = (create(model="gpt-4o", messages=user("Hi"), tools=TOOLS) for _ in range(2))
    (call,) = first.choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["order"].startswith("sim1x")
    assert second.choices[0].message.content.startswith("Simulated reply")


def test_a_reply_for_one_model_comes_first_and_one_for_all_last(llmfault):
    llmfault.reply("for all")
    llmfault.reply("for the small one", target="openai/small")
    llmfault.reply_when("order", "by pattern")
    assert chat("order", model="small") == "for the small one"
    assert chat("order") == "by pattern"
    assert chat("Hi") == "for all"


def test_simulated_text_is_traced_to_its_request(llmfault):
    llmfault.reply_when("", "ANSWER: {text} and {text} and {text}")
    llmfault.inject(faults.max_tokens())
    assert "{text}" not in llmfault.run(chat, "Hi").value
    with pytest.raises(SpecViolation, match="bad-reply-accepted"):
        llmfault.check(strict=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("(", "a"), ValueError, "not a regular expression"),
        ((None, "a"), TypeError, "as a string"),
        (("a",), TypeError, "at least one reply"),
        (("a", len), TypeError, "takes no function"),
        (("a", 3), TypeError, "A reply is text"),
    ],
)
def test_wrong_arguments_are_refused(llmfault, arguments, error, message):
    with pytest.raises(error, match=message):
        llmfault.reply_when(*arguments)
