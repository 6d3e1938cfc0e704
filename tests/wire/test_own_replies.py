"""The provider accepts its own healthy replies as history, on every API and with every option."""

import json
from functools import partial, reduce

import httpx2
import pytest

from pytest_llmfault import ToolCall
from pytest_llmfault._wire import models
from pytest_llmfault._wire.apis import APIS
from tests.wire.support import SCHEMA, TOOLS

CALL = ToolCall("weather", {"city": "Oslo", "days": 1})
REPLIES = ["Hello.", CALL, [CALL, CALL], "Done.", CALL, "It is sunny.", "Goodbye."]
BEDROCK = "https://bedrock-runtime.us-east-1.amazonaws.com/model"


def joined(whole, delta):
    """Adds a stream's delta to what came before it, as the SDKs do."""
    if isinstance(whole, dict) and isinstance(delta, dict):
        return whole | {name: joined(whole.get(name), value) for name, value in delta.items()}
    if isinstance(whole, str) and isinstance(delta, list):  # Mistral mixes text and parts.
        whole = [{"type": "text", "text": whole}] if whole else []
    if isinstance(whole, list) and isinstance(delta, str):
        delta = [{"type": "text", "text": delta}] if delta else []
    if whole is None or delta is None:
        return whole if delta is None else delta
    return whole + delta if isinstance(whole, str | list) else delta


def by_index(pairs):
    merged = {}
    for index, delta in pairs:
        merged[index] = joined(merged.get(index), delta)
    return list(merged.values())


class Client:
    """Keeps a conversation in one API's terms. A reply is a list of documents or events."""

    def __init__(self, url, **options):
        self.url, self.options = url, options

    def __str__(self):
        return f"{self.url.removeprefix('https://')} {json.dumps(self.options)}"

    def request(self, stream):
        return self.url, {"stream": stream, "tools": TOOLS.get(self.api, TOOLS["chat"])}

    def user(self, text):
        return {"role": "user", "content": text}

    def results(self, calls):
        return [{"role": "tool", "tool_call_id": each.id, "content": "Sunny"} for each in calls]


class Chat(Client):
    api = "chat"

    def said(self, reply, stream):
        if not stream:
            return [reply[0]["choices"][0]["message"]]
        deltas = [choice["delta"] for each in reply for choice in each["choices"]]
        message = reduce(joined, (delta | {"role": None} for delta in deltas))
        if calls := message.get("tool_calls"):
            message["tool_calls"] = by_index((call.pop("index"), call) for call in calls)
        return [message | {"role": "assistant"}]


class Responses(Client):
    api = "responses"

    def said(self, reply, stream):
        if not stream:
            return reply[0]["output"]
        return [each["item"] for each in reply if each["type"] == "response.output_item.done"]

    def results(self, calls):
        return [{"type": "function_call_output", "call_id": c.id, "output": "Sunny"} for c in calls]


class Messages(Client):
    api = "messages"

    def request(self, stream):
        return self.url, {"stream": stream, "tools": TOOLS["messages"], "max_tokens": 4000}

    def said(self, reply, stream):
        if not stream:
            return [{"role": "assistant", "content": reply[0]["content"]}]
        blocks = by_index(
            (each["index"], each.get("content_block") or each.get("delta", {}) | {"type": None})
            for each in reply
            if "index" in each
        )
        for block in blocks:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
        return [{"role": "assistant", "content": blocks}]

    def results(self, calls):
        blocks = [{"type": "tool_result", "tool_use_id": c.id, "content": "Sunny"} for c in calls]
        return [self.user(blocks)]


class Invoke(Messages):
    api = "invoke"

    def request(self, stream):
        action = "invoke-with-response-stream" if stream else "invoke"
        fields = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 4000}
        return f"{self.url}/{action}", fields | {"tools": TOOLS["messages"]}


