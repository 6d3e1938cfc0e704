"""One request for each API: as the wire layer sees it, and through the real SDK."""

import asyncio
import json
from dataclasses import dataclass
from functools import cache

import anthropic
import openai
import pytest

from pytest_llmfault import _wire

STAMP = "sim1xabcde"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
BODIES = {
    "chat": {"model": "gpt-4o", "messages": QUESTION},
    "responses": {"model": "gpt-4o", "input": QUESTION},
    "embeddings": {"model": "text-embedding-3-small", "input": "Oslo", "dimensions": 8},
    "messages": {"model": "claude-test", "max_tokens": 100, "messages": QUESTION},
    "gemini": {"contents": [{"role": "user", "parts": [{"text": QUESTION[0]["content"]}]}]},
}
TOOLS = {
    "chat": [
        {"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}
    ],
    "responses": [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}],
    "messages": [{"name": "weather", "input_schema": SCHEMA}],
    "gemini": [{"functionDeclarations": [{"name": "weather", "parameters": SCHEMA}]}],
}
TEXT_APIS = list(TOOLS)
PLACES = {
    "chat": ("api.openai.com", "/v1/chat/completions"),
    "responses": ("api.openai.com", "/v1/responses"),
    "embeddings": ("api.openai.com", "/v1/embeddings"),
    "messages": ("api.anthropic.com", "/v1/messages"),
    "gemini": ("generativelanguage.googleapis.com", "/v1beta/models/gemini-test:generateContent"),
}


def request_for(api, *, stream=False, host=None, with_tools=False, **fields):
    usual_host, path = PLACES[api]
    body = BODIES[api] | ({"tools": TOOLS[api]} if with_tools else {}) | fields
    if stream and api == "gemini":
        path = path.replace(":generate", ":streamGenerate")
    elif stream:
        body["stream"] = True
    return _wire.recognize("POST", host or usual_host, path, dumped(body), _wire.Hosts())


def dumped(document):
    return json.dumps(document).encode()


def healthy(request, **options):
    return _wire.render(request, _wire.synthesize(request, STAMP, **options), STAMP)


def body_of(response):
    return b"".join(chunk.data for chunk in response.chunks)


def events_of(response):
    lines = body_of(response).splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


def readopted(request, response):
    return _wire.adopt(request, response.status, response.headers, body_of(response))


@cache
def client_for(api, is_async=False):
    if api == "messages":
        return anthropic.AsyncAnthropic() if is_async else anthropic.Anthropic()
    return openai.AsyncOpenAI() if is_async else openai.OpenAI()


def resource_for(api, is_async=False):
    client = client_for(api, is_async)
    return client.chat.completions if api == "chat" else getattr(client, api)


@dataclass(frozen=True)
class Way:
    """One way to call one API."""

    api: str
    stream: bool = False
    is_async: bool = False

    def __str__(self):
        form, manner = "stream" if self.stream else "plain", "async" if self.is_async else "sync"
        return f"{self.api}-{form}-{manner}"

    @property
    def sdk(self):
        return anthropic if self.api == "messages" else openai

    def call(self, received=None, **fields):
        """The SDK's result, or the list of a stream's events, which `received` gets too."""
        received = [] if received is None else received
        fields = BODIES[self.api] | fields | ({"stream": True} if self.stream else {})
        create = resource_for(self.api, self.is_async).create

        async def call_async():
            result = await create(**fields)
            if not self.stream:
                return result
            async for event in result:
                received.append(event)
            return received

        if self.is_async:
            return asyncio.run(call_async())
        result = create(**fields)
        if not self.stream:
            return result
        for event in result:
            received.append(event)
        return received


def ways(*, stream=(False, True), apis=("chat", "responses", "embeddings", "messages")):
    """Parametrizes `way`."""
    chosen = [
        Way(api, streamed, is_async)
        for api in apis
        for streamed in stream
        for is_async in (False, True)
        if not (streamed and api == "embeddings")
    ]
    new = pytest.mark.current_sdks
    cases = [
        pytest.param(w, marks=[new] if w.api == "responses" else [], id=str(w)) for w in chosen
    ]
    return pytest.mark.parametrize("way", cases)


@dataclass
class Seen:
    """What an application can read from a result."""

    text: str = ""
    refusal: str = ""
    tool: str | None = None
    arguments: str = ""
    finish: str | None = None
    model: str | None = None


def seen(way, result):
    view = Seen()
    read = {"chat": _see_chat, "responses": _see_responses, "messages": _see_messages}[way.api]
    for piece in result if way.stream else [result]:
        read(view, piece, way.stream)
    return view


def _see_chat(view, piece, stream):
    (choice,) = piece.choices
    message = choice.delta if stream else choice.message
    view.text += message.content or ""
    view.refusal += message.refusal or ""
    view.finish, view.model = choice.finish_reason, piece.model
    for call in message.tool_calls or ():
        view.tool = view.tool or call.function.name
        view.arguments += call.function.arguments


def _see_responses(view, piece, stream):
    if stream and piece.type == "response.output_text.delta":
        view.text += piece.delta
    response = getattr(piece, "response", None) if stream else piece
    if response is None or response.status == "in_progress":
        return
    details = response.incomplete_details
    view.finish, view.model = details.reason if details else response.status, response.model
    view.text = view.text if stream else response.output_text
    for item in response.output:
        if item.type == "function_call":
            view.tool, view.arguments = item.name, item.arguments
        elif item.content[0].type == "refusal":
            view.refusal = item.content[0].refusal


def _see_messages(view, piece, stream):
    match piece.type:
        case "message":
            view.finish, view.model = piece.stop_reason, piece.model
            for block in piece.content:
                if block.type == "text":
                    view.text += block.text
                else:
                    view.tool, view.arguments = block.name, json.dumps(block.input)
        case "message_start":
            view.model = piece.message.model
        case "content_block_start":
            view.tool = getattr(piece.content_block, "name", None)
        case "content_block_delta":
            view.text += getattr(piece.delta, "text", "")
            view.arguments += getattr(piece.delta, "partial_json", "")
        case "message_delta":
            view.finish = piece.delta.stop_reason
