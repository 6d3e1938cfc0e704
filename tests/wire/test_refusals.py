"""The provider refuses what the real one does, and nothing else."""

import json
from functools import partial
from pathlib import Path

import anthropic
import hypothesis
import openai
import pytest

from pytest_llmfault import SpecViolation, ToolCall, _wire, faults
from pytest_llmfault._wire.rules import RULES
from tests.sdks import completion, httpx
from tests.wire import refusal_cases as cases
from tests.wire.refusal_cases import BLANK, CASES, NULL, REPLY, USER, body_for, check_case
from tests.wire.support import request_for

HOSTS = {
    "openai": "https://api.openai.com",
    "azure": "https://shop.openai.azure.com/openai",
    "anthropic": "https://api.anthropic.com",
    "deepseek": "https://api.deepseek.com",
    "mistral": "https://api.mistral.ai",
    "vllm": "http://localhost:8000",
    "gemini": "https://generativelanguage.googleapis.com",
    "vertex": "https://aiplatform.googleapis.com",
}
ERRORS = (openai.APIStatusError, anthropic.APIStatusError, httpx.HTTPStatusError)


def send(api, url, body):
    if api == "gemini":  # tests/frameworks sends these through google-genai.
        body = dict(body)
        reply = httpx.post(f"{url}/v1/models/{body.pop('model')}:generateContent", json=body)
        return reply.raise_for_status().json()
    sdk = anthropic.Anthropic if api == "messages" else openai.OpenAI
    path = "/v1/chat/completions" if api == "chat" else f"/v1/{api}"
    with sdk(base_url=url, max_retries=0) as client:
        return client.post(path, body=body, cast_to=object)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_refusal_beside_its_legal_neighbour(llmfault, case):
    check_case(case, llmfault, partial(send, case.api, HOSTS[case.provider]), ERRORS)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_server_refuses_the_same(llmfault, case):
    is_owner = case.provider in ("openai", "anthropic", "gemini")
    with llmfault.serve() as server:
        url = server.url if is_owner else f"{server.url}/{case.provider}"
        check_case(case, llmfault, partial(send, case.api, url), ERRORS)


def test_every_rule_has_a_case(llmfault):
    met = set()
    for case in CASES:
        sender = partial(send, case.api, HOSTS[case.provider])
        with pytest.raises(ERRORS):
            sender(body_for(case, case.bad, sender))
        if defect := llmfault.history.attempts[-1].defect:
            met.add((case.api, case.provider, defect.condition))
    for api in cases.USUAL:
        for rule in RULES[api]:
            is_limit = getattr(faults, rule.kind)().severity != "permanent"
            assert is_limit or any((api, p, rule.condition) in met for p in rule.providers or HOSTS)


@pytest.mark.parametrize("api", sorted(RULES.keys() - {"invoke"}))
def test_the_manual_counts_the_rules_by_their_evidence(api):
    manual = (Path(__file__).parents[2] / "docs" / "providers.md").read_text().splitlines()
    (row,) = (line for line in manual if f"_wire/rules/{api}.py" in line)
    marks = [rule.evidence for rule in RULES[api]]
    counts = [marks.count(mark) for mark in ("recorded", "documented", "reported")]
    assert [int(cell) for cell in row.split("|")[2:-1]] == counts


def ask_openai(body, **options):
    return openai.OpenAI(max_retries=0, **options).chat.completions.create(model="gpt-4o", **body)


def test_an_unknown_host_has_only_the_rules_that_hold_everywhere(llmfault):
    assert ask_openai(NULL | {"tool_choice": "none"}, base_url="https://llm.invalid/v1").choices
    with pytest.raises(openai.BadRequestError, match="role"):
        ask_openai(cases.turns({"content": "Hi"}), base_url="https://llm.invalid/v1")


def test_what_a_mock_answers_is_not_refused(llmfault):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=completion("Hi")))
    assert ask_openai(NULL, http_client=httpx.Client(transport=transport)).choices
    assert llmfault.check() == []


