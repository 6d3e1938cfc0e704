"""Healthy replies and errors hold what real ones do."""

import json
from functools import partial

import anthropic
import openai
import pytest

from pytest_llmfault import HarnessError, _wire, faults
from tests.sdks import chat, user
from tests.wire.support import QUESTION, TOOLS, body_of, events_of, healthy, request_for

pytestmark = pytest.mark.current_sdks

CLAUDE = {"model": "claude-x", "max_tokens": 2000, "messages": QUESTION}
THINKING = {"type": "enabled", "budget_tokens": 1024}


def client_at(host):
    return openai.OpenAI(base_url=f"https://{host}/v1", max_retries=0)


def test_claude_thinks_first_when_asked(llmfault):
    messages = anthropic.Anthropic().messages
    assert [block.type for block in messages.create(**CLAUDE).content] == ["text"]
    plain = messages.create(**CLAUDE, thinking=THINKING)
    with messages.stream(**CLAUDE, thinking=THINKING) as stream:
        streamed = stream.get_final_message()
    for reply in plain, streamed:
        assert [block.type for block in reply.content] == ["thinking", "text"]
        assert 0 < reply.usage.output_tokens_details.thinking_tokens < reply.usage.output_tokens
        assert reply.usage.cache_read_input_tokens == reply.usage.cache_creation_input_tokens == 0
        said = [*QUESTION, {"role": "assistant", "content": reply.content}, *QUESTION]
        messages.create(**CLAUDE | {"messages": said}, thinking=THINKING)
    hidden = messages.create(**CLAUDE, thinking=THINKING | {"display": "omitted"}).content[0]
    assert (hidden.thinking, bool(hidden.signature)) == ("", True)


def test_a_stream_breaks_after_its_text_and_not_in_its_thinking(llmfault):
    llmfault.inject(faults.stream_truncated(after=1))
    events = anthropic.Anthropic().messages.create(**CLAUDE, thinking=THINKING, stream=True)
    deltas = [event.delta.type for event in events if event.type == "content_block_delta"]
    assert deltas[-2:] == ["signature_delta", "text_delta"]


def test_responses_reason_first(llmfault):
    responses = openai.OpenAI().responses
    asked = {"input": "Hi", "reasoning": {"effort": "low", "summary": "auto"}}
    with responses.stream(model="gpt-5.2", **asked) as stream:
        summary = "".join(e.delta for e in stream if e.type.endswith("summary_text.delta"))
        reply = stream.get_final_response()
    assert [item.type for item in reply.output] == ["reasoning", "message"]
    assert reply.output[0].summary[0].text == summary != ""
    assert reply.usage.output_tokens_details.reasoning_tokens > 0
    assert responses.create(model="o3", input="Hi").output[0].type == "reasoning"
    assert responses.create(model="gpt-5.2", input="Hi").output[0].type == "message"


@pytest.mark.parametrize(
    ("host", "field"),
    [
        ("api.deepseek.com", "reasoning_content"),
        ("api.groq.com", "reasoning"),
        ("openrouter.ai", "reasoning_details"),
    ],
)
def test_chat_reasons_in_its_hosts_field(llmfault, host, field):
    create = partial(client_at(host).chat.completions.create, model="m", messages=QUESTION)
    asked = {"reasoning_effort": "high", "extra_body": {"thinking": {"type": "enabled"}}}
    assert getattr(create(**asked).choices[0].message, field)
    assert any(getattr(c.choices[0].delta, field, None) for c in create(**asked, stream=True))
    assert not hasattr(create().choices[0].message, field)


def test_mistral_reasons_in_a_list():
    request = request_for("chat", host="api.mistral.ai", reasoning_effort="high")
    said = json.loads(body_of(healthy(request)))["choices"][0]["message"]["content"]
    assert [part["type"] for part in said] == ["thinking", "text"]


def test_usage_counts_every_choice_and_has_details(llmfault):
    create = partial(openai.OpenAI().chat.completions.create, messages=QUESTION)
    one, two = (create(model="gpt-4o", n=n).usage for n in (1, 2))
    assert (two.prompt_tokens, two.completion_tokens) == (
        one.prompt_tokens,
        2 * one.completion_tokens,
    )
    assert (
        one.prompt_tokens_details.cached_tokens
        == one.completion_tokens_details.reasoning_tokens
        == 0
    )
    assert create(model="o3").usage.completion_tokens_details.reasoning_tokens > 0


def test_gemini_candidates_thoughts_and_usage():
    config = {"candidateCount": 2, "thinkingConfig": {"includeThoughts": True}}
    events = events_of(healthy(request_for("gemini", stream=True, generationConfig=config)))
    assert all(len(event["candidates"]) == 2 and event["usageMetadata"] for event in events)
    assert events[0]["candidates"][0]["content"]["parts"][0]["thought"]
    usage = events[-1]["usageMetadata"]
    counted = ("promptTokenCount", "candidatesTokenCount", "thoughtsTokenCount")
    assert usage["totalTokenCount"] == sum(usage[name] for name in counted)


def test_anthropics_stream():
    events = events_of(
        healthy(request_for("messages", stream=True, with_tools=True), call_tool=True)
    )
    assert events[2] == {"type": "ping"}
    assert events[3]["delta"]["partial_json"] == ""
    assert events[-2]["usage"]["input_tokens"] > 0


def test_azure_opens_without_choices(llmfault):
    create = client_at("shop.openai.azure.com").chat.completions.create
    assert next(iter(create(model="m", messages=QUESTION, stream=True))).choices == []


