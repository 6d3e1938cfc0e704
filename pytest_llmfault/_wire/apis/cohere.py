"""Cohere's own API: chat in both its versions, embeddings and reranking."""

from collections.abc import Iterator, Sequence

from pytest_llmfault._model.messages import Message, Reply, Request, ToolCall
from pytest_llmfault._model.responses import Chunk
from pytest_llmfault._wire import reasoning
from pytest_llmfault._wire.apis import content
from pytest_llmfault._wire.apis.base import Api, EventShape, ParsedRequest
from pytest_llmfault._wire.apis.chat import parse_message, write_call
from pytest_llmfault._wire.apis.embeddings import pack_vector
from pytest_llmfault._wire.apis.messages import tool_input
from pytest_llmfault._wire.documents import (
    Json,
    as_count,
    as_object,
    as_objects,
    as_text,
    dump,
    write_arguments,
)
from pytest_llmfault._wire.framing import SSE, JsonLines
from pytest_llmfault._wire.reading import Finish, Reading
from pytest_llmfault._wire.vectors import vector_for

_DONE = Chunk(SSE.frame(b"[DONE]"))
_FINISHES: dict[str, Finish] = {
    "MAX_TOKENS": "length",
    "ERROR_LIMIT": "length",
    "ERROR_TOXIC": "filtered",
}
_FAILURES = ("ERROR", "TIMEOUT")
_V1_ROLES = {"CHATBOT": "assistant", "SYSTEM": "system"}
_V1_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_DIMENSIONS = {"embed-v4.0": 1536}
_USUAL_DIMENSIONS = 1024


class _Cohere(Api):
    owner = "cohere"
    names_model = False
    flags_refusals = False


class CohereChat(_Cohere):
    name = "cohere-chat"
    paths = ("/v2/chat",)
    content_fields = ("message", "finish_reason")
    corrupt_event = SSE.frame(b'{"type":"', "content-delta")

    def is_distinctive(self, body: Json) -> bool:
        return "stream" in body  # Cohere's SDKs always send this field.

    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        if not isinstance(body.get("messages"), list):
            return None
        functions = content.openai_functions(body)
        tools = content.declared(functions, "parameters")
        return ParsedRequest(
            as_text(body.get("model")),
            bool(body.get("stream")),
            [parse_message(_plain_turn(turn)) for turn in as_objects(body["messages"])],
            tools,
            list(tools) if body.get("tool_choice") == "REQUIRED" else (),
            body.get("tool_choice") == "NONE",
            _schema(body),
        )

    def reasons(self, request: Request) -> bool:
        return as_object(request.body.get("thinking")).get("type") == "enabled"

    def write(self, request: Request, reply: Reply) -> Json:
        message: Json = {"role": "assistant"}
        if blocks := self._blocks(request, reply):
            message["content"] = [{"type": kind, kind: "".join(parts)} for kind, parts in blocks]
        if reply.tool_calls:
            message["tool_calls"] = [
                write_call(call, write_arguments(call.arguments)) for call in reply.tool_calls
            ]
        return {"id": reply.id, "message": message, **self._ending(request, reply)}

    def write_stream(self, request: Request, reply: Reply) -> list[Chunk]:
        opening = {
            "role": "assistant",
            "content": [],
            "tool_plan": "",
            "tool_calls": [],
            "citations": [],
        }
        chunks = [_event("message-start", id=reply.id, delta={"message": opening})]
        for index, (kind, parts) in enumerate(self._blocks(request, reply)):
            chunks += _spread(
                "content", index, {"type": kind, kind: ""}, [{kind: p} for p in parts]
            )
        for index, call in enumerate(reply.tool_calls):
            pieces = content.pieces(write_arguments(call.arguments))
            deltas = [{"function": {"arguments": piece}} for piece in pieces]
            chunks += _spread("tool-call", index, write_call(call, ""), deltas)
        return [*chunks, _event("message-end", delta=self._ending(request, reply)), _DONE]

    def _blocks(self, request: Request, reply: Reply) -> list[tuple[str, Sequence[str]]]:
        blocks: list[tuple[str, Sequence[str]]] = []
        if self.reasons(request) and reasoning.precedes(reply):
            blocks.append(("thinking", [reasoning.TEXT]))
        if reply.parts:
            blocks.append(("text", reply.parts))
        return blocks

    def _ending(self, request: Request, reply: Reply) -> Json:
        usage = _usage(reply)
        if self.reasons(request):
            usage["tokens"]["reasoning_tokens"] = reasoning.tokens_in(reply)
        reason = "TOOL_CALL" if reply.tool_calls and reply.finish == "stop" else _reason(reply)
        return {"finish_reason": reason, "usage": usage}

    def read(self, document: Json, reading: Reading) -> None:
        reading.identify(document.get("id"), None)
        message = as_object(document.get("message"))
        for block in _one_or_many(message.get("content")):
            reading.say(block.get("text"))
            reading.opaque |= "thinking" in block
        for position, call in enumerate(_one_or_many(message.get("tool_calls"))):
            function, index = as_object(call.get("function")), as_count(document.get("index"))
            arguments = function.get("arguments")
            # A call without arguments is recorded with "null".
            arguments = None if arguments == "null" else arguments
            reading.call(index or position, function.get("name"), call.get("id"), arguments)
        _read_ending(document, document.get("usage"), reading)

    def read_event(self, name: str, data: Json, reading: Reading) -> None:
        self.read(data | as_object(data.get("delta")), reading)

    def write_error_events(
        self, request: Request, body: Json, shape: EventShape, sent: Sequence[Chunk], so_far: Reply
    ) -> list[Chunk]:
        ending = {"finish_reason": "ERROR", "error": body["message"]}
        return [_event("message-end", delta=ending), _DONE]


