"""Hands one HTTP request to an ASGI application, as a server does."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.responses import Response
from pytest_llmfault._model.services import ServiceRequest
from pytest_llmfault._wire import services

__tracebackhide__ = True

AsgiMessage = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]
Send = Callable[[AsgiMessage], Awaitable[None]]
AsgiApplication = Callable[[AsgiMessage, Receive, Send], Awaitable[object]]

DEFAULT_PORTS = {"http": 80, "https": 443}
CLIENT_ADDRESS = ("127.0.0.1", 50000)
# As under uvicorn. From 2.4 on, `send` would have to raise once the client has gone.
_SPEC_VERSION = "2.3"
# The body of a service's response is handed on as it is, so it must not be compressed.
_WITHHELD = "accept-encoding"


class ClientRequest(NamedTuple):
    """A request as it comes to a server."""

    method: str
    url: str
    headers: Mapping[str, str]  # with names in lower case
    body: bytes


@dataclass
class SentResponse:
    """What an application has sent so far."""

    status: int | None = None
    headers: list[tuple[str, str]] = field(default_factory=list)
    chunks: list[bytes] = field(default_factory=list)
    is_complete: bool = False


async def serve(
    app: AsgiApplication,
    request: ClientRequest,
    sent: SentResponse,
    state: Mapping[str, object] | None = None,
) -> None:
    """Fills `sent`, which keeps what came before an exception. `state` is the lifespan's."""
    unread, has_ended = [request.body], asyncio.Event()

    async def receive() -> AsgiMessage:
        if unread and not sent.is_complete:
            return {"type": "http.request", "body": unread.pop(), "more_body": False}
        await has_ended.wait()
        return {"type": "http.disconnect"}

    async def send(message: AsgiMessage) -> None:
        expected = "http.response.start" if sent.status is None else "http.response.body"
        if sent.is_complete or message["type"] != expected:
            raise RuntimeError(f"The ASGI message {message['type']!r} came out of turn.")
        if sent.status is None:
            sent.status = int(message["status"])
            pairs = message.get("headers", ())
            sent.headers = [(k.decode("latin-1"), v.decode("latin-1")) for k, v in pairs]
            return
        sent.chunks.append(bytes(message.get("body", b"")))
        if not message.get("more_body"):
            sent.is_complete = True
            has_ended.set()

    await app(_scope_of(request) | {"state": dict(state or {})}, receive, send)


def _scope_of(request: ClientRequest) -> dict[str, Any]:
    url = urlsplit(request.url)
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": _SPEC_VERSION},
        "http_version": "1.1",
        "method": request.method,
        "scheme": url.scheme,
        "path": unquote(url.path),
        "raw_path": url.path.encode(),
        "root_path": "",
        "query_string": url.query.encode(),
        "headers": [(name.encode(), value.encode()) for name, value in request.headers.items()],
        "server": (url.hostname, url.port or DEFAULT_PORTS[url.scheme]),
        "client": CLIENT_ADDRESS,
    }


async def call_asgi(app: AsgiApplication, request: ServiceRequest) -> Response:
    """Has an application play the part of a service."""
    headers = {"host": request.host, **request.headers}
    headers.pop(_WITHHELD, None)
    sent = SentResponse()
    await serve(app, ClientRequest(request.method, request.url, headers, request.content), sent)
    if sent.status is None:
        raise HarnessError(f"The service {request.model!r} sent no response to {request.line}.")
    return services.adopt(sent.status, sent.headers, b"".join(sent.chunks))
