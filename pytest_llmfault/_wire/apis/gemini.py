"""Gemini's generateContent. Its JSON may spell a field in camelCase or in snake_case."""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from pytest_llmfault._model.messages import Message, Reply, Request, ToolCall
from pytest_llmfault._model.responses import Chunk
from pytest_llmfault._wire.apis import content
from pytest_llmfault._wire.apis.base import Api, Asked
from pytest_llmfault._wire.documents import (
    Json,
    as_object,
    as_text,
    dump,
    read_arguments,
    write_arguments,
)
from pytest_llmfault._wire.reading import Finish, Reading

_FILTERS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "IMAGE_SAFETY")
_FINISHES: dict[str, Finish] = {"MAX_TOKENS": "length", **dict.fromkeys(_FILTERS, "filtered")}
_REASONS = {"length": "MAX_TOKENS", "filtered": "SAFETY"}
_ENUM = "text/x.enum"  # the reply is one of the values, without quotes
_MALFORMED = "MALFORMED_FUNCTION_CALL"


class Gemini(Api):
    name = "gemini"
    owner = "gemini"
    paths = (":generateContent", ":streamGenerateContent")
    counting_paths = (":countTokens",)
    content_fields = ("candidates", "promptFeedback")
    keep_alive = b"\r\n"  # its SDK would take a comment for JSON
    corrupt_event = b'data: {"candidates":[\r\n\r\n'

    def parse(self, path: str, body: Json) -> Asked | None:
        body = as_object(_get(body, "generateContentRequest")) or body  # as countTokens may have
        if "contents" not in body:
            return None
        messages = []
        if system := _get(body, "systemInstruction"):
            messages.append(content.message("system", _parts(as_object(system)) or system))
        open_calls: list[ToolCall] = []
        for turn in _repeated(body["contents"]):
            messages.extend(_parse_turn(turn, open_calls))
        tools = {
            name: as_object(_get(function, "parametersJsonSchema") or function.get("parameters"))
            for tool in _repeated(body.get("tools"))
            for function in _repeated(_get(tool, "functionDeclarations"))
            if (name := as_text(function.get("name")))
        }
        choice = as_object(_get(as_object(_get(body, "toolConfig")), "functionCallingConfig"))
        mode, allowed = as_text(choice.get("mode")).upper(), _get(choice, "allowedFunctionNames")
        allowed = allowed if allowed and isinstance(allowed, list) else tools
        model, _, method = path.rpartition("/")[2].rpartition(":")
        return Asked(
            model,
            method == "streamGenerateContent",
            messages,
            tools,
            [name for name in tools if mode == "ANY" and name in allowed],
            mode == "NONE",
            _schema(as_object(_get(body, "generationConfig"))),
        )

    def write(self, request: Request, reply: Reply) -> Json:
        return _last_document(reply, reply.text)

    def write_stream(self, request: Request, reply: Reply) -> list[Chunk]:
        *early, last = reply.parts if reply.parts and reply.finish != "refusal" else ("",)
        chunks = [Chunk(_event(_document(reply, [{"text": part}]))) for part in early]
        return [*chunks, Chunk(_event(_last_document(reply, last)), settles=True)]

    def read(self, document: Json, reading: Reading) -> None:
        reading.identify(document.get("responseId"), document.get("modelVersion"))
        reading.count(document.get("usageMetadata"), "promptTokenCount", "candidatesTokenCount")
        if as_object(document.get("promptFeedback")).get("blockReason"):
            reading.end("refusal")
        for candidate in _repeated(document.get("candidates")):
            if not candidate.get("index"):
                _read_candidate(candidate, reading)

    def unfinish(self, data: Json) -> None:
        for candidate in _repeated(data.get("candidates")):
            candidate.pop("finishReason", None)

    def write_value(self, request: Request, value: object) -> str:
        config = as_object(_get(dict(request.body), "generationConfig"))
        return str(value) if _get(config, "responseMimeType") == _ENUM else json.dumps(value)

    def write_token_count(self, tokens: int) -> Json:
        return {"totalTokens": tokens}

    def allows_open_call(self, request: Request) -> bool:
        return True


