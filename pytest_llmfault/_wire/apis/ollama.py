"""Ollama's own API: chat, generate and embeddings."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_llmfault._model.messages import Message, Reply, Request
from pytest_llmfault._model.responses import Chunk
from pytest_llmfault._wire import reasoning
from pytest_llmfault._wire.apis import content
from pytest_llmfault._wire.apis.base import Api, ParsedRequest
from pytest_llmfault._wire.apis.chat import parse_message
from pytest_llmfault._wire.apis.embeddings import inputs_of
from pytest_llmfault._wire.apis.messages import tool_input
from pytest_llmfault._wire.documents import (
    Json,
    as_object,
    as_objects,
    as_text,
)
from pytest_llmfault._wire.framing import JsonLines
from pytest_llmfault._wire.reading import Reading
from pytest_llmfault._wire.vectors import vector_for

_CREATED = "2026-01-01T00:00:00Z"
_DURATIONS = dict.fromkeys(
    ("total_duration", "load_duration", "prompt_eval_duration", "eval_duration"), 1_000_000
)
_DIMENSIONS = 768


class _Ollama(Api):
    owner = "ollama"
    flags_refusals = False
    framing = JsonLines()
    keep_alive = b" "  # Its client would take a blank line for JSON.
    corrupt_event = framing.frame(b'{"model":"')

    def is_distinctive(self, body: Json) -> bool:
        """Many applications have an /api/chat of their own. Ollama's clients send one of these."""
        return any(name in body for name in ("stream", "options", "keep_alive", "format", "input"))

    def parse_incomplete(self, path: str, body: Json) -> None:
        """Returns None, since a request without turns is valid: it loads or unloads a model."""


class OllamaChat(_Ollama):
    name = "ollama-chat"
    paths: tuple[str, ...] = ("/api/chat",)
    content_fields: tuple[str, ...] = ("message", "done_reason")

    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        messages = list(self._parse_turns(body))
        if not messages:
            return None
        functions = content.openai_functions(body)
        return ParsedRequest(
            as_text(body.get("model")),
            body.get("stream") is not False,
            messages,
            content.declared(functions, "parameters"),
            schema=as_object(body["format"]) if body.get("format") else None,
        )

    def _parse_turns(self, body: Json) -> Iterator[Message]:
        for turn in as_objects(body.get("messages")):
            # Clients may keep the ids of calls, of results, or of neither, so ids are ignored.
            message = parse_message(turn)
            calls = tuple(replace(call, id=None) for call in message.tool_calls)
            yield replace(message, tool_calls=calls, tool_call_id=None, attachments=_images(turn))

    def reasons(self, request: Request) -> bool:
        return bool(request.body.get("think"))

    def write(self, request: Request, reply: Reply) -> Json:
        said = {"content": reply.text, **self._thought(request, reply), **_calls(reply)}
        return self._line(reply, said) | _ending(reply)

    def write_stream(self, request: Request, reply: Reply) -> list[Chunk]:
        pieces = (
            self._thought(request, reply),
            *({"content": p} for p in reply.parts),
            _calls(reply),
        )
        chunks = [Chunk(self.framing.event(self._line(reply, said))) for said in pieces if said]
        last = self._line(reply, {}) | _ending(reply)
        return [*chunks, Chunk(self.framing.event(last), settles=True)]

    def _thought(self, request: Request, reply: Reply) -> Json:
        return (
            {"thinking": reasoning.TEXT}
            if self.reasons(request) and reasoning.precedes(reply)
            else {}
        )

    def _line(self, reply: Reply, said: Json) -> Json:
        return {"model": reply.model, "created_at": _CREATED, **self._holding(said), "done": False}

    def _holding(self, said: Json) -> Json:
        return {"message": {"role": "assistant", "content": "", **said}}

    def read(self, document: Json, reading: Reading) -> None:
        reading.identify(None, document.get("model"))
        said = as_object(document.get("message")) or document
        reading.say(said.get("content", said.get("response")))
        reading.opaque |= bool(said.get("thinking"))
        for call in as_objects(said.get("tool_calls")):
            function = as_object(call.get("function"))
            reading.call(
                len(reading.calls), function.get("name"), call.get("id"), function.get("arguments")
            )
        if document.get("done"):
            reading.count(document, "prompt_eval_count", "eval_count")
            reading.end("length" if document.get("done_reason") == "length" else "stop")

    def unfinish(self, data: Json) -> None:
        data["done"] = False
        data.pop("done_reason", None)


class OllamaGenerate(OllamaChat):
    name = "ollama-generate"
    paths = ("/api/generate",)
    content_fields = ("response", "done_reason")

    def _parse_turns(self, body: Json) -> Iterator[Message]:
        if prompt := as_text(body.get("prompt")):
            if system := as_text(body.get("system")):
                yield Message("system", system)
            yield Message("user", prompt, attachments=_images(body))

    def _holding(self, said: Json) -> Json:
        thought = {"thinking": said["thinking"]} if "thinking" in said else {}
        return {"response": said.get("content", ""), **thought}


class OllamaEmbed(_Ollama):
    name = "ollama-embed"
    paths = ("/api/embed", "/api/embeddings")  # The second is older, and takes one `prompt`.
    content_fields = ("embeddings", "embedding")
    has_text = False

    def is_distinctive(self, body: Json) -> bool:
        return True

    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        texts = inputs_of(body) if path.endswith("/embed") else [body.get("prompt")]
        if not all(isinstance(text, str) for text in texts):
            return None
        return ParsedRequest(
            as_text(body.get("model")), False, [Message("user", str(t)) for t in texts]
        )

    def write(self, request: Request, reply: Reply) -> Json:
        size = request.body.get("dimensions")
        inputs = request.messages if reply.opaque else ()
        vectors = [vector_for(message.content, size, _DIMENSIONS) for message in inputs]
        if "input" not in request.body:
            return {"embedding": vectors[0] if vectors else []}
        return {
            "model": reply.model,
            "embeddings": vectors,
            "prompt_eval_count": reply.usage.input_tokens,
        }

    def read(self, document: Json, reading: Reading) -> None:
        reading.identify(None, document.get("model"))
        reading.count(document, "prompt_eval_count", "eval_count")
        for field in document.keys() & self.content_fields:
            reading.opaque = bool(document[field])
            reading.end("stop")


def _images(holder: Json) -> tuple[str, ...]:
    images = holder.get("images")
    return tuple(map(content.digest, images)) if isinstance(images, list) else ()


def _calls(reply: Reply) -> Json:
    calls = [
        {
            "id": call.id,
            "function": {"index": index, "name": call.name, "arguments": tool_input(call, reply)},
        }
        for index, call in enumerate(reply.tool_calls)
    ]
    return {"tool_calls": calls} if calls else {}


def _ending(reply: Reply) -> Json:
    return {
        "done": True,
        "done_reason": "length" if reply.finish == "length" else "stop",
        "prompt_eval_count": reply.usage.input_tokens,
        "eval_count": reply.usage.output_tokens,
        **_DURATIONS,
    }