@pytest.mark.parametrize("host", ["api.mistral.ai", "api.deepseek.com"])
@pytest.mark.parametrize("options", [{}, {"stream_options": {"include_usage": True}}])
def test_usage_comes_with_the_finish_reason(host, options):
    last = events_of(healthy(request_for("chat", stream=True, host=host, **options)))[-1]
    assert (last["choices"][0]["finish_reason"], bool(last["usage"])) == ("stop", True)


@pytest.mark.parametrize(
    ("host", "kind", "status", "key"),
    [
        ("api.groq.com", "exceeds_token_limit", 413, "error"),
        ("api.x.ai", "auth_error", 400, "code"),
        ("api.mistral.ai", "auth_error", 401, "detail"),
        ("api.mistral.ai", "rate_limit", 429, "message"),
    ],
)
def test_errors_of_their_own(llmfault, host, kind, status, key):
    llmfault.inject(kind)
    response = llmfault.run(chat, client=client_at(host)).error.response
    assert (response.status_code, key in response.json()) == (status, True)
    assert _wire.adopt(request_for("chat"), status, [], response.content).fault.kind == kind


def test_gemini_blocks_with_a_200():
    response = _wire.apply(request_for("gemini"), faults.content_filter(), None, "s")
    assert (response.status, "blockReason" in json.loads(response.body)["promptFeedback"]) == (
        200,
        True,
    )


@pytest.mark.parametrize(
    "reason", ["MALFORMED_RESPONSE", "OTHER", "MODEL_ARMOR", "UNEXPECTED_TOOL_CALL", "STOP"]
)
def test_only_stop_is_geminis_normal_end(reason):
    body = {"candidates": [{"content": {"parts": [{"text": "Hi"}]}, "finishReason": reason}]}
    fault = _wire.adopt(request_for("gemini"), 200, [], json.dumps(body).encode()).fault
    assert (fault is None) == (reason == "STOP")


@pytest.mark.parametrize(
    "error", [{"message": "prompt too long"}, {"type": "too_many_prompt_tokens"}]
)
def test_more_overflows_are_recognised(error):
    response = _wire.adopt(request_for("chat"), 400, [], json.dumps({"error": error}).encode())
    assert response.fault.kind == "context_overflow"


def test_togethers_other_host():
    assert request_for("chat", host="api-inference.together.ai").provider == "together"


def test_the_context_window_is_for_each_input_to_embed(llmfault):
    llmfault.simulate(context_window=100)
    embed = partial(openai.OpenAI().embeddings.create, model="m", dimensions=2)
    assert len(embed(input=["a" * 300] * 10).data) == 10
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        embed(input=["a", "a" * 500])


def test_a_bucket_refills_evenly(llmfault):
    llmfault.simulate(rpm=6, refill="continuous")
    create = partial(
        client_at("api.openai.com").chat.completions.with_raw_response.create,
        model="m",
        messages=QUESTION,
    )
    resets = [create().headers["x-ratelimit-reset-requests"] for _ in range(6)]
    assert resets == ["10s", "20s", "30s", "40s", "50s", "1m0s"]
    assert llmfault.run(create).error.response.headers["retry-after"] == "10"
    llmfault.clock.advance(20)
    assert create().headers["x-ratelimit-remaining-requests"] == "1"
    assert [llmfault.run(create).error is None for _ in range(2)] == [True, False]
    with pytest.raises(ValueError, match="continuous"):
        llmfault.simulate(refill="continous")


def test_anthropic_reports_input_and_output_tokens(llmfault):
    llmfault.simulate(tpm=1000)
    raw = anthropic.Anthropic().messages.with_raw_response.create(**CLAUDE)
    left = [
        raw.headers[f"anthropic-ratelimit-{side}-tokens-remaining"] for side in ("input", "output")
    ]
    assert left == [str(1000 - raw.parse().usage.input_tokens), "1000"]


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (faults.context_overflow(), "BadRequestError"),
        (faults.hang(), "APITimeoutError"),
        (faults.latency(700), "APITimeoutError"),
        (faults.crash(), "Crashed"),
        (faults.empty_reply(), "NoneType"),
    ],
    ids=repr,
)
def test_a_reply_function_may_return_a_fault(llmfault, fault, error):
    llmfault.reply(lambda request: fault if request.messages[0].content == "Bad" else "Fine")
    assert type(llmfault.run(chat, "Bad", max_retries=0).error).__name__ == error
    assert chat("Good") == "Fine"
    assert [attempt.fault for attempt in llmfault.history.attempts] == [fault, None]


def test_a_returned_fault_must_apply(llmfault):
    llmfault.reply(lambda request: faults.unknown_tool())
    with pytest.raises(HarnessError, match="declares no tools"):
        llmfault.run(chat)


def test_an_agent_that_reports_calls_as_text_reaches_its_last_tool(llmfault):
    (weather,) = TOOLS["chat"]
    tools = [weather, {"type": "function", "function": {"name": "final_answer"}}]
    create = partial(
        openai.OpenAI().chat.completions.create, model="m", tools=tools, tool_choice="required"
    )
    history, names = user("Hi"), []
    for _ in range(2):
        (call,) = create(messages=history).choices[0].message.tool_calls
        names.append(call.function.name)
        history += [
            {"role": "assistant", "content": f"Calling {call.function.name}"},
            *user("Seen"),
        ]
    assert names == ["weather", "final_answer"]


def test_mutually_nullable_types_fit():
    names = [f"T{number}" for number in range(8)]
    fields = {n: {"anyOf": [{"$ref": f"#/$defs/{n}"}, {"type": "null"}]} for n in names}
    each = {"type": "object", "properties": fields, "required": names}
    schema = each | {"$defs": dict.fromkeys(names, each)}
    format = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert (
        list(json.loads(healthy(request_for("chat", response_format=format)).reply.text)) == names
    )
