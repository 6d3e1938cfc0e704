"""Fits a recording to a request that asks for the same reply in another form."""

import base64
import json
import struct
from dataclasses import replace
from typing import Any

from pytest_llmfault import _wire
from pytest_llmfault._cassette.recordings import Recording
from pytest_llmfault._model.markers import stamp_for
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.responses import Response


def response_for(request: Request, recording: Recording) -> Response | None:
    """None if the recording is of a reply so broken that it has no other form."""
    response, exchange = recording.response, recording.exchange
    if exchange.status != 200:
        return response
    if request.stream != recording.request.stream:
        if response.reply is None or response.reply.finish is None:
            return None
        rendered = _wire.render(request, response.reply, stamp_for(0, request, None))
        return replace(rendered, fault=response.fault)
    if request.api == "embeddings" and response.fault is None:
        as_base64 = request.body.get("encoding_format") == "base64"
        if body := _reencoded(exchange.body, as_base64):
            return _wire.adopt(request, 200, exchange.headers, body)
    return response


def _reencoded(body: bytes, as_base64: bool) -> bytes | None:
    """The embeddings in the other encoding, or None if they are best played as recorded."""
    try:
        document = json.loads(body)
        if all(isinstance(item["embedding"], str) == as_base64 for item in document["data"]):
            return None
        for item in document["data"]:
            item["embedding"] = (_pack if as_base64 else _unpack)(item["embedding"])
    except (ValueError, LookupError, TypeError, OverflowError, struct.error):
        return None
    return json.dumps(document).encode()


def _pack(vector: Any) -> Any:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _unpack(text: Any) -> Any:
    return [number for (number,) in struct.iter_unpack("<f", base64.b64decode(text))]
