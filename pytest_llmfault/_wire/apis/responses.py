"""OpenAI's Responses."""

from collections.abc import Iterable, Iterator, Sequence

from pytest_llmfault._model.messages import Message, Reply, Request, ToolCall
from pytest_llmfault._model.responses import Chunk
from pytest_llmfault._wire import models, reasoning
from pytest_llmfault._wire.apis import content
from pytest_llmfault._wire.apis.base import CREATED, Api, EventShape, ParsedRequest
from pytest_llmfault._wire.documents import (
    Json,
    as_count,
    as_object,
    as_objects,
    as_text,
    read_arguments,
    write_arguments,
)
from pytest_llmfault._wire.framing import SSE
from pytest_llmfault._wire.reading import Reading

_StreamEvent = tuple[str, Json]

_INCOMPLETE = {"length": "max_output_tokens", "filtered": "content_filter"}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class Responses(Api):
    name = "responses"
    owner = "openai"
    paths = ("/responses",)
    counting_paths = ("/responses/input_tokens",)
    reply_prefix = "resp_"
    content_fields = ("output", "status", "incomplete_details")
    turns_key = "input"
    error_shapes = ("nested", "flat", "failed")
    corrupt_event = SSE.frame(b'{"type":"', "response.output_text.delta")

    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        stored = body.get("previous_response_id") or body.get("conversation")
        if not ("input" in body or stored or as_object(body.get("prompt"))):
            return None
        messages = []
        if instructions := body.get("instructions"):
            messages.append(content.message("system", instructions))
        if isinstance(body.get("input"), str):
            messages.append(content.message("user", body["input"]))
        items = as_objects(body.get("input"))
        messages += [_parse_item(item) for item in items if item.get("type") != "reasoning"]
        functions = [t for t in as_objects(body.get("tools")) if t.get("type") == "function"]
        tools = content.declared(functions, "parameters")
        return ParsedRequest(
            as_text(body.get("model")),
            bool(body.get("stream")),
            messages,
            tools,
            content.openai_required(body.get("tool_choice"), tools),
            body.get("tool_choice") == "none",
            content.openai_schema(as_object(body.get("text")).get("format")),
        )

    def write(self, request: Request, reply: Reply) -> Json:
        reason = _INCOMPLETE.get(reply.finish or "")
        status = "incomplete" if reason else "completed"
        usage = reply.usage
        thinks = self.reasons(request) and reasoning.precedes(reply)
        thoughts = [_reasoning_item(request, reply)] if thinks else []
        reasoning_tokens = reasoning.tokens_in(reply) if thinks else 0
        return _response(request, reply, status) | {
            "output": [*thoughts, *_items(reply, status)],
            "incomplete_details": reason and {"reason": reason},
            "usage": {
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": usage.input_tokens + usage.output_tokens,
            },
        }

    def write_stream(self, request: Request, reply: Reply) -> list[Chunk]:
        final = self.write(request, reply)
        events = _opening(request, reply)
        for index, item in enumerate(final["output"]):
            if item["type"] == "message":
                inner = _message_events(item, reply)
            else:
                inner = _reasoning_events(item) if "summary" in item else _call_events(item)
            events += [(name, {"output_index": index} | data) for name, data in inner]
        events.append((f"response.{final['status']}", {"response": final}))
        return _numbered(events, 0)

    def read(self, document: Json, reading: Reading) -> None:
        for index, item in enumerate(as_objects(document.get("output"))):
            _read_item(index, item, reading)
        _read_status(document, reading)

    def read_event(self, name: str, data: Json, reading: Reading) -> None:
        index, response = as_count(data.get("output_index")), as_object(data.get("response"))
        match data.get("type", name):
            case "response.created":
                reading.identify(response.get("id"), response.get("model"))
            case "response.output_item.added" | "response.output_item.done":
                item = as_object(data.get("item"))
                call = reading.calls.get(index)
                if not (call and call.arguments):  # Deltas may have given the arguments already.
                    _read_item(index, item | {"content": None}, reading)
            case "response.output_text.delta":
                reading.say(data.get("delta"))
            case "response.refusal.delta":
                reading.refuse(data.get("delta"))
            case "response.function_call_arguments.delta":
                reading.call(index, None, None, data.get("delta"))
            case "error":
                reading.fail(data)
            case last if last in _LAST_EVENTS:
                response = {"status": last.removeprefix("response.")} | response
                if reading.deltas:
                    _read_status(response, reading)
                else:  # The stream had no deltas, so the content is only in this last event.
                    self.read(response, reading)
                reading.ended = True

    def write_error_events(
        self, request: Request, body: Json, shape: EventShape, sent: Sequence[Chunk], so_far: Reply
    ) -> list[Chunk]:
        error = _coded(body)
        events = [] if sent else _opening(request, so_far)
        if shape == "flat":
            events.append(("error", {key: error.get(key) for key in ("code", "message", "param")}))
        else:
            if shape == "nested":
                events.append(("error", {"error": error}))
            failed = self.write_failed(request, body, so_far)
            events.append(("response.failed", {"response": failed}))
        return _numbered(events, len(sent))

    def write_failed(self, request: Request, body: Json, so_far: Reply) -> Json:
        error = _coded(body)
        brief = {"code": error["code"], "message": error["message"]}
        return _response(request, so_far, "failed") | {"error": brief}

    def write_token_count(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def reasons(self, request: Request) -> bool:
        options = as_object(request.body.get("reasoning"))
        if models.base_name(request.model) in models.OPENAI_ALWAYS_REASONING:
            return True
        return options.get("effort") not in (None, "none")

    def is_stateful(self, request: Request) -> bool:
        body = request.body
        refers = any(is_reference(item) for item in as_objects(body.get("input")))
        return bool(body.get("previous_response_id") or body.get("conversation") or refers)


def is_reference(item: Json) -> bool:
    return item.get("type") in ("item_reference", None) and "role" not in item


def _parse_item(item: Json) -> Message:
    kind = as_text(item.get("type"))
    if kind in ("function_call", "custom_tool_call"):
        arguments = read_arguments(item.get("arguments", item.get("input")))
        id = as_text(item.get("call_id")) or None
        return Message("assistant", "", (ToolCall(as_text(item.get("name")), arguments, id=id),))
    if kind in ("function_call_output", "custom_tool_call_output"):
        return content.message("tool", item.get("output"), (), item.get("call_id"))
    if "role" in item:
        return content.message(item["role"], item.get("content"))
    # What is left is the traffic of a built-in tool, or a reference to a stored item.
    role = "assistant" if kind.endswith("_call") else "user"
    return content.message(role, [{"item": item}])


def _read_item(index: int, item: Json, reading: Reading) -> None:
    if item.get("type") == "function_call":
        reading.call(index, item.get("name"), item.get("call_id"), item.get("arguments"))
    elif item.get("type", "message") == "message":
        for part in as_objects(item.get("content")):
            reading.say(part.get("text"))
            reading.refuse(part.get("refusal"))
    else:
        reading.opaque = True


def _read_status(response: Json, reading: Reading) -> None:
    reading.identify(response.get("id"), response.get("model"))
    reading.count(response.get("usage"), "input_tokens", "output_tokens")
    match response.get("status"):
        case "completed":
            reading.end("stop")
        case "incomplete":
            reason = as_object(response.get("incomplete_details")).get("reason")
            reading.end("filtered" if reason == "content_filter" else "length")
        case "failed":
            reading.fail(response.get("error"))


def _coded(body: Json) -> Json:
    """The error of a plain body, with the code that this API's events always have."""
    error = as_object(body.get("error"))
    return error | {"code": as_text(error.get("code")) or "server_error"}


def _response(request: Request, reply: Reply, status: str) -> Json:
    body = request.body
    return {
        "id": reply.id,
        "object": "response",
        "created_at": CREATED,
        "status": status,
        "error": None,
        "incomplete_details": None,
        "model": reply.model,
        "output": [],
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "previous_response_id": body.get("previous_response_id"),
        "text": body.get("text") or {"format": {"type": "text"}},
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        "usage": None,
    }


def reasoning_id(reply: Reply) -> str:
    return f"rs_{reply.id.removeprefix('resp_')}"


def _reasoning_item(request: Request, reply: Reply) -> Json:
    item: Json = {"id": reasoning_id(reply), "type": "reasoning", "summary": []}
    if as_object(request.body.get("reasoning")).get("summary"):
        item["summary"] = [{"type": "summary_text", "text": reasoning.TEXT}]
    # OpenAI sends it whether or not `include` asks for it.
    item["encrypted_content"] = reasoning.sign(Responses.name, item["id"])
    return item


def _items(reply: Reply, status: str) -> list[Json]:
    items: list[Json] = []
    suffix = reply.id.removeprefix("resp_")
    if reply.parts:
        part = _part(reply, reply.text)
        items.append(
            {"id": f"msg_{suffix}", "type": "message", "role": "assistant", "content": [part]}
        )
    for index, call in enumerate(reply.tool_calls):
        items.append(
            {
                "id": f"fc_{suffix}_{index}",
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": write_arguments(call.arguments),
            }
        )
    return [item | {"status": status} for item in items]


def _part(reply: Reply, text: str) -> Json:
    if reply.finish == "refusal":
        return {"type": "refusal", "refusal": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _opening(request: Request, reply: Reply) -> list[_StreamEvent]:
    begun = {"response": _response(request, reply, "in_progress")}
    return [("response.created", begun), ("response.in_progress", begun)]


def _message_events(item: Json, reply: Reply) -> Iterator[_StreamEvent]:
    where = {"item_id": item["id"], "content_index": 0}
    part = item["content"][0]
    field = "refusal" if reply.finish == "refusal" else "text"
    within = where if reply.finish == "refusal" else where | {"logprobs": []}
    yield "response.output_item.added", {"item": item | {"status": "in_progress", "content": []}}
    yield "response.content_part.added", where | {"part": _part(reply, "")}
    for piece in reply.parts:
        yield f"response.{part['type']}.delta", within | {"delta": piece}
    yield f"response.{part['type']}.done", within | {field: reply.text}
    yield "response.content_part.done", where | {"part": part}
    yield "response.output_item.done", {"item": item}


def _reasoning_events(item: Json) -> Iterator[_StreamEvent]:
    yield "response.output_item.added", {"item": item | {"summary": []}}
    for index, part in enumerate(item["summary"]):
        where = {"item_id": item["id"], "summary_index": index}
        yield "response.reasoning_summary_part.added", where | {"part": part | {"text": ""}}
        for piece in content.pieces(part["text"]):
            yield "response.reasoning_summary_text.delta", where | {"delta": piece}
        yield "response.reasoning_summary_text.done", where | {"text": part["text"]}
        yield "response.reasoning_summary_part.done", where | {"part": part}
    yield "response.output_item.done", {"item": item}


def _call_events(item: Json) -> Iterator[_StreamEvent]:
    where = {"item_id": item["id"]}
    yield "response.output_item.added", {"item": item | {"status": "in_progress", "arguments": ""}}
    for piece in content.pieces(item["arguments"]):
        yield "response.function_call_arguments.delta", where | {"delta": piece}
    done = {"name": item["name"], "arguments": item["arguments"]}
    yield "response.function_call_arguments.done", where | done
    yield "response.output_item.done", {"item": item}


def _numbered(events: Iterable[_StreamEvent], start: int) -> list[Chunk]:
    return [
        Chunk(
            SSE.event({"type": name, "sequence_number": number} | data, name),
            settles=name == "error" or name in _LAST_EVENTS,
        )
        for number, (name, data) in enumerate(events, start)
    ]
