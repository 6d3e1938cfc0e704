"""The search for healthy replies that take a program further than simulated prose does."""

import contextlib
import json
import subprocess
from typing import Literal

import hypothesis
import openai
import pydantic
import pytest

from pytest_llmfault import NotExercised, SpecViolation, ToolCall, faults, specs
from tests.explorer.pasting import reproductions, run_pasted
from tests.sdks import httpx, user


def send(messages, **more):
    """The message of a whole reply. Anything else is raised, as a careful application would."""
    client = openai.OpenAI(timeout=30, max_retries=0)
    choices = getattr(
        client.chat.completions.create(model="gpt-4o", messages=messages, **more), "choices", None
    )
    if not choices or choices[0].finish_reason not in ("stop", "tool_calls"):
        raise RuntimeError("a bad reply")
    if not (choices[0].message.content or choices[0].message.tool_calls):
        raise RuntimeError("an empty reply")
    return choices[0].message


def say(text):
    return send(user(text)).content


def careless(text):
    """The bug that only a search which gets this far can find."""
    try:
        return say(text)
    except openai.APIError as error:
        return str(error)


def parsed(model, text):
    schema = {"name": "answer", "schema": model.model_json_schema()}
    reply = send(user(text), response_format={"type": "json_schema", "json_schema": schema})
    try:
        return model.model_validate_json(reply.content)
    except pydantic.ValidationError as error:
        raise RuntimeError("a bad reply") from error


def agent(prompt, tools, *, turns=8, **more):
    schemas = [
        {"type": "function", "function": {"name": name, "parameters": schema}}
        for name, (schema, _) in tools.items()
    ]
    messages = user(prompt)
    for _ in range(turns):
        reply = send(messages, tools=schemas, **more)
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            try:
                run, arguments = tools[call.function.name][1], json.loads(call.function.arguments)
                result = run(**arguments)
            except (KeyError, TypeError, ValueError) as error:
                raise RuntimeError("a bad tool call") from error
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    raise RuntimeError("no answer")


def verify(llmfault, make_app, *specs):
    directed = hypothesis.settings(database=None, phases=[hypothesis.Phase.shrink])
    return llmfault.verify(make_app, *specs, strict=True, settings=directed, prompts=["Why so?"])


NO_ARGUMENTS = {"type": "object"}


class Triage(pydantic.BaseModel):
    is_unclear: bool
    topic: Literal["greeting", "thanks", "billing"]


class Review(pydantic.BaseModel):
    score: int = pydantic.Field(ge=1, le=5)
    objections: list[str]


def behind_a_boolean_and_an_enum(prompt):
    triage = parsed(Triage, f"Sort this message: {prompt}")
    if triage.is_unclear:
        return "Please say more."
    if triage.topic != "billing":
        return "Hello."
    return careless(f"Answer as the accounts desk: {prompt}")


def behind_a_score_and_an_empty_list(prompt):
    review = parsed(Review, f"Review this question: {prompt}")
    if review.score < 4:
        return "Please say more."
    if review.objections:
        return "That cannot be answered."
    return careless(f"Answer politely: {prompt}")


def behind_the_second_tool(prompt, tries=2):
    def delegate():
        for _ in range(tries):
            with contextlib.suppress(openai.AuthenticationError):
                return say(f"Research this: {prompt}")
        return "The research failed."

    tools = {"clock": (NO_ARGUMENTS, lambda: "noon"), "delegate": (NO_ARGUMENTS, delegate)}
    return agent(prompt, tools)


def behind_a_word(prompt):
    if say(f'Is this about billing? Answer "YES" or "NO".\n\n{prompt}').strip() != "YES":
        return "Ask another desk."
    return careless(f"Answer as the accounts desk: {prompt}")


def behind_json_in_prose(prompt):
    text = say(f'Plan a search. Reply with JSON such as {{"queries": ["..."]}}.\n\n{prompt}')
    try:
        queries = list(json.loads(text)["queries"])
    except (ValueError, KeyError, TypeError):
        return "Nothing found."
    return careless(f"Answer from these searches: {queries}")


def behind_a_loop_with_no_limit(prompt):
    while "FINISHED" not in say(f"Work on this, and say FINISHED at the end: {prompt}"):
        pass
    return careless(f"Write the report: {prompt}")


HIDDEN = [
    behind_a_boolean_and_an_enum,
    behind_a_score_and_an_empty_list,
    behind_a_word,
    behind_json_in_prose,
]


@pytest.mark.parametrize("ask", HIDDEN)
def test_a_bug_in_a_later_stage_is_found_and_reproduced(llmfault, monkeypatch, ask):
    with pytest.raises(SpecViolation, match="error-as-answer") as caught:
        verify(llmfault, lambda: ask)
    assert "Reached 2 stages" in str(caught.value)
    test = reproductions(caught.value)["error-as-answer"]
    assert "llmfault.reply_when(" in test
    with pytest.raises(SpecViolation, match="error-as-answer"):
        run_pasted(test)
    monkeypatch.setitem(globals(), "careless", say)
    run_pasted(test)


def test_a_stage_behind_a_tool_gets_every_fault(llmfault):
    with pytest.raises(SpecViolation, match="permanent-retried") as caught:
        verify(llmfault, lambda: behind_the_second_tool)
    assert "Reached 2 stages, 2 of 2 tools" in str(caught.value)


def test_a_tool_that_the_model_calls_again_has_not_retried(llmfault):
    llmfault.reply_when("delegate", ToolCall("delegate"), ToolCall("delegate"), None)
    llmfault.inject(faults.ok(), faults.auth_error(), faults.ok(), faults.auth_error())
    llmfault.run(behind_the_second_tool, "Why so?", tries=1)
    assert [each.status for each in llmfault.history.attempts] == [200, 401, 200, 401, 200]
    assert llmfault.check() == []