class Converse(Client):
    api = "converse"

    def request(self, stream):
        tool = {"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}
        action = "converse-stream" if stream else "converse"
        return f"{self.url}/{action}", {"toolConfig": {"tools": [tool]}}

    def user(self, text):
        return {"role": "user", "content": [{"text": text}]}

    def said(self, reply, stream):
        if not stream:
            return [reply[0]["output"]["message"]]
        blocks = by_index(
            (each["contentBlockIndex"], each.get("start") or each.get("delta"))
            for each in reply
            if "contentBlockIndex" in each
        )
        for block in blocks:
            if "toolUse" in block:
                block["toolUse"]["input"] = json.loads(block["toolUse"]["input"])
            elif "reasoningContent" in block:
                block["reasoningContent"] = {"reasoningText": block["reasoningContent"]}
        return [{"role": "assistant", "content": blocks}]

    def results(self, calls):
        blocks = [
            {"toolResult": {"toolUseId": c.id, "content": [{"text": "Sunny"}]}} for c in calls
        ]
        return [{"role": "user", "content": blocks}]


class Gemini(Client):
    api = "gemini"

    def request(self, stream):
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return f"{self.url}:{method}", {"tools": TOOLS["gemini"]}

    def user(self, text):
        return {"role": "user", "parts": [{"text": text}]}

    def said(self, reply, stream):
        return [each["candidates"][0]["content"] for each in reply]

    def results(self, calls):
        parts = [{"functionResponse": {"name": each.name, "response": {}}} for each in calls]
        return [{"role": "user", "parts": parts}]


class Ollama(Client):
    api = "ollama-chat"

    def said(self, reply, stream):
        return [reduce(joined, (each["message"] for each in reply)) | {"role": "assistant"}]


class Cohere(Client):
    api = "cohere-chat"

    def said(self, reply, stream):
        if not stream:
            return [reply[0]["message"]]
        deltas = [
            (e["index"], e["delta"]["message"]) for e in reply if e.keys() >= {"index", "delta"}
        ]
        fields = {
            name: by_index((index, delta[name]) for index, delta in deltas if name in delta)
            for name in ("content", "tool_calls")
        }
        return [{"role": "assistant"} | {name: value for name, value in fields.items() if value}]


def openai_and_its_imitators():
    openai, azure = "https://api.openai.com/v1", "https://shop.openai.azure.com/openai/v1"
    for base in (openai, azure):
        for model in ("gpt-4o", "gpt-5", "o3", "gpt-5.4"):
            yield Chat(f"{base}/chat/completions", model=model)
            for store in (True, False):
                yield Responses(f"{base}/responses", model=model, store=store)
        for effort in ("none", "high"):
            reasoning = {"effort": effort, "summary": "auto"}
            yield Responses(f"{base}/responses", model="gpt-5.4", reasoning=reasoning, store=False)
    deepseek = partial(Chat, "https://api.deepseek.com/chat/completions")
    for model in ("deepseek-chat", "deepseek-reasoner"):
        yield deepseek(model=model)
        yield deepseek(model=model, reasoning_effort="high", include_reasoning=False)
        yield from (deepseek(model=model, thinking={"type": t}) for t in ("enabled", "disabled"))
    for base, model in {
        "api.mistral.ai/v1": "magistral-medium",
        "api.groq.com/openai/v1": "qwen3",
        "api.x.ai/v1": "grok-4",
        "openrouter.ai/api/v1": "anthropic/claude-sonnet-4.5",
        "generativelanguage.googleapis.com/v1beta/openai": "gemini-3-flash",
    }.items():
        for options in ({}, {"reasoning_effort": "high"}):
            yield Chat(f"https://{base}/chat/completions", model=model, **options)


def others():
    budget, adaptive = {"type": "enabled", "budget_tokens": 1024}, {"type": "adaptive"}
    for model, thinking in [
        ("claude-sonnet-4-5", {"type": "disabled"}),
        ("claude-sonnet-4-5", budget),
        ("claude-opus-4-7", adaptive | {"display": "omitted"}),
        *((model, adaptive) for model in sorted(models.CLAUDE_BOUND_THINKING)),
    ]:
        yield Messages("https://api.anthropic.com/v1/messages", model=model, thinking=thinking)
        url = f"{BEDROCK}/us.anthropic.{model}"
        yield Invoke(url, thinking=thinking)
        yield Converse(url, additionalModelRequestFields={"thinking": thinking})
    yield Converse(f"{BEDROCK}/amazon.nova-pro-v1:0")
    for base in (
        "generativelanguage.googleapis.com/v1beta",
        "aiplatform.googleapis.com/v1/publishers/google",
    ):
        for model in ("gemini-2.5-flash", "gemini-3-flash-preview", "gemini-3.8-flash"):
            for config in (
                {},
                {"thinkingBudget": 0},
                {"thinkingLevel": "minimal"},
                {"includeThoughts": True},
            ):
                options = {"generationConfig": {"thinkingConfig": config}}
                yield Gemini(f"https://{base}/models/{model}", **options)
    for thinks, switch in ((True, "enabled"), (False, "disabled")):
        yield Ollama("https://ollama.com/api/chat", model="qwen3", think=thinks)
        yield Cohere("https://api.cohere.com/v2/chat", model="command-a", thinking={"type": switch})


def documents(response, api, stream):
    if not stream:
        return [response.json()]
    framing = APIS[api].framing
    events = (framing.fields(event)[1] for event in framing.split(response.content))
    return [json.loads(data) for data in events if data.startswith(b"{")]


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"])
@pytest.mark.parametrize("client", [*openai_and_its_imitators(), *others()], ids=str)
def test_a_conversation_of_the_providers_own_replies_is_accepted(llmfault, client, stream):
    llmfault.reply(*REPLIES)
    url, fields = client.request(stream)
    turns = [client.user("Hi")]
    for _ in REPLIES:
        body = fields | client.options | {APIS[client.api].turns_key: turns}
        response = httpx2.post(url, json=body)
        assert response.status_code == 200, response.text
        turns += client.said(documents(response, client.api, stream), stream)
        calls = llmfault.history.attempts[-1].reply.tool_calls
        turns += client.results(calls) if calls else [client.user("Go on")]
    last = llmfault.history.attempts[-1].request
    assert (last.api, sum(len(turn.tool_calls) for turn in last.messages)) == (client.api, 4)