class CohereChatV1(_Cohere):
    name = "cohere-chat-v1"
    paths = ("/v1/chat",)
    content_fields = ("text", "tool_calls", "finish_reason")
    framing = JsonLines("application/stream+json")
    keep_alive = b"\n"
    corrupt_event = framing.frame(b'{"is_finished":')

    def is_distinctive(self, body: Json) -> bool:
        return "stream" in body

    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        if not isinstance(body.get("message"), str):
            return None
        turns = [
            {"role": "SYSTEM", "message": body.get("preamble")},
            *as_objects(body.get("chat_history")),
            body,
        ]
        tools = content.declared(as_objects(body.get("tools")), "parameter_definitions")
        return ParsedRequest(
            as_text(body.get("model")),
            bool(body.get("stream")),
            [message for turn in turns for message in _parse_v1_turn(turn)],
            {name: _v1_schema(parameters) for name, parameters in tools.items()},
            schema=_schema(body),
        )

    def parse_incomplete(self, path: str, body: Json) -> None:
        """Returns None, since we know of no request that this version refuses."""

    def write(self, request: Request, reply: Reply) -> Json:
        calls = [{"name": c.name, "parameters": tool_input(c, reply)} for c in reply.tool_calls]
        return {
            "response_id": reply.id,
            "generation_id": reply.id,
            "text": reply.text,
            **({"tool_calls": calls} if calls else {}),
            "finish_reason": _reason(reply),
            "meta": _usage(reply),
        }

    def write_stream(self, request: Request, reply: Reply) -> list[Chunk]:
        whole = self.write(request, reply)
        chunks = [self._line("stream-start", generation_id=reply.id)]
        chunks += [self._line("text-generation", text=part) for part in reply.parts]
        if reply.tool_calls:
            chunks.append(self._line("tool-calls-generation", tool_calls=whole["tool_calls"]))
        return [*chunks, self._line("stream-end", response=whole, finish_reason=_reason(reply))]

    def _line(self, kind: str, **fields: object) -> Chunk:
        is_last = kind == "stream-end"
        return Chunk(
            self.framing.event({"is_finished": is_last, "event_type": kind, **fields}),
            settles=is_last,
        )

    def read(self, document: Json, reading: Reading) -> None:
        whole = as_object(document.get("response")) or document
        reading.identify(whole.get("response_id"), None)
        if document.get("event_type") in (None, "text-generation"):
            reading.say(document.get("text"))
        for call in as_objects(document.get("tool_calls")):
            reading.call(len(reading.calls), call.get("name"), None, call.get("parameters"))
        _read_ending(document, whole.get("meta"), reading)

    def write_error_events(
        self, request: Request, body: Json, shape: EventShape, sent: Sequence[Chunk], so_far: Reply
    ) -> list[Chunk]:
        return [self._line("stream-end", response={"text": so_far.text}, finish_reason="ERROR")]


class CohereEmbed(_Cohere):
    name = "cohere-embed"
    paths = ("/v1/embed", "/v2/embed")
    content_fields = ("embeddings",)
    has_text = False

    def is_distinctive(self, body: Json) -> bool:
        return "input_type" in body

    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        given = body.get("texts") or body.get("inputs") or body.get("images")
        if not isinstance(given, list):
            return None
        messages = [content.message("user", as_object(item).get("content", item)) for item in given]
        return ParsedRequest(as_text(body.get("model")), False, messages)

    def write(self, request: Request, reply: Reply) -> Json:
        texts = [message.content for message in request.messages if reply.opaque]
        sizes = (
            request.body.get("output_dimension"),
            _DIMENSIONS.get(request.model, _USUAL_DIMENSIONS),
        )
        vectors = [vector_for(text, *sizes) for text in texts]
        document = {"id": reply.id, "texts": texts, "meta": _usage(reply)}
        kinds = request.body.get("embedding_types")
        if not kinds and "/v1/" in request.path:
            return document | {"embeddings": vectors, "response_type": "embeddings_floats"}
        kinds = [as_text(kind) for kind in kinds] if isinstance(kinds, list) else ["float"]
        by_type = {kind: [_quantized(vector, kind) for vector in vectors] for kind in kinds}
        return document | {"embeddings": by_type, "response_type": "embeddings_by_type"}

    def read(self, document: Json, reading: Reading) -> None:
        reading.count(as_object(document.get("meta")).get("billed_units"), "input_tokens", "")
        for field in document.keys() & self.content_fields:
            found = document[field]
            reading.opaque = any(found.values()) if isinstance(found, dict) else bool(found)
            reading.end("stop")


