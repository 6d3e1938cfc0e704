"""Plays an exchange in place of lm15's own HTTP stack, which DSPy bundles and sends through."""

from collections.abc import Callable
from email.message import Message
from functools import partial
from http.client import responses
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from pytest_llmfault._clock import private
from pytest_llmfault._model.events import RequestTimeouts
from pytest_llmfault._provider import Exchange, Provider
from pytest_llmfault._provider.healthy import Break
from pytest_llmfault._transports import routing
from pytest_llmfault._transports.patches import installed
from pytest_llmfault._transports.upstream import host_of

__tracebackhide__ = True

# The exception that lm15 raises for each way in which a connection fails.
_ERRORS = {
    Break.REFUSED: ("ConnectError", "failed to connect: Connection refused"),
    Break.CONNECT_TIMEOUT: ("ConnectTimeout", "timed out connecting"),
    Break.RESET: ("ReadError", "read failed: Connection reset by peer"),
    Break.READ_TIMEOUT: ("ReadTimeout", "read timed out"),
    Break.CUT: ("ProtocolError", "connection closed mid-chunk"),
}


def install(lm15: ModuleType) -> None:
    private(lm15, "StdlibAsyncTransport._do_stream")
    installed.wrap(lm15.StdlibTransport, "stream", partial(_sync, lm15))
    installed.wrap(lm15.StdlibAsyncTransport, "_do_stream", partial(_async, lm15))


def _sync(lm15: ModuleType, original: Callable[..., Any]) -> Callable[..., Any]:
    def stream(transport: Any, request: Any) -> Any:
        if not (opened := _open(transport, request)):
            return original(transport, request)
        (provider, exchange), error_for = opened, partial(_error, lm15)
        routing.wait_for_head(provider.clock, exchange, partial(_fetch, provider), error_for)
        chunks = routing.read_body(provider.clock, exchange, error_for)
        return _response(lm15.TransportResponse, exchange, chunks, lambda _: exchange.close())

    return stream


def _async(lm15: ModuleType, original: Callable[..., Any]) -> Callable[..., Any]:
    async def _do_stream(transport: Any, request: Any) -> Any:
        if not (opened := _open(transport, request)):
            return await original(transport, request)
        (provider, exchange), error_for = opened, partial(_error, lm15)

        async def fetch(live: bool) -> None:
            _fetch(provider, live)

        async def release(_: bool) -> None:
            exchange.close()

        await routing.await_head(provider.clock, exchange, fetch, error_for)
        chunks = routing.aread_body(provider.clock, exchange, error_for)
        return _response(lm15.AsyncTransportResponse, exchange, chunks, release)

    return _do_stream


def _open(transport: Any, request: Any) -> tuple[Provider, Exchange] | None:
    url = urlsplit(request.url)
    host = host_of(url.hostname or "", url.port)
    if transport._closed or not (
        provider := routing.provider_for(request.method, host, url.path, request.url)
    ):
        return None
    headers: Any = Message()  # It ignores the case of names.
    for name, value in request.headers:
        headers[name] = value
    timeouts = RequestTimeouts(
        connect=request.connect_timeout or transport._connect_timeout,
        read=request.read_timeout or transport._read_timeout,
    )
    outline = request.method, host, url.path, request.body
    exchange = routing.open_exchange(provider, outline, request.url, headers, timeouts)
    return (provider, exchange) if exchange else None


def _fetch(provider: Provider, live: bool) -> None:
    """Fetches nothing, since no mocking library supports this stack. Refuses to go live."""
    if live:
        provider.refuse(
            "A request of DSPy's own HTTP stack cannot be recorded or sent live. Give its replies "
            "with llmfault.reply(), or replay a cassette that another client recorded."
        )


def _error(lm15: ModuleType, broke: Break) -> Exception:
    name, message = _ERRORS[broke]
    error: Exception = getattr(lm15, name)(message)
    return error


def _response(kind: Any, exchange: Exchange, chunks: Any, release: Callable[[bool], Any]) -> Any:
    status = exchange.response.status or 0
    return kind(
        status=status,
        reason=responses.get(status, ""),
        headers=list(exchange.response.headers),
        http_version="HTTP/1.1",
        chunks=chunks,
        release=release,
    )