def test_a_loop_that_only_one_reply_ends_is_got_through(llmfault):
    with pytest.raises(SpecViolation, match="error-as-answer"):
        verify(llmfault, lambda: behind_a_loop_with_no_limit)


def test_a_loop_that_no_reply_ends_is_no_finding(llmfault):
    def ask(prompt):
        while len(say(prompt)) < 10_000:
            pass

    with pytest.raises(NotExercised, match="never ends even with none"):
        verify(llmfault, lambda: ask)


def test_a_run_that_ends_is_preferred_to_one_that_only_goes_further(llmfault):
    def ask(prompt):
        if say(f"Answer yes or no: {prompt}") == "yes":
            while True:
                say("Go on.")
        return bytes.fromhex(say(prompt)), say("Is that all?")

    with pytest.raises(NotExercised, match="raises ValueError"):
        verify(llmfault, lambda: ask)


def test_a_reply_that_cannot_be_read_is_no_finding(llmfault):
    def ask(prompt):
        return bytes.fromhex(say(prompt))

    with pytest.raises(NotExercised, match=r"raises ValueError(?s:.*)reply_when"):
        verify(llmfault, lambda: ask)


def test_each_exclusive_branch_is_explored(llmfault):
    class Route(pydantic.BaseModel):
        desk: Literal["billing", "shipping", "returns"]

    def ask(prompt):
        desk = parsed(Route, f"Route this: {prompt}").desk
        if desk == "billing":
            return say(f"Answer about billing: {prompt}")
        if desk == "shipping":
            return say(f"Answer about shipping: {prompt}")
        return careless(f"Answer about returns: {prompt}")

    with pytest.raises(SpecViolation, match="error-as-answer") as caught:
        verify(llmfault, lambda: ask)
    assert "Reached 4 stages" in str(caught.value)
    assert '"desk": "returns"' in str(caught.value)


@pytest.mark.parametrize("names", [("refund", "find"), ("find", "refund")])
def test_a_service_behind_any_tool_and_any_value_of_its_arguments_is_explored(llmfault, names):
    def refund(how):
        if how == "card":
            return httpx.post("https://pay.internal/refunds", timeout=None).text
        return "a voucher"

    how = {"properties": {"how": {"enum": ["voucher", "card"]}}, "required": ["how"]}
    tools = {"find": (NO_ARGUMENTS, lambda: "A17"), "refund": ({"type": "object", **how}, refund)}
    llmfault.service("pay", "https://pay.internal", reply={"status": "paid"})
    with pytest.raises(SpecViolation, match="no-timeout"):
        verify(
            llmfault, lambda: lambda prompt: agent(prompt, {name: tools[name] for name in names})
        )


def test_tools_are_called_alone_and_in_parallel(llmfault):
    seen = set()

    def ask(prompt):
        ran = []
        tools = {name: (NO_ARGUMENTS, lambda name=name: ran.append(name)) for name in "abc"}
        answer = agent(prompt, tools, turns=2)
        seen.add(tuple(ran))
        return answer

    assert all(tool.called for tool in verify(llmfault, lambda: ask).reach.tools)
    assert {("a",), ("b",), ("c",), ("a", "b", "c")} <= seen


def test_every_watched_tool_gets_faults(llmfault):
    first = llmfault.tool(lambda: "noon", name="clock")
    second = llmfault.tool(lambda: "paid", name="refund")

    def twice():
        try:
            return second()
        except Exception:
            return second()

    tools = {"clock": (NO_ARGUMENTS, first), "refund": (NO_ARGUMENTS, twice)}
    with pytest.raises(SpecViolation, match="refund") as caught:
        verify(llmfault, lambda: lambda prompt: agent(prompt, tools), specs.Tools(once=["refund"]))
    assert any("twice" in f.rule or "repeated" in f.rule for f in caught.value.findings)


def test_what_made_up_arguments_do_to_a_tool_is_no_finding(llmfault):
    def ask(prompt):
        order = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
        tools = {
            "clock": (NO_ARGUMENTS, lambda: "noon"),
            "find": (order, lambda id: id.no_such_order),
        }
        return agent(prompt, tools)

    assert all(tool.called for tool in verify(llmfault, lambda: ask).reach.tools)


def test_a_made_up_reply_starts_no_program(llmfault, tmp_path):
    def ask(prompt):
        reply = say(f'Answer "RUN" or "STAY".\n{prompt}')
        if reply == "RUN":
            subprocess.run(["touch", tmp_path / "harm"], check=False)
        return reply

    assert "starting touch" in str(verify(llmfault, lambda: ask))
    assert not (tmp_path / "harm").exists()


def test_the_users_reply_is_the_last_word(llmfault):
    llmfault.reply("NO")
    assert len(verify(llmfault, lambda: behind_a_word).reach.stages) == 1


def test_the_search_goes_on_behind_the_users_reply(llmfault):
    def ask(prompt):
        if bytes.fromhex(say(f"Give the code word for: {prompt}")) != b"go":
            return "No."
        return behind_a_word(prompt)

    llmfault.reply_when("code word", b"go".hex())
    with pytest.raises(SpecViolation, match="error-as-answer"):
        verify(llmfault, lambda: ask)


def test_a_plain_chat_keeps_the_usual_reply(llmfault):
    with pytest.raises(SpecViolation, match="error-as-answer") as caught:
        verify(llmfault, lambda: careless)
    assert "reply_when" not in str(caught.value)