class CohereRerank(CohereEmbed):
    name = "cohere-rerank"
    paths = ("/v1/rerank", "/v2/rerank")
    content_fields = ("results",)

    def is_distinctive(self, body: Json) -> bool:
        return False  # Many services rerank at this path, each with replies of its own.

    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        if not isinstance(body.get("documents"), list):
            return None
        texts = [
            as_text(item) or dump(item).decode() for item in (body.get("query"), *body["documents"])
        ]
        return ParsedRequest(as_text(body.get("model")), False, [Message("user", t) for t in texts])

    def write(self, request: Request, reply: Reply) -> Json:
        """The documents keep their order."""
        documents = request.messages[1:] if reply.opaque else ()
        ranked = documents[: as_count(request.body.get("top_n")) or None]
        results: list[Json] = []
        for index, document in enumerate(ranked):
            result: Json = {"index": index, "relevance_score": 1 / (index + 1)}
            if request.body.get("return_documents"):
                result["document"] = {"text": document.content}
            results.append(result)
        return {"id": reply.id, "results": results, "meta": {"billed_units": {"search_units": 1}}}


def _one_or_many(value: object) -> list[Json]:
    """The objects in a field, which is a list in a plain reply and one object in an event."""
    return [value] if isinstance(value, dict) else as_objects(value)


def _plain_turn(turn: Json) -> Json:
    """The turn without its thinking, and with a tool's documents as text."""
    if not isinstance(turn.get("content"), list):
        return turn
    parts = [part for part in as_objects(turn["content"]) if "thinking" not in part]
    return turn | {
        "content": [
            dump(part["document"]).decode() if "document" in part else part for part in parts
        ]
    }


def _parse_v1_turn(turn: Json) -> Iterator[Message]:
    calls = tuple(
        ToolCall(as_text(call.get("name")), as_object(call.get("parameters")))
        for call in as_objects(turn.get("tool_calls"))
    )
    if turn.get("message") or calls:
        yield content.message(
            _V1_ROLES.get(as_text(turn.get("role")).upper()), turn.get("message"), calls
        )
    for result in as_objects(turn.get("tool_results")):
        yield Message("tool", dump(result.get("outputs")).decode())


def _v1_schema(parameters: Json) -> Json:
    """The first version names each parameter's type as Python does, as in "List[str]"."""
    kinds = {
        name: as_text(as_object(definition).get("type")).lower().partition("[")[0]
        for name, definition in parameters.items()
    }
    return {
        "properties": {
            name: {"type": _V1_TYPES.get(kind, "string")} for name, kind in kinds.items()
        },
        "required": [
            name for name, definition in parameters.items() if as_object(definition).get("required")
        ],
    }


def _schema(body: Json) -> Json | None:
    format = as_object(body.get("response_format"))
    is_json = format.get("type") == "json_object"
    return as_object(format.get("json_schema") or format.get("schema")) if is_json else None


def _event(name: str, **fields: object) -> Chunk:
    return Chunk(SSE.event({"type": name, **fields}, name), settles=name == "message-end")


def _spread(what: str, index: int, start: Json, deltas: Sequence[Json]) -> list[Chunk]:
    """The events of one block of content, or of one tool call."""
    field = "content" if what == "content" else "tool_calls"
    steps = [("start", start), *(("delta", delta) for delta in deltas)]
    chunks = [
        _event(f"{what}-{step}", index=index, delta={"message": {field: value}})
        for step, value in steps
    ]
    return [*chunks, _event(f"{what}-end", index=index)]


def _read_ending(document: Json, usage: object, reading: Reading) -> None:
    reading.count(as_object(usage).get("tokens"), "input_tokens", "output_tokens")
    reason = as_text(document.get("finish_reason"))
    if reason in _FAILURES:
        reading.fail(document.get("error") or reason)
    elif reason:
        reading.end(_FINISHES.get(reason, "stop"))


def _reason(reply: Reply) -> str:
    return "MAX_TOKENS" if reply.finish == "length" else "COMPLETE"


def _usage(reply: Reply) -> Json:
    counts = {"input_tokens": reply.usage.input_tokens, "output_tokens": reply.usage.output_tokens}
    return {"billed_units": counts, "tokens": dict(counts)}


def _quantized(vector: list[float], kind: str) -> object:
    if kind == "base64":
        return pack_vector(vector)
    if kind == "float":
        return vector
    if kind.endswith("binary"):  # Each value is one bit, its sign.
        bits = "".join("1" if value > 0 else "0" for value in vector)
        values = [int(bits[start : start + 8], 2) for start in range(0, len(bits), 8)]
    else:  # The largest value fills a byte.
        largest = max(map(abs, vector))
        values = [round(127 * value / largest) + 128 for value in vector]
    return values if kind.startswith("u") else [value - 128 for value in values]
