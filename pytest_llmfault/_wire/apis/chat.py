"""OpenAI's Chat Completions."""

from collections.abc import Iterator, Sequence

from pytest_llmfault._model.messages import Message, Reply, Request, ToolCall
from pytest_llmfault._model.responses import Chunk
from pytest_llmfault._wire import sse
from pytest_llmfault._wire.apis import content
from pytest_llmfault._wire.apis.base import CREATED, Api, Asked, EventShape
from pytest_llmfault._wire.chunking import pieces
from pytest_llmfault._wire.documents import (
    Json,
    as_count,
    as_object,
    as_objects,
    as_text,
    read_arguments,
    write_arguments,
)
from pytest_llmfault._wire.reading import Finish, Reading

_DONE = Chunk(b"data: [DONE]\n\n")
_FINISHES: dict[str, Finish] = {"length": "length", "content_filter": "filtered"}
_REASONS = {finish: reason for reason, finish in _FINISHES.items()}
_FAILURES = ("error", "insufficient_system_resource")  # OpenRouter's and DeepSeek's
_OPAQUE = ("reasoning", "reasoning_content", "reasoning_details", "audio", "images")
_MAX_CHOICES = 128


class Chat(Api):
    name = "chat"
    owner = "openai"
    paths = ("/chat/completions",)
    reply_prefix = "chatcmpl-"
    content_fields = ("choices",)

    def parse(self, path: str, body: Json) -> Asked | None:
        if not isinstance(body.get("messages"), list):
            return None
        functions = [as_object(tool.get("function")) for tool in as_objects(body.get("tools"))]
        tools = content.declared(functions or as_objects(body.get("functions")), "parameters")
        choice = body.get("tool_choice", body.get("function_call"))
        return Asked(
            as_text(body.get("model")),
            bool(body.get("stream")),
            [_parse_message(turn) for turn in as_objects(body["messages"])],
            tools,
            content.openai_required(choice, tools),
            choice == "none",
            content.openai_schema(body.get("response_format")),
        )

    def write(self, request: Request, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": None, "refusal": None}
        if reply.parts or not (reply.tool_calls or reply.finish == "filtered"):
            message[_text_field(reply)] = reply.text
        calls = [_write_call(call, write_arguments(call.arguments)) for call in reply.tool_calls]
        if calls:
            message |= _carrying(request, calls)
        choices = _choices(request, "message", message, _reason(request, reply))
        return _envelope(reply, "chat.completion") | {"choices": choices, "usage": _usage(reply)}

    def write_stream(self, request: Request, reply: Reply) -> list[Chunk]:
        envelope = _envelope(reply, "chat.completion.chunk")

        def event(delta: Json, reason: str | None = None) -> bytes:
            return sse.event(envelope | {"choices": _choices(request, "delta", delta, reason)})

        chunks = [Chunk(event(delta)) for delta in _deltas(request, reply)]
        chunks.append(Chunk(event({}, _reason(request, reply)), settles=True))
        if as_object(request.body.get("stream_options")).get("include_usage"):
            chunks.append(Chunk(sse.event(envelope | {"choices": [], "usage": _usage(reply)})))
        return [*chunks, _DONE]

    def read(self, document: Json, reading: Reading) -> None:
        reading.identify(document.get("id"), document.get("model"))
        reading.count(document.get("usage"), "prompt_tokens", "completion_tokens")
        for choice in as_objects(document.get("choices")):
            if not choice.get("index"):
                _read_choice(choice, reading)

    def unfinish(self, data: Json) -> None:
        for choice in as_objects(data.get("choices")):
            choice["finish_reason"] = None

    def write_error_events(
        self, request: Request, body: Json, shape: EventShape, sent: Sequence[Chunk], so_far: Reply
    ) -> list[Chunk]:
        if shape != "in_chunk":
            return super().write_error_events(request, body, shape, sent, so_far)
        choices = _choices(request, "delta", {"content": ""}, None)
        chunk = _envelope(so_far, "chat.completion.chunk") | {"choices": choices} | body
        return [Chunk(sse.event(chunk), settles=True), _DONE]


def _parse_message(turn: Json) -> Message:
    calls = [_parse_call(call) for call in _calls_in(turn)]
    return content.message(turn.get("role"), turn.get("content"), calls, turn.get("tool_call_id"))


def _parse_call(call: Json) -> ToolCall:
    function = as_object(call.get("function") or call.get("custom"))
    arguments = read_arguments(function.get("arguments", function.get("input")))
    return ToolCall(as_text(function.get("name")), arguments, id=as_text(call.get("id")) or None)


def _calls_in(message: Json) -> list[Json]:
    if legacy := message.get("function_call"):
        return [{"function": legacy}]
    return as_objects(message.get("tool_calls"))


def _read_choice(choice: Json, reading: Reading) -> None:
    message = as_object(choice.get("message") or choice.get("delta"))
    said = message.get("content")
    if isinstance(said, list):  # Mistral's, with reasoning
        reading.opaque = True
        said = "".join(as_text(part.get("text")) for part in as_objects(said))
    reading.say(said)
    reading.refuse(message.get("refusal"))
    reading.opaque |= any(map(message.get, _OPAQUE))
    for position, call in enumerate(_calls_in(message)):
        if call.get("custom"):  # its input is free text
            reading.opaque = True
            continue
        function = as_object(call.get("function"))
        index = as_count(call.get("index")) or position
        reading.call(index, function.get("name"), call.get("id"), function.get("arguments"))
    reason = as_text(choice.get("finish_reason"))
    if reason in _FAILURES:
        reading.fail(choice.get("error", reason))
    elif reason:
        reading.end(_FINISHES.get(reason, "stop"))


def _envelope(reply: Reply, kind: str) -> Json:
    return {"id": reply.id, "object": kind, "created": CREATED, "model": reply.model}


def _choices(request: Request, key: str, value: Json, reason: str | None) -> list[Json]:
    wanted = min(max(as_count(request.body.get("n")), 1), _MAX_CHOICES)
    return [
        {"index": index, key: value, "logprobs": None, "finish_reason": reason}
        for index in range(wanted)
    ]


def _deltas(request: Request, reply: Reply) -> Iterator[Json]:
    field = _text_field(reply)
    opening = "" if field == "content" and (reply.parts or not reply.tool_calls) else None
    yield {"role": "assistant", "content": opening, "refusal": None}
    for part in reply.parts:
        yield {field: part}
    for index, call in enumerate(reply.tool_calls[: 1 if _is_legacy(request) else None]):
        yield _carrying(request, [{"index": index} | _write_call(call, "")])
        for piece in pieces(write_arguments(call.arguments)):
            yield _carrying(request, [{"index": index, "function": {"arguments": piece}}])


def _write_call(call: ToolCall, arguments: str) -> Json:
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _is_legacy(request: Request) -> bool:
    return bool(request.body.get("functions")) and not request.body.get("tools")


def _carrying(request: Request, calls: list[Json]) -> Json:
    return {"function_call": calls[0]["function"]} if _is_legacy(request) else {"tool_calls": calls}


def _text_field(reply: Reply) -> str:
    return "refusal" if reply.finish == "refusal" else "content"


def _reason(request: Request, reply: Reply) -> str:
    if reply.finish in _REASONS:
        return _REASONS[reply.finish]
    if not reply.tool_calls:
        return "stop"
    return "function_call" if _is_legacy(request) else "tool_calls"


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
