"""OpenAI's Embeddings."""

import base64
import hashlib
import math
import struct
from array import array

from pytest_llmfault._model.messages import Message, Reply, Request
from pytest_llmfault._wire.apis.base import Api, Asked
from pytest_llmfault._wire.documents import Json, as_count, as_text, dump
from pytest_llmfault._wire.reading import Reading

_DIMENSIONS = {"text-embedding-3-large": 3072, "mistral-embed": 1024}
_USUAL_DIMENSIONS = 1536
_MAX_DIMENSIONS = 16384


class Embeddings(Api):
    name = "embeddings"
    owner = "openai"
    paths = ("/embeddings",)
    content_fields = ("data",)
    only_edits = ("empty_reply", "model_drift")

    def parse(self, path: str, body: Json) -> Asked | None:
        given = body.get("input")
        if not isinstance(given, str | list):
            return None
        # One text, one list of token ids, or a list of either.
        is_one = isinstance(given, str) or (given and isinstance(given[0], int))
        texts = [as_text(each) or dump(each).decode() for each in ([given] if is_one else given)]
        return Asked(as_text(body.get("model")), False, [Message("user", text) for text in texts])

    def write(self, request: Request, reply: Reply) -> Json:
        tokens = reply.usage.input_tokens
        data = [
            {"object": "embedding", "index": index, "embedding": _embed(request, message.content)}
            for index, message in enumerate(request.messages if reply.opaque else ())
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": reply.model, "usage": usage}

    def read(self, document: Json, reading: Reading) -> None:
        reading.identify(None, document.get("model"))
        reading.count(document.get("usage"), "prompt_tokens", "completion_tokens")
        if "data" in document:
            reading.opaque = bool(document["data"])
            reading.end("stop")


def _embed(request: Request, text: str) -> list[float] | str:
    """A unit vector that depends on the text alone."""
    asked = min(as_count(request.body.get("dimensions")), _MAX_DIMENSIONS)
    size = asked if asked > 0 else _DIMENSIONS.get(request.model, _USUAL_DIMENSIONS)
    noise = [byte - 127.5 for byte in hashlib.shake_128(ascii(text).encode()).digest(size)]
    length = math.hypot(*noise)
    vector = array("f", [value / length for value in noise])
    if request.body.get("encoding_format") == "base64":
        return base64.b64encode(struct.pack(f"<{size}f", *vector)).decode()
    return vector.tolist()
