"""Bedrock's Converse, and its InvokeModel for Claude."""

import base64
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from pytest_llmfault._model.messages import Message, Reply, Request, ToolCall
from pytest_llmfault._model.responses import Chunk
from pytest_llmfault._wire import reasoning
from pytest_llmfault._wire.apis import content
from pytest_llmfault._wire.apis.base import Api, EventShape, ParsedRequest
from pytest_llmfault._wire.apis.messages import Messages, thinking_signature, tool_input
from pytest_llmfault._wire.documents import (
    Json,
    as_count,
    as_object,
    as_objects,
    as_text,
    dump,
    load,
    read_arguments,
    write_arguments,
)
from pytest_llmfault._wire.framing import AwsChunks, AwsFrames
from pytest_llmfault._wire.reading import Finish, Reading

_FRAMES = AwsFrames()
_MODEL = re.compile(r"/model/(.+)/[^/]+$")  # An ARN has slashes of its own.
_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "content_filtered": "filtered",
    "guardrail_intervened": "refusal",
}
_REASONS = {
    "length": "max_tokens",
    "filtered": "content_filtered",
    "refusal": "guardrail_intervened",
}
_FAULTS = {"malformed_tool_use": "bad_tool_arguments", "malformed_model_output": "empty_reply"}
_OWN_TOOL = "server_tool_use"
_NOT_CONTENT = ("toolUse", "toolResult", "reasoningContent", "cachePoint")


class _Bedrock(Api):
    owner = "bedrock"
    # Clients ignore an event whose type they do not know.
    keep_alive = _FRAMES.frame(b"{}", "keepAlive")
    corrupt_event = keep_alive.replace(b"{}", b'{"')  # Its checksum no longer fits.

    def serves(self, path: str) -> bool:
        return _MODEL.search(path) is not None

    def write_error_events(
        self, request: Request, body: Json, shape: EventShape, sent: Sequence[Chunk], so_far: Reply
    ) -> list[Chunk]:
        return [Chunk(_FRAMES.exception("serviceUnavailableException", body), settles=True)]


class InvokeClaude(_Bedrock, Messages):
    """The body is that of Messages, with the model and the choice of a stream in the path."""

    name = "invoke"
    paths = ("/invoke", "/invoke-with-response-stream")
    counting_paths = ()
    reply_prefix = "msg_bdrk_"
    call_prefix = "toolu_bdrk_"
    framing = AwsChunks()

    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        model = _model_in(path)
        is_claude = "anthropic" in model or "anthropic_version" in body
        parsed = super().parse(path, {"max_tokens": 0} | body) if is_claude else None
        return parsed and parsed._replace(model=model, stream=path.endswith("stream"))

    def parse_incomplete(self, path: str, body: Json) -> None:
        """Returns None, since other models are invoked at this path with bodies of their own."""

    def write_headers(self, reply: Reply) -> tuple[tuple[str, str], ...]:
        return (
            ("x-amzn-bedrock-input-token-count", str(reply.usage.input_tokens)),
            ("x-amzn-bedrock-output-token-count", str(reply.usage.output_tokens)),
        )

    def events(self, request: Request, reply: Reply) -> Iterator[tuple[str, Json]]:
        metrics = {
            "inputTokenCount": reply.usage.input_tokens,
            "outputTokenCount": reply.usage.output_tokens,
            "invocationLatency": 0,
            "firstByteLatency": 0,
        }
        for name, data in super().events(request, reply):
            if name == "message_stop":
                yield name, {"amazon-bedrock-invocationMetrics": metrics}
            elif name != "ping":
                yield name, data


