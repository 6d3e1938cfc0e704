"""What an HTTP request asks of the simulated provider."""

import math
from dataclasses import replace
from urllib.parse import unquote

from pytest_llmfault import _wire
from pytest_llmfault._model.events import RequestTimeouts
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.responses import Response
from pytest_llmfault._model.validation import unknown
from pytest_llmfault._server.connection import MAX_BODY, Incoming, Refusal, too_large
from pytest_llmfault._wire.apis import APIS

# Stands in for our address, whose port may be one that names a provider, as 8000 names vLLM.
_NAMELESS = "llmfault"


def read(incoming: Incoming, host: str, providers: frozenset[str]) -> Request | Response:
    """The request for a reply, or the answer to one that only lists models or counts tokens."""
    path = unquote(incoming.target.partition("?")[0])
    prefix = path.lstrip("/").partition("/")[0]
    named = {_NAMELESS: prefix} if prefix in providers else {}
    outline = incoming.method, _NAMELESS, path, _decoded(incoming)
    if request := _wire.recognize(*outline, _wire.Hosts(named)):
        return replace(request, host=host)
    owner = "anthropic" if "anthropic-version" in incoming.headers else "openai"
    if side := _wire.side_response(*outline, _wire.Hosts(named or {_NAMELESS: owner})):
        return side
    if _wire.may_be_llm(incoming.method, path):
        raise Refusal(400, f"The body must be a JSON object with the model and input for {path}.")
    endings = ", ".join(ending for api in APIS.values() for ending in api.paths)
    raise Refusal(
        404, f"{incoming.method} {path} is not simulated. POST to a path that ends in {endings}."
    )


def timeouts(incoming: Incoming) -> RequestTimeouts:
    """The Python SDKs declare their read timeout. Node's `x-stainless-timeout` is rounded down."""
    try:
        seconds = float(incoming.headers.get("x-stainless-read-timeout", ""))
    except ValueError:
        return RequestTimeouts()
    return RequestTimeouts(read=seconds if 0 < seconds < math.inf else None)


def sdk_retry(incoming: Incoming) -> int:
    count = incoming.headers.get("x-stainless-retry-count", "")
    return int(count) if count.isdecimal() and len(count) < 10 else 0


def _decoded(incoming: Incoming) -> bytes:
    encoding = incoming.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return incoming.body
    # Not at the top: the package brings YAML with it, and few clients compress.
    from pytest_llmfault._cassette import compression, limits

    if encoding not in compression.DECODERS:
        raise Refusal(415, unknown("content encoding", encoding, compression.DECODERS))
    try:
        return compression.decompress(incoming.body, encoding, MAX_BODY)
    except limits.TooLarge:
        raise too_large() from None
    except limits.Unusable as cause:
        raise Refusal(400, f"The request {cause}.") from None
