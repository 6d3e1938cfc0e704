"""What an HTTP request asks of the simulated provider."""

import math
from dataclasses import replace
from urllib.parse import unquote

from pytest_llmfault import _wire
from pytest_llmfault._model.events import RequestTimeouts
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.responses import Response
from pytest_llmfault._model.validation import unknown
from pytest_llmfault._provider import Provider
from pytest_llmfault._safety.urls import shown_path
from pytest_llmfault._transports.server.connection import (
    MAX_BODY,
    Incoming,
    RequestError,
    too_large,
)
from pytest_llmfault._wire.apis import APIS

# A placeholder for the server's address, whose port may otherwise suggest a provider, as 8000
# suggests vLLM.
_NAMELESS = "llmfault"


def read(incoming: Incoming, host: str, provider: Provider) -> Request | Response:
    """The request for a reply, or the answer to one that only lists models or counts tokens."""
    path = unquote(incoming.target.partition("?")[0])
    prefix = path.lstrip("/").partition("/")[0]
    # Without a provider's name in the path, the server acts as the provider that owns the API.
    owners = (api.owner for api in reversed(_wire.apis_at(path)))
    owner = next(owners, "anthropic" if "anthropic-version" in incoming.headers else "openai")
    if path.endswith("/api/tags"):
        owner = "ollama"
    hosts = _wire.Hosts({_NAMELESS: prefix if prefix in provider.hosts.providers else owner})
    outline = incoming.method, _NAMELESS, path, _decoded(incoming)
    if request := _wire.recognize(*outline, hosts):
        return replace(request, host=host)
    if side := _wire.side_response(*outline, hosts, provider.models_named):
        return side
    if _wire.may_be_llm(incoming.method, path):
        raise RequestError(
            400, f"The body must be a JSON object with the model and input for {shown_path(path)}."
        )
    endings = ", ".join(ending for api in APIS.values() for ending in api.paths)
    raise RequestError(
        404,
        f"{incoming.method} {shown_path(path)} is not simulated. "
        f"POST to a path that ends in {endings}.",
    )


def timeouts(incoming: Incoming) -> RequestTimeouts:
    """The read timeout that the Python SDKs declare in a header.

    Node's `x-stainless-timeout` is not used, because it is rounded down.
    """
    try:
        seconds = float(incoming.headers.get("x-stainless-read-timeout", ""))
    except ValueError:
        return RequestTimeouts()
    return RequestTimeouts(read=seconds if 0 < seconds < math.inf else None)


def _decoded(incoming: Incoming) -> bytes:
    encoding = incoming.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return incoming.body
    # The import is here because the package brings YAML with it, and few clients compress.
    from pytest_llmfault._cassette import compression, limits

    if encoding not in compression.DECODERS:
        raise RequestError(415, unknown("content encoding", encoding, compression.DECODERS))
    try:
        return compression.decompress(incoming.body, encoding, MAX_BODY)
    except limits.TooLarge:
        raise too_large() from None
    except limits.Unusable as cause:
        raise RequestError(400, f"The request {cause}.") from None
