"""Anthropic's Messages."""

from collections.abc import Iterator, Sequence

from pytest_llmfault._model.messages import Message, Reply, Request, ToolCall
from pytest_llmfault._model.responses import Chunk
from pytest_llmfault._wire import sse
from pytest_llmfault._wire.apis import content
from pytest_llmfault._wire.apis.base import Api, Asked, EventShape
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

_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}
_REASONS = {"length": "max_tokens", "filtered": "refusal", "refusal": "refusal"}
_NOT_CONTENT = ("tool_use", "tool_result", "thinking", "redacted_thinking")


class Messages(Api):
    name = "messages"
    owner = "anthropic"
    paths = ("/messages",)
    counting_paths = ("/messages/count_tokens",)
    reply_prefix = "msg_"
    call_prefix = "toolu_"
    content_fields = ("content", "stop_reason", "stop_sequence", "stop_details")
    keep_alive = sse.event({"type": "ping"}, "ping")
    corrupt_event = b'event: content_block_delta\ndata: {"type":"\n\n'

    def parse(self, path: str, body: Json) -> Asked | None:
        # Many services have a /messages of their own.
        plausible = "max_tokens" in body or "/v1/messages" in path
        if not plausible or not isinstance(body.get("messages"), list):
            return None
        messages = [content.message("system", body["system"])] if body.get("system") else []
        for turn in as_objects(body["messages"]):
            messages.extend(_parse_turn(turn))
        # A tool without a schema is one of Anthropic's own.
        own = [tool for tool in as_objects(body.get("tools")) if "input_schema" in tool]
        tools = content.declared(own, "input_schema")
        choice = as_object(body.get("tool_choice"))
        output = as_object(body.get("output_config")).get("format") or body.get("output_format")
        return Asked(
            as_text(body.get("model")),
            bool(body.get("stream")),
            messages,
            tools,
            [name for name in tools if choice.get("type") == "any" or choice.get("name") == name],
            choice.get("type") == "none",
            as_object(as_object(output).get("schema")) if output else None,
        )

    def write(self, request: Request, reply: Reply) -> Json:
        blocks: list[Json] = [{"type": "text", "text": reply.text}] if _has_text(reply) else []
        blocks += [_tool_use(call, _input(call, reply)) for call in reply.tool_calls]
        return _message(reply, blocks, reply.usage.output_tokens) | _stop(reply)

    def write_stream(self, request: Request, reply: Reply) -> list[Chunk]:
        return [
            Chunk(sse.event({"type": name} | data, name), settles=name == "message_delta")
            for name, data in _events(reply)
        ]

    def read(self, document: Json, reading: Reading) -> None:
        reading.identify(document.get("id"), document.get("model"))
        reading.count(document.get("usage"), "input_tokens", "output_tokens")
        reading.say(document.get("content"))  # a mock may hold a bare string
        for index, block in enumerate(as_objects(document.get("content"))):
            _read_block(index, block, reading)
        _read_stop(document, reading)

    def read_event(self, name: str, data: Json, reading: Reading) -> None:
        index, delta = as_count(data.get("index")), as_object(data.get("delta"))
        match data.get("type", name):
            case "message_start":
                message = as_object(data.get("message"))
                self.read(message | {"stop_reason": None}, reading)
            case "content_block_start":
                _read_block(index, as_object(data.get("content_block")), reading)
            case "content_block_delta":
                reading.say(delta.get("text"))
                if index in reading.calls:  # and not a tool that the provider runs itself
                    reading.call(index, None, None, delta.get("partial_json"))
            case "message_delta":
                reading.count(data.get("usage"), "input_tokens", "output_tokens")
                _read_stop(delta, reading)
            case "message_stop":
                reading.ended = True

    def write_error_events(
        self, request: Request, body: Json, shape: EventShape, sent: Sequence[Chunk], so_far: Reply
    ) -> list[Chunk]:
        return [Chunk(sse.event(body, "error"), settles=True)]

    def allows_open_call(self, request: Request) -> bool:
        return True


def _parse_turn(turn: Json) -> Iterator[Message]:
    if not isinstance(turn.get("content"), list):
        yield content.message(turn.get("role"), turn.get("content"))
        return
    blocks, calls = as_objects(turn["content"]), []
    for block in blocks:
        if block.get("type") == "tool_result":
            yield content.message("tool", block.get("content"), (), block.get("tool_use_id"))
        elif block.get("type") == "tool_use":
            name, id = as_text(block.get("name")), as_text(block.get("id")) or None
            calls.append(ToolCall(name, read_arguments(block.get("input")), id=id))
    rest = [block for block in blocks if block.get("type") not in _NOT_CONTENT]
    if rest or calls:
        yield content.message(turn.get("role"), rest, calls)


def _read_block(index: int, block: Json, reading: Reading) -> None:
    if block.get("type") == "tool_use":
        reading.call(index, block.get("name"), block.get("id"), block.get("input") or None)
    elif "text" in block:
        reading.say(block["text"])
    else:
        reading.opaque = True


def _read_stop(holder: Json, reading: Reading) -> None:
    if reason := as_text(holder.get("stop_reason")):
        reading.end(_FINISHES.get(reason, "stop"))
        reading.opaque |= reason in ("pause_turn", "compaction")
        if reason == "schema_enforcement_failed":
            reading.kind = "schema_violation"


def _has_text(reply: Reply) -> bool:
    return bool(reply.text) and reply.finish != "refusal"


def _message(reply: Reply, blocks: list[Json], output_tokens: int) -> Json:
    return {
        "id": reply.id,
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": blocks,
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": reply.usage.input_tokens, "output_tokens": output_tokens},
    }


def _stop(reply: Reply) -> Json:
    reason = _REASONS.get(reply.finish or "", "tool_use" if reply.tool_calls else "end_turn")
    stop: Json = {"stop_reason": reason, "stop_sequence": None}
    if reply.finish == "refusal":
        stop["stop_details"] = {"type": "refusal", "category": None, "explanation": reply.text}
    return stop


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _input(call: ToolCall, reply: Reply) -> Json:
    """The API promises an object here, so code that relies on one is right."""
    arguments = read_arguments(write_arguments(call.arguments))
    if isinstance(arguments, dict):
        return arguments
    return {} if reply.finish == "length" else {"INVALID_JSON": arguments}


def _events(reply: Reply) -> Iterator[tuple[str, Json]]:
    blocks: list[tuple[Json, list[Json]]] = []
    if _has_text(reply):
        deltas = [{"type": "text_delta", "text": part} for part in reply.parts]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for call in reply.tool_calls:
        arguments = pieces(write_arguments(call.arguments))
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in arguments]
        blocks.append((_tool_use(call, {}), deltas))

    yield "message_start", {"message": _message(reply, [], 0)}
    for index, (block, deltas) in enumerate(blocks):
        yield "content_block_start", {"index": index, "content_block": block}
        for delta in deltas:
            yield "content_block_delta", {"index": index, "delta": delta}
        yield "content_block_stop", {"index": index}
    usage = {"output_tokens": reply.usage.output_tokens}
    yield "message_delta", {"delta": _stop(reply), "usage": usage}
    yield "message_stop", {}
