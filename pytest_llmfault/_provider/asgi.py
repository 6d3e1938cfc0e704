"""Sends one request to an ASGI application that plays the part of a service."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.responses import Response
from pytest_llmfault._model.services import ServiceRequest
from pytest_llmfault._wire import services

__tracebackhide__ = True

# The body is handed on as it is, so the application must not compress it.
_WITHHELD = "accept-encoding"


async def call_asgi(app: Callable[..., Awaitable[object]], request: ServiceRequest) -> Response:
    url = urlsplit(request.url)
    headers = {"host": request.host, **request.headers}
    scope = {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": url.scheme,
        "path": request.path,
        "raw_path": url.path.encode(),
        "root_path": "",
        "query_string": url.query.encode(),
        "headers": [(k.encode(), v.encode()) for k, v in headers.items() if k != _WITHHELD],
        "server": (url.hostname, url.port),
        "client": ("127.0.0.1", 0),
    }
    unread, sent, is_complete = [request.content], list[Mapping[str, Any]](), asyncio.Event()

    async def receive() -> dict[str, object]:
        if unread:
            return {"type": "http.request", "body": unread.pop()}
        await is_complete.wait()
        return {"type": "http.disconnect"}

    async def send(message: Mapping[str, Any]) -> None:
        sent.append(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            is_complete.set()

    await app(scope, receive, send)
    if not sent:
        raise HarnessError(f"The service {request.model!r} sent no response to {request.line}.")
    head, *rest = sent
    named = [(k.decode("latin-1"), v.decode("latin-1")) for k, v in head.get("headers", ())]
    body = b"".join(message.get("body", b"") for message in rest)
    return services.adopt(head["status"], named, body)