class Converse(_Bedrock):
    name = "converse"
    paths = ("/converse", "/converse-stream")
    counting_paths = ("/count-tokens",)
    call_prefix = "tooluse_"
    content_fields = ("output", "stopReason")
    names_model = False
    framing = _FRAMES

    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        if path.endswith(self.counting_paths):
            return self._parse_counted(path, as_object(body.get("input")))
        system = [block for block in as_objects(body.get("system")) if "cachePoint" not in block]
        messages = [content.message("system", system)] if system else []
        for turn in as_objects(body.get("messages")):
            messages.extend(_parse_turn(turn))
        config = as_object(body.get("toolConfig"))
        specs = [as_object(tool.get("toolSpec")) for tool in as_objects(config.get("tools"))]
        tools = {
            name: as_object(schema.get("json"))
            for name, schema in content.declared(specs, "inputSchema").items()
        }
        choice = as_object(config.get("toolChoice"))
        named = as_object(choice.get("tool")).get("name")
        return ParsedRequest(
            _model_in(path),
            path.endswith("stream"),
            messages,
            tools,
            [name for name in tools if "any" in choice or name == named],
            schema=_schema(as_object(as_object(body.get("outputConfig")).get("textFormat"))),
        )

    def _parse_counted(self, path: str, given: Json) -> ParsedRequest | None:
        if "converse" in given:
            return self.parse(
                path.replace("/count-tokens", "/converse"), as_object(given["converse"])
            )
        with suppress(ValueError):
            native = base64.b64decode(as_text(as_object(given.get("invokeModel")).get("body")))
            return InvokeClaude().parse(path, as_object(load(native)))
        return None

    def reasons(self, request: Request) -> bool:
        own = as_object(request.body.get("additionalModelRequestFields"))
        switch = as_object(
            own.get("thinking") or own.get("reasoning_config") or own.get("reasoningConfig")
        )
        return switch.get("type") in ("enabled", "adaptive") and not request.required_tools

    def write(self, request: Request, reply: Reply) -> Json:
        blocks: list[Json] = [
            {"reasoningContent": {"reasoningText": thought}}
            for thought in self._thoughts(request, reply)
        ]
        if reply.text:
            blocks.append({"text": reply.text})
        blocks += [
            {"toolUse": _tool_use(call) | {"input": tool_input(call, reply)}}
            for call in reply.tool_calls
        ]
        said = {"message": {"role": "assistant", "content": blocks}}
        return {"output": said, "stopReason": _reason(reply), **_metadata(reply)}

    def write_stream(self, request: Request, reply: Reply) -> list[Chunk]:
        # Each block is its opening, which only a tool call has, and its deltas.
        blocks: list[tuple[Json | None, list[Json]]] = [
            (None, [{"reasoningContent": {field: value}} for field, value in thought.items()])
            for thought in self._thoughts(request, reply)
        ]
        if reply.parts:
            blocks.append((None, [{"text": part} for part in reply.parts]))
        for call in reply.tool_calls:
            pieces = content.pieces(write_arguments(call.arguments))
            blocks.append(
                ({"toolUse": _tool_use(call)}, [{"toolUse": {"input": p}} for p in pieces])
            )
        events: list[tuple[str, Json]] = [("messageStart", {"role": "assistant"})]
        for index, (start, deltas) in enumerate(blocks):
            where = {"contentBlockIndex": index}
            if start:
                events.append(("contentBlockStart", where | {"start": start}))
            events += [("contentBlockDelta", where | {"delta": delta}) for delta in deltas]
            events.append(("contentBlockStop", where))
        events += [("messageStop", {"stopReason": _reason(reply)}), ("metadata", _metadata(reply))]
        return [
            Chunk(_FRAMES.event(data, name), settles=name == "messageStop") for name, data in events
        ]

    def _thoughts(self, request: Request, reply: Reply) -> list[Json]:
        if not (self.reasons(request) and reasoning.precedes(reply)):
            return []
        return [{"text": reasoning.TEXT, "signature": thinking_signature(reasoning.TEXT)}]

    def read(self, document: Json, reading: Reading) -> None:
        said = as_object(as_object(document.get("output")).get("message"))
        for index, block in enumerate(as_objects(said.get("content"))):
            _read_block(index, block, reading)
        reading.count(document.get("usage"), "inputTokens", "outputTokens")
        if reason := as_text(document.get("stopReason")):
            reading.end(_FINISHES.get(reason, "stop"))
            reading.kind = _FAULTS.get(reason)

    def read_event(self, name: str, data: Json, reading: Reading) -> None:
        if block := as_object(data.get("start") or data.get("delta")):
            _read_block(as_count(data.get("contentBlockIndex")), block, reading)
        self.read(data, reading)

    def allows_open_call(self, request: Request) -> bool:
        return True

    def write_token_count(self, tokens: int) -> Json:
        return {"inputTokens": tokens}


def _model_in(path: str) -> str:
    match = _MODEL.search(path)
    return match[1] if match else ""


def _schema(format: Json) -> Json | None:
    schema = as_object(as_object(format.get("structure")).get("jsonSchema")).get("schema")
    return as_object(load(as_text(schema))) if format else None


def _parse_turn(turn: Json) -> Iterator[Message]:
    blocks, calls = as_objects(turn.get("content")), []
    # A tool that Bedrock runs itself has its call and its result in the assistant's turn.
    for block in blocks:
        result, use = as_object(block.get("toolResult")), as_object(block.get("toolUse"))
        if result and turn.get("role") != "assistant":
            parts = [
                dump(part["json"]).decode() if "json" in part else part
                for part in as_objects(result.get("content"))
            ]
            yield content.message("tool", parts, (), result.get("toolUseId"))
        elif use and use.get("type") != _OWN_TOOL:
            name, id = as_text(use.get("name")), as_text(use.get("toolUseId")) or None
            calls.append(ToolCall(name, read_arguments(use.get("input")), id=id))
    rest = [block for block in blocks if not any(kind in block for kind in _NOT_CONTENT)]
    if rest or calls:
        yield content.message(turn.get("role"), rest, calls)


def _read_block(index: int, block: Json, reading: Reading) -> None:
    use = as_object(block.get("toolUse"))
    is_own_tool = use.get("type") == _OWN_TOOL
    if (use.get("name") and not is_own_tool) or (use and index in reading.calls):
        reading.call(index, use.get("name"), use.get("toolUseId"), use.get("input") or None)
    elif "text" in block:
        reading.say(block["text"])
    else:
        for part in as_objects(as_object(block.get("citationsContent")).get("content")):
            reading.say(part.get("text"))
        reading.opaque = True


def _tool_use(call: ToolCall) -> Json:
    return {"toolUseId": call.id, "name": call.name}


def _reason(reply: Reply) -> str:
    return _REASONS.get(reply.finish or "", "tool_use" if reply.tool_calls else "end_turn")


def _metadata(reply: Reply) -> Json:
    given, made = reply.usage.input_tokens, reply.usage.output_tokens
    usage = {"inputTokens": given, "outputTokens": made, "totalTokens": given + made}
    return {"usage": usage, "metrics": {"latencyMs": 0}}