@cache
def _snake_case(name: str) -> str:
    return re.sub("[A-Z]", r"_\g<0>", name).lower()


def _get(holder: Json, name: str) -> Any:
    return holder.get(name, holder.get(_snake_case(name)))


def _repeated(value: object) -> list[Json]:
    """A repeated field, which may be given as its only element."""
    return [e for e in (value if isinstance(value, list) else [value]) if isinstance(e, dict)]


def _parts(turn: Json) -> list[Json]:
    return _repeated(turn.get("parts"))


def _schema(config: Json) -> Json | None:
    if _get(config, "responseMimeType") not in ("application/json", _ENUM):
        return None
    return as_object(_get(config, "responseJsonSchema") or _get(config, "responseSchema"))


def _parse_turn(turn: Json, open_calls: list[ToolCall]) -> Iterator[Message]:
    calls, rest = [], []
    for part in _parts(turn):
        if result := as_object(_get(part, "functionResponse")):
            yield Message("tool", _result_text(result), tool_call_id=_close(result, open_calls))
        elif call := as_object(_get(part, "functionCall")):
            name, id = as_text(call.get("name")), as_text(call.get("id")) or None
            calls.append(ToolCall(name, as_object(call.get("args")), id=id))
        elif not part.get("thought"):
            rest.append(part)
    open_calls += calls
    if calls or rest:
        yield content.message(turn.get("role"), rest, calls)


def _close(result: Json, open_calls: list[ToolCall]) -> str | None:
    """The id of the call that a result answers. Ids are optional here: the name is enough."""
    id = as_text(result.get("id")) or None
    named = [call for call in open_calls if call.name == result.get("name")]
    for call in [call for call in open_calls if id and call.id == id] or named:
        open_calls.remove(call)
        return call.id or id
    return id


def _result_text(result: Json) -> str:
    """A result must be an object here, so text comes wrapped, as in {"result": "..."}."""
    response = result.get("response")
    match list(as_object(response).items()):
        case [("result" | "output" | "content" | "return_value" | "error", str(text))]:
            return text
    return json.dumps(response)


def _read_candidate(candidate: Json, reading: Reading) -> None:
    for part in _parts(as_object(candidate.get("content"))):
        if call := as_object(part.get("functionCall")):
            arguments = as_object(call.get("args"))
            reading.call(len(reading.calls), call.get("name"), call.get("id"), arguments)
        elif "text" in part and not part.get("thought"):
            reading.say(part["text"])
        else:
            reading.opaque = True
    if reason := as_text(candidate.get("finishReason")):
        reading.end(_FINISHES.get(reason, "stop"))
        if reason == _MALFORMED:
            reading.kind = "bad_tool_arguments"


def _event(document: Json) -> bytes:
    return b"data: %b\r\n\r\n" % dump(document)


def _document(reply: Reply, parts: list[Json]) -> Json:
    return {
        "candidates": [{"content": {"parts": parts, "role": "model"}, "index": 0}],
        "modelVersion": reply.model,
        "responseId": reply.id,
    }


def _last_document(reply: Reply, text: str) -> Json:
    parts: list[Json] = [{"text": text}] if text else []
    reason = _REASONS.get(reply.finish or "", "STOP")
    for call in reply.tool_calls:
        arguments = read_arguments(write_arguments(call.arguments))
        if isinstance(arguments, dict):
            parts.append({"functionCall": {"id": call.id, "name": call.name, "args": arguments}})
        elif reason == "STOP":  # a call that does not parse is withheld
            reason = _MALFORMED
    document = _document(reply, parts)
    candidate = document["candidates"][0]
    candidate["finishReason"] = reason
    if not parts:
        del candidate["content"]["parts"]
    if reply.finish == "refusal":
        del document["candidates"]
        document["promptFeedback"] = {"blockReason": "PROHIBITED_CONTENT"}
    usage = reply.usage
    document["usageMetadata"] = {
        "promptTokenCount": usage.input_tokens,
        "candidatesTokenCount": usage.output_tokens,
        "totalTokenCount": usage.input_tokens + usage.output_tokens,
    }
    return document