def test_a_bad_turn_is_found_after_a_long_conversation_was_accepted(llmfault):
    history = [USER]
    for number in range(5):
        history += [cases.calls(f"c{number}"), cases.result(f"c{number}")]
        ask_openai({"messages": history})
    for broken in [*history, cases.result("c0")], [*history[:3], *history[4:]]:
        with pytest.raises(openai.BadRequestError, match="preceeding"):
            ask_openai({"messages": broken})


def test_a_prefill_that_was_accepted_is_judged_again_once_it_is_not_last(llmfault):
    create = partial(anthropic.Anthropic().messages.create, model="claude-x", max_tokens=9)
    history = [USER, REPLY, USER, cases.says("assistant", "")]
    create(messages=history)
    with pytest.raises(anthropic.BadRequestError, match=r"messages\.3: all messages"):
        create(messages=[*history, USER])


def chatbot():
    history, create = [], anthropic.Anthropic(max_retries=0).messages.create

    def ask(prompt):
        history.append(cases.says("user", prompt))
        reply = create(model="claude-x", max_tokens=9, messages=history)
        history.append(cases.says("assistant", "".join(block.text for block in reply.content)))
        return history[-1]["content"] or "Please ask again."

    return ask


def test_the_finding_names_the_turn_and_the_fault_once(llmfault):
    llmfault.inject("ok", "empty_reply", "unavailable")
    ask = chatbot()
    for prompt in "One", "Two", "Three", "Four", "Five":
        llmfault.run(ask, prompt)
    with pytest.raises(SpecViolation) as caught:
        llmfault.check()
    (finding,) = [each for each in caught.value.findings if each.rule == "invalid-request"]
    assert [attempt.number for attempt in finding.attempts] == [2, 4]
    assert f"messages[3] is '{json.dumps(BLANK['messages'][1])}'" in finding.observed
    assert "faults.empty_reply() at #2" in finding.observed


def test_the_finding_names_a_tool_fault(llmfault):
    look = llmfault.tool(lambda: "Sunny", faults.tool_result(None), name="look")
    llmfault.reply(ToolCall("look", id="a"))

    def ask():
        said = ask_openai(cases.turns(USER)).choices[0].message
        ask_openai(cases.turns(USER, said, cases.result("a") | {"content": look()}))

    llmfault.run(ask)
    with pytest.raises(SpecViolation) as caught:
        llmfault.check()
    assert "tool_result(None) in the tool look" in caught.value.findings[0].observed


def test_verify_finds_a_refused_request_unless_it_is_ignored(llmfault):
    def ask(prompt):
        return ask_openai({"messages": [cases.says("user", prompt)], "tool_choice": "none"}).id

    settings = hypothesis.settings(max_examples=1, database=None)
    with pytest.raises(SpecViolation) as caught:
        llmfault.verify(lambda: ask, settings=settings)
    assert [finding.rule for finding in caught.value.findings] == ["invalid-request"]
    llmfault.verify(
        lambda: ask,
        settings=settings,
        ignore=["invalid-request", "unexpected-error", "bad-reply-accepted"],
    )


def test_ignoring_the_rule_switches_the_refusal_off(project):
    project.makepyfile("""
        import openai

        def test_it(llmfault):
            openai.OpenAI().chat.completions.create(model="gpt-4o", messages=[])
    """)
    project.runpytest().assert_outcomes(failed=1)
    project.runpytest("-o", "llmfault_ignore=invalid-request").assert_outcomes(passed=1)


def test_another_apis_signature_is_refused(llmfault):
    asked = request_for("responses", model="o3", include=["reasoning.encrypted_content"])
    item = json.loads(_wire.render(asked, _wire.synthesize(asked, "s"), "s").body)["output"][0]
    block = {"type": "thinking", "thinking": "", "signature": item["encrypted_content"]}
    with pytest.raises(anthropic.BadRequestError, match="Invalid `signature`"):
        send(
            "messages",
            HOSTS["anthropic"],
            cases.USUAL["messages"] | cases.turns(USER, cases.says("assistant", [block]), USER),
        )
