"""Gemini's generateContent. Its JSON may spell a field in camelCase or in snake_case."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from pytest_llmfault._model.messages import Message, Reply, Request, ToolCall
from pytest_llmfault._model.responses import Chunk
from pytest_llmfault._wire import models, reasoning
from pytest_llmfault._wire.apis import content
from pytest_llmfault._wire.apis.base import Api, ParsedRequest
from pytest_llmfault._wire.documents import (
    Json,
    as_count,
    as_object,
    as_objects,
    as_text,
    read_arguments,
    write_arguments,
)
from pytest_llmfault._wire.framing import ServerSentEvents
from pytest_llmfault._wire.reading import Finish, Reading

_FILTERS = (
    "SAFETY",
    "RECITATION",
    "LANGUAGE",
    "OTHER",
    "BLOCKLIST",
    "PROHIBITED_CONTENT",
    "SPII",
    "MODEL_ARMOR",
    "ESCALATION",
    "PUP_LIMITED_DISABLED",
    "NO_IMAGE",
    "IMAGE_SAFETY",
    "IMAGE_PROHIBITED_CONTENT",
    "IMAGE_RECITATION",
    "IMAGE_OTHER",
)
_FINISHES: dict[str, Finish] = {"MAX_TOKENS": "length", **dict.fromkeys(_FILTERS, "filtered")}
_REASONS = {"length": "MAX_TOKENS", "filtered": "SAFETY"}
_ENUM = "text/x.enum"  # The reply is one of the values, without quotes.
_MALFORMED = "MALFORMED_FUNCTION_CALL"
# These reasons name a fault of the reply that is neither a limit nor a filter.
_FAULTS = {
    _MALFORMED: "bad_tool_arguments",
    "UNEXPECTED_TOOL_CALL": "unknown_tool",
    "TOO_MANY_TOOL_CALLS": "tool_loop",
    "MALFORMED_RESPONSE": "empty_reply",
    "MISSING_THOUGHT_SIGNATURE": "empty_reply",
}
_MAX_CANDIDATES = 8


class Gemini(Api):
    name = "gemini"
    owner = "gemini"
    paths = (":generateContent", ":streamGenerateContent")
    counting_paths = (":countTokens",)
    content_fields = ("candidates", "promptFeedback")
    turns_key = "contents"
    parts_key = "parts"
    framing = ServerSentEvents(newline=b"\r\n")
    keep_alive = b"\r\n"  # Its SDK would take a comment for JSON.
    corrupt_event = framing.frame(b'{"candidates":[')

    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        body = as_object(get(body, "generateContentRequest")) or body  # countTokens may wrap it.
        if "contents" not in body:
            return None
        messages = []
        if system := get(body, "systemInstruction"):
            messages.append(content.message("system", parts_of(as_object(system)) or system))
        open_calls: list[ToolCall] = []
        for turn in _repeated(body["contents"]):
            messages.extend(_parse_turn(turn, open_calls))
        tools = {
            name: as_object(get(function, "parametersJsonSchema") or function.get("parameters"))
            for tool in _repeated(body.get("tools"))
            for function in _repeated(get(tool, "functionDeclarations"))
            if (name := as_text(function.get("name")))
        }
        choice = as_object(get(as_object(get(body, "toolConfig")), "functionCallingConfig"))
        mode, allowed = as_text(choice.get("mode")).upper(), get(choice, "allowedFunctionNames")
        allowed = allowed if allowed and isinstance(allowed, list) else tools
        model, _, method = path.rpartition("/")[2].rpartition(":")
        return ParsedRequest(
            model,
            method == "streamGenerateContent",
            messages,
            tools,
            [name for name in tools if mode == "ANY" and name in allowed],
            mode == "NONE",
            _schema(as_object(get(body, "generationConfig"))),
        )

    def parse_incomplete(self, path: str, body: Json) -> ParsedRequest | None:
        return self.parse(path, {"contents": []})

    def write(self, request: Request, reply: Reply) -> Json:
        return _last_document(request, reply, _thoughts(request, reply), reply.text)

    def write_stream(self, request: Request, reply: Reply) -> list[Chunk]:
        *early, last = reply.parts if reply.parts and reply.finish != "refusal" else ("",)
        parts = *_thoughts(request, reply), *({"text": text} for text in early)
        chunks = [Chunk(self.framing.event(_document(request, reply, [part]))) for part in parts]
        ending = self.framing.event(_last_document(request, reply, [], last))
        return [*chunks, Chunk(ending, settles=True)]

    def output_tokens(self, request: Request, visible: int) -> int:
        return visible * _candidate_count(request)  # Thoughts are counted apart.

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
        is_enum = get(_config(request), "responseMimeType") == _ENUM
        return str(value) if is_enum else json.dumps(value)

    def write_token_count(self, tokens: int) -> Json:
        return {"totalTokens": tokens}

    def allows_open_call(self, request: Request) -> bool:
        return True


@cache
def _snake_case(name: str) -> str:
    return re.sub("[A-Z]", r"_\g<0>", name).lower()


def get(holder: Mapping[str, Any], name: str) -> Any:
    return holder.get(name, holder.get(_snake_case(name)))


def _repeated(value: object) -> list[Json]:
    """A repeated field, which may be given as its only element."""
    return [value] if isinstance(value, dict) else as_objects(value)


def parts_of(turn: Json) -> list[Json]:
    return _repeated(turn.get("parts"))


def _schema(config: Json) -> Json | None:
    if get(config, "responseMimeType") not in ("application/json", _ENUM):
        return None
    return as_object(get(config, "responseJsonSchema") or get(config, "responseSchema"))


def _parse_turn(turn: Json, open_calls: list[ToolCall]) -> Iterator[Message]:
    calls, rest = [], []
    for part in parts_of(turn):
        if result := as_object(get(part, "functionResponse")):
            yield Message("tool", _result_text(result), tool_call_id=_close(result, open_calls))
        elif call := as_object(get(part, "functionCall")):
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
    with_id = [call for call in open_calls if id and call.id == id]
    named = [call for call in open_calls if call.name == result.get("name")]
    candidates = with_id or named
    if not candidates:
        return id
    open_calls.remove(candidates[0])
    return candidates[0].id or id


def _result_text(result: Json) -> str:
    """A result must be an object here, so text comes wrapped, as in {"result": "..."}."""
    response = result.get("response")
    match list(as_object(response).items()):
        case [("result" | "output" | "content" | "return_value" | "error", str(text))]:
            return text
    return json.dumps(response)


def _read_candidate(candidate: Json, reading: Reading) -> None:
    for part in parts_of(as_object(candidate.get("content"))):
        if call := as_object(part.get("functionCall")):
            arguments = as_object(call.get("args"))
            reading.call(len(reading.calls), call.get("name"), call.get("id"), arguments)
        elif "text" in part and not part.get("thought"):
            reading.say(part["text"])
        else:
            reading.opaque = True
    if reason := as_text(candidate.get("finishReason")):
        reading.end(_FINISHES.get(reason, "stop"))
        reading.kind = _FAULTS.get(reason)


def _config(request: Request) -> Json:
    return as_object(get(request.body, "generationConfig"))


def _candidate_count(request: Request) -> int:
    return min(max(as_count(get(_config(request), "candidateCount")), 1), _MAX_CANDIDATES)


def _thinks(request: Request) -> bool:
    options = as_object(get(_config(request), "thinkingConfig"))
    if get(options, "thinkingBudget") == 0:
        return False
    return any(options.values()) or models.base_name(request.model) in models.GEMINI_3


def _thoughts(request: Request, reply: Reply) -> list[Json]:
    are_shown = get(as_object(get(_config(request), "thinkingConfig")), "includeThoughts")
    if are_shown and _thinks(request) and reasoning.precedes(reply):
        return [{"text": reasoning.TEXT, "thought": True}]
    return []


def _document(request: Request, reply: Reply, parts: list[Json], **ending: str) -> Json:
    said = {"parts": parts, "role": "model"} if parts else {"role": "model"}
    given = reply.usage.input_tokens
    return {
        "candidates": [
            {"content": said, **ending, "index": index}
            for index in range(_candidate_count(request))
        ],
        "usageMetadata": {
            "promptTokenCount": given,
            "totalTokenCount": given,
            "promptTokensDetails": [{"modality": "TEXT", "tokenCount": given}],
        },
        "modelVersion": reply.model,
        "responseId": reply.id,
    }


def _last_document(request: Request, reply: Reply, thoughts: list[Json], text: str) -> Json:
    calls: list[Json] = []
    reason = _REASONS.get(reply.finish or "", "STOP")
    for call in reply.tool_calls:
        arguments = read_arguments(write_arguments(call.arguments))
        if isinstance(arguments, dict):
            calls.append({"functionCall": {"id": call.id, "name": call.name, "args": arguments}})
        elif reason == "STOP":  # Gemini withholds a call that does not parse.
            reason = _MALFORMED
    thinks = _thinks(request) and reasoning.precedes(reply)
    # Gemini 3 signs its calls however little it thinks.
    if calls and (thinks or models.base_name(request.model) in models.GEMINI_3):
        calls[0]["thoughtSignature"] = reasoning.sign(Gemini.name, reply.id)
    text_parts = [{"text": text}] if text else []
    parts = [*thoughts, *text_parts, *calls]
    document = _document(request, reply, parts, finishReason=reason)
    if reply.finish == "refusal":
        del document["candidates"]
        document["promptFeedback"] = {"blockReason": "PROHIBITED_CONTENT"}
    usage = document["usageMetadata"]
    usage["candidatesTokenCount"] = reply.usage.output_tokens
    usage["totalTokenCount"] += reply.usage.output_tokens
    if thinks:
        usage["thoughtsTokenCount"] = reasoning.TOKENS
        usage["totalTokenCount"] += reasoning.TOKENS
    return document
