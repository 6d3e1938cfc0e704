"""OpenAI's Embeddings."""

import base64
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_llmfault._model.messages import Message, Reply, Request
from pytest_llmfault._wire.apis.base import Api, ParsedRequest
from pytest_llmfault._wire.documents import Json, as_text, dump
from pytest_llmfault._wire.reading import Reading
from pytest_llmfault._wire.vectors import vector_for

_DIMENSIONS = {"text-embedding-3-large": 3072, "mistral-embed": 1024}
_USUAL_DIMENSIONS = 1536


class Embeddings(Api):
    name = "embeddings"
    owner = "openai"
    paths = ("/embeddings",)
    content_fields = ("data",)
    has_text = False

    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        if not isinstance(body.get("input"), str | list):
            return None
        texts = [as_text(item) or dump(item).decode() for item in inputs_of(body)]
        return ParsedRequest(
            as_text(body.get("model")), False, [Message("user", text) for text in texts]
        )

    def write(self, request: Request, reply: Reply) -> Json:
        tokens = reply.usage.input_tokens
        inputs = request.messages if reply.opaque else ()
        data = [
            {"object": "embedding", "index": index, "embedding": _embed(request, message.content)}
            for index, message in enumerate(inputs)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": reply.model, "usage": usage}

    def read(self, document: Json, reading: Reading) -> None:
        reading.identify(None, document.get("model"))
        reading.count(document.get("usage"), "prompt_tokens", "completion_tokens")
        if "data" in document:
            reading.opaque = bool(document["data"])
            reading.end("stop")


def inputs_of(body: Mapping[str, Any]) -> list[Any]:
    """`input` is one text, one list of token ids, or a list of either."""
    given = body.get("input")
    is_batch = isinstance(given, list) and not (given and isinstance(given[0], int))
    return given if isinstance(given, list) and is_batch else [given]


def _embed(request: Request, text: str) -> list[float] | str:
    vector = vector_for(
        text, request.body.get("dimensions"), _DIMENSIONS.get(request.model, _USUAL_DIMENSIONS)
    )
    if request.body.get("encoding_format") == "base64":
        return pack_vector(vector)
    return vector


def pack_vector(vector: Sequence[float]) -> str:
    """A vector as the APIs pack it: 32-bit floats, little-endian."""
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
