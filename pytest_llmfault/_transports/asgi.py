"""What an ASGI application that is called in this process gets when its caller leaves.

As under uvicorn, the application is not cancelled. It receives `http.disconnect` if it listens, and
what it sends is dropped. The client waits for it to end, and then raises `CancelledError`.
"""

import asyncio
import copy
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

from pytest_llmfault._provider.asgi import AsgiApplication, AsgiMessage, Receive, Send
from pytest_llmfault._provider.leaving import Leaving, current_leaving
from pytest_llmfault._transports.patches import installed

__tracebackhide__ = True

_CLIENT_CLOSED_REQUEST = 499


def install_in_httpx(httpx: ModuleType) -> None:
    installed.wrap(httpx.ASGITransport, "handle_async_request", _async_client)


def install_in_starlette(testclient: ModuleType) -> None:
    transport = testclient._TestClientTransport
    installed.wrap(transport, "handle_request", partial(_sync_client, testclient.httpx))


def install_in_quart(app: ModuleType) -> None:
    """Quart's test client has no transport: it calls the application itself."""
    installed.wrap(app.Quart, "__call__", _quart_application)


class _AsgiConnection:
    """One request. Its `serve` takes the place of the application."""

    def __init__(self, app: AsgiApplication, leaving: Leaving) -> None:
        self._app = app
        self._leaving = leaving
        self._ended = asyncio.Event()  # The response is complete, or the caller has gone.
        self._is_dropped = self._has_body = self._has_started = False

    @property
    def caller_has_left(self) -> bool:
        return self._leaving.has_left

    def drop(self) -> None:
        if not self._ended.is_set():
            self._is_dropped = True
            self._leaving.leave("disconnected")
            self._ended.set()

    def raise_if_dropped(self) -> None:
        if self._is_dropped:
            raise asyncio.CancelledError

    async def serve(self, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        loop, leaving = asyncio._get_running_loop(), self._leaving
        if loop is None:  # The client runs the application on trio.
            await self._app(scope, receive, send)
            return
        timer = loop.call_later(max(leaving.remaining, 0), self.drop)
        # The application's own requests to other services are not disconnected along with its
        # caller.
        token = current_leaving.set(None)
        leaving.connections += 1
        try:
            await self._app(scope, partial(self._receive, receive), partial(self._send, send))
        finally:
            leaving.connections -= 1
            current_leaving.reset(token)
            timer.cancel()
        if self._is_dropped:  # The clients insist on a whole response.
            if not self._has_started:
                status = _CLIENT_CLOSED_REQUEST
                await send({"type": "http.response.start", "status": status, "headers": []})
            await send({"type": "http.response.body", "body": b""})

    async def _receive(self, receive: Receive) -> AsgiMessage:
        if not self._has_body and not self._is_dropped:
            message = await receive()
            self._has_body = not message.get("more_body")
            return message
        await self._ended.wait()
        if self._is_dropped:
            self._leaving.notice()
        return {"type": "http.disconnect"}

    async def _send(self, send: Send, message: AsgiMessage) -> None:
        if self._is_dropped:
            return
        self._has_started |= message["type"] == "http.response.start"
        await send(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self._ended.set()


def _connect(app: AsgiApplication) -> _AsgiConnection | None:
    leaving = current_leaving.get()
    if leaving is None or leaving.is_over or leaving.has_left:
        return None
    return _AsgiConnection(app, leaving)


async def behind_a_server(
    app: AsgiApplication, scope: AsgiMessage, receive: Receive, send: Send
) -> None:
    """Calls the application, for which a caller that leaves is then a client that disconnects."""
    is_request = scope["type"] == "http" and asyncio._get_running_loop()
    connection = _connect(app) if is_request else None
    if connection is None:
        await app(scope, receive, send)
        return
    # On the caller's task, the application would be cancelled along with the caller.
    serving = asyncio.ensure_future(connection.serve(scope, receive, send))
    try:
        await asyncio.shield(serving)
    except asyncio.CancelledError:
        if connection.caller_has_left:
            connection.drop()
        else:
            serving.cancel()
        await serving
        raise
    connection.raise_if_dropped()


def _with_application(transport: Any, app: AsgiApplication) -> Any:
    changed = copy.copy(transport)
    changed.app = app
    return changed


def _async_client(original: Callable[..., Any]) -> Callable[..., Any]:
    async def handle_async_request(transport: Any, request: Any) -> Any:
        served = partial(behind_a_server, transport.app)
        return await original(_with_application(transport, served), request)

    return handle_async_request


def _quart_application(original: Callable[..., Any]) -> Callable[..., Any]:
    async def __call__(app: Any, scope: AsgiMessage, receive: Receive, send: Send) -> None:
        await behind_a_server(partial(original, app), scope, receive, send)

    return __call__


def _sync_client(httpx: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    def handle_request(transport: Any, request: Any) -> Any:
        connection = _connect(transport.app)
        if connection is None:
            return original(transport, request)
        response = original(_with_application(transport, connection.serve), request)
        body = type("Body", (_DroppableStream, httpx.SyncByteStream), {})
        response.stream = body(response.stream, connection)
        return response

    return handle_request


class _DroppableStream:
    """A response's stream, which raises `CancelledError` at its end if the caller has left."""

    def __init__(self, stream: Any, connection: _AsgiConnection) -> None:
        self._stream = stream
        self._connection = connection

    def __iter__(self) -> Iterator[bytes]:
        yield from self._stream
        self._connection.raise_if_dropped()

    def close(self) -> None:
        self._stream.close()
        self._connection.raise_if_dropped()
