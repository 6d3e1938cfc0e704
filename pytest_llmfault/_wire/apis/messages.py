"""Anthropic's Messages."""

import re
from collections.abc import Iterator, Sequence

from pytest_llmfault._model.messages import Message, Reply, Request, ToolCall
from pytest_llmfault._model.responses import Chunk
from pytest_llmfault._wire import models, reasoning
from pytest_llmfault._wire.apis import content
from pytest_llmfault._wire.apis.base import Api, EventShape, ParsedRequest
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
from pytest_llmfault._wire.reading import Finish, Reading

_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}
_REASONS = {"length": "max_tokens", "filtered": "refusal", "refusal": "refusal"}
_VERTEX_MODEL = re.compile(r"/publishers/anthropic/models/([^/]+):\w+$")
_NOT_CONTENT = ("tool_use", "tool_result", "thinking", "redacted_thinking")


class Messages(Api):
    name = "messages"
    owner = "anthropic"
    paths: tuple[str, ...] = ("/messages", ":rawPredict", ":streamRawPredict")
    counting_paths: tuple[str, ...] = ("/messages/count_tokens", "/count-tokens:rawPredict")
    reply_prefix = "msg_"
    call_prefix = "toolu_"
    content_fields = ("content", "stop_reason", "stop_sequence", "stop_details")
    keep_alive = SSE.event({"type": "ping"}, "ping")
    corrupt_event = SSE.frame(b'{"type":"', "content_block_delta")

    def serves(self, path: str) -> bool:
        return not path.endswith("awPredict") or _VERTEX_MODEL.search(path) is not None

    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        # Many services have a /messages of their own.
        plausible = "max_tokens" in body or "/v1/messages" in path or "anthropic_version" in body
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
        in_path = _VERTEX_MODEL.search(path)
        return ParsedRequest(
            in_path[1] if in_path else as_text(body.get("model")),
            bool(body.get("stream")),
            messages,
            tools,
            [name for name in tools if choice.get("type") == "any" or choice.get("name") == name],
            choice.get("type") == "none",
            as_object(as_object(output).get("schema")) if output else None,
        )

    def write(self, request: Request, reply: Reply) -> Json:
        blocks = self._thinking(request, reply)
        usage = _usage(reply, thinks=bool(blocks))
        if _has_text(reply):
            blocks.append({"type": "text", "text": reply.text})
        blocks += [_tool_use(call, tool_input(call, reply)) for call in reply.tool_calls]
        return _message(reply, blocks, usage) | _stop(reply)

    def write_stream(self, request: Request, reply: Reply) -> list[Chunk]:
        return [
            Chunk(self.framing.event({"type": name} | data, name), settles=name == "message_delta")
            for name, data in self.events(request, reply)
        ]

    def events(self, request: Request, reply: Reply) -> Iterator[tuple[str, Json]]:
        return _events(reply, self._thinking(request, reply))

    def reasons(self, request: Request) -> bool:
        # Adaptive thinking is skipped for a forced tool.
        switch = as_object(request.body.get("thinking")).get("type")
        return switch in ("enabled", "adaptive") and not request.required_tools

    def _thinking(self, request: Request, reply: Reply) -> list[Json]:
        if not (self.reasons(request) and reasoning.precedes(reply)):
            return []
        text = "" if request.body["thinking"].get("display") == "omitted" else reasoning.TEXT
        is_bound = models.base_name(request.model) in models.CLAUDE_BOUND_THINKING
        binding = [binding_of(request, request.messages)] if is_bound else []
        return [
            {"type": "thinking", "thinking": text, "signature": thinking_signature(text, *binding)}
        ]

    def read(self, document: Json, reading: Reading) -> None:
        reading.identify(document.get("id"), document.get("model"))
        reading.count(document.get("usage"), "input_tokens", "output_tokens")
        reading.say(document.get("content"))  # A mock may hold a bare string.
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
                if index in reading.calls:  # The provider's own tools stream their input too.
                    reading.call(index, None, None, delta.get("partial_json"))
            case "message_delta":
                reading.count(data.get("usage"), "input_tokens", "output_tokens")
                _read_stop(delta, reading)
            case "message_stop":
                reading.ended = True

    def write_error_events(
        self, request: Request, body: Json, shape: EventShape, sent: Sequence[Chunk], so_far: Reply
    ) -> list[Chunk]:
        return [Chunk(SSE.event(body, "error"), settles=True)]

    def allows_open_call(self, request: Request) -> bool:
        return True


def thinking_signature(text: str, *binding: object) -> str:
    """Signs a thinking block. With a `binding`, the signature only gains a suffix."""
    return reasoning.sign(Messages.name, text, *binding)


def binding_of(request: Request, earlier: Sequence[Message]) -> object:
    """What the newest models tie a thinking block to: the tools and the earlier turns."""
    return sorted(request.tools), tuple(earlier)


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


def _message(reply: Reply, blocks: list[Json], usage: Json) -> Json:
    return {
        "id": reply.id,
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": blocks,
        "stop_reason": None,
        "stop_sequence": None,
        "usage": usage,
    }


def _usage(reply: Reply, *, thinks: bool = False) -> Json:
    return {
        "input_tokens": reply.usage.input_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
        "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0},
        "output_tokens": reply.usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": reasoning.tokens_in(reply) if thinks else 0},
        "service_tier": "standard",
    }


def _stop(reply: Reply) -> Json:
    reason = _REASONS.get(reply.finish or "", "tool_use" if reply.tool_calls else "end_turn")
    stop: Json = {"stop_reason": reason, "stop_sequence": None}
    if reply.finish == "refusal":
        stop["stop_details"] = {"type": "refusal", "category": None, "explanation": reply.text}
    return stop


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def tool_input(call: ToolCall, reply: Reply) -> Json:
    """A call's arguments as an object, even if they are broken: the API always sends one."""
    arguments = read_arguments(write_arguments(call.arguments))
    if isinstance(arguments, dict):
        return arguments
    return {} if reply.finish == "length" else {"INVALID_JSON": arguments}


def _events(reply: Reply, thinking: list[Json]) -> Iterator[tuple[str, Json]]:
    blocks: list[tuple[Json, list[Json]]] = []
    for block in thinking:
        deltas = [
            {"type": "thinking_delta", "thinking": p} for p in content.pieces(block["thinking"])
        ]
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
        blocks.append((block | {"thinking": "", "signature": ""}, deltas))
    if _has_text(reply):
        deltas = [{"type": "text_delta", "text": part} for part in reply.parts]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for call in reply.tool_calls:
        arguments = "", *content.pieces(write_arguments(call.arguments))
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in arguments]
        blocks.append((_tool_use(call, {}), deltas))

    yield "message_start", {"message": _message(reply, [], _usage(reply) | {"output_tokens": 0})}
    for index, (block, deltas) in enumerate(blocks):
        yield "content_block_start", {"index": index, "content_block": block}
        if index == 0:
            yield "ping", {}
        for delta in deltas:
            yield "content_block_delta", {"index": index, "delta": delta}
        yield "content_block_stop", {"index": index}
    usage = _usage(reply, thinks=bool(thinking))
    counts = {name: value for name, value in usage.items() if "tokens" in name}
    yield "message_delta", {"delta": _stop(reply), "usage": counts}
    yield "message_stop", {}
