"""Intercepts urllib3, and so requests and botocore, beneath `Retry` and above the socket.

The response is parsed by http.client from bytes that the exchange supplies, so a broken body raises
the same error as it would over a real connection.
"""

import errno
import http.client
import io
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.parse import unquote, urlsplit

from pytest_llmfault import _wire
from pytest_llmfault._clock import Clock, refuse_leftover
from pytest_llmfault._model.events import RequestTimeouts
from pytest_llmfault._model.responses import Response
from pytest_llmfault._model.services import Headers
from pytest_llmfault._provider import Break, Exchange, Provider
from pytest_llmfault._transports import guard, routing
from pytest_llmfault._transports.patches import active_provider, installed
from pytest_llmfault._transports.upstream import FetchResult, Outgoing, Upstream, host_of

__tracebackhide__ = True

# Sends the current request to the mock that would have answered it, had we not redirected it to
# urllib3.
_mock: ContextVar[Callable[[], Any] | None] = ContextVar("llmfault_requests_mock", default=None)
# These providers' own APIs are recognised on any host, such as botocore's `endpoint_url`.
_NATIVE = ("bedrock", "cohere", "ollama")


def install(urllib3: ModuleType) -> None:
    installed.wrap(urllib3.HTTPConnectionPool, "_make_request", partial(_intercepted, urllib3))
    installed.wrap(urllib3.HTTPSConnectionPool, "_prepare_proxy", _without_connecting)


def install_in_requests(requests: ModuleType) -> None:
    # requests-mock replaces `get_adapter` and never calls the method that it replaced. Patching
    # attribute access is the only way to stay above it.
    installed.wrap(requests.Session, "__getattribute__", partial(_above_mocks, requests))


def _outgoing(method: str, url: str, headers: Any = (), body: bytes = b"") -> Outgoing:
    parts = urlsplit(url)
    return Outgoing(
        method=method,
        url=url,
        hostname=parts.hostname or "",
        port=None if parts.port == {"https": 443, "http": 80}.get(parts.scheme) else parts.port,
        path=unquote(parts.path),
        headers=[(_text(name), _text(value)) for name, value in headers],
        body=body,
    )


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _provider_of_service(url: str) -> Provider | None:
    provider, request = active_provider(), _outgoing("GET", url)
    if provider and not guard.is_fetching() and provider.services.find(request.host, request.path):
        return provider
    return None


def _provider_of_model(method: str, url: str) -> Provider | None:
    """The provider, if this request is for a guarded host or for one of the `_NATIVE` APIs.

    A request in OpenAI's form to any other host may be a test's call of its own server.
    """
    provider, request = active_provider(), _outgoing(method, url)
    if provider is None or guard.is_fetching() or request.host in provider.listening:
        return None
    is_native = any(api.owner in _NATIVE for api in _wire.apis_at(request.path))
    return provider if is_native or provider.hosts.is_guarded(request.host) else None


def _intercepted(urllib3: ModuleType, original: Callable[..., Any]) -> Callable[..., Any]:
    def _make_request(pool: Any, conn: Any, method: str, url: str, **options: Any) -> Any:
        hostname = f"[{pool.host}]" if ":" in pool.host else pool.host
        port = None if pool.port == urllib3.connection.port_by_scheme[pool.scheme] else pool.port
        whole = f"{pool.scheme}://{host_of(hostname, port)}{url}" if url.startswith("/") else url
        provider = _provider_of_service(whole) or _provider_of_model(method, whole)
        if provider is None:
            if (idle := active_provider()) and not guard.is_fetching():
                idle.services.note_undeclared(method, whole)
            return original(pool, conn, method, url, **options)
        if urllib3.__version__.startswith("1."):
            provider.refuse(f"Intercepting requests needs urllib3 2, not {urllib3.__version__}.")
        refuse_leftover()
        pieces = urllib3.util.request.body_to_chunks(options.get("body"), method, 2**16).chunks
        body = b"".join(p.encode() if isinstance(p, str) else p for p in pieces or ())
        request = _outgoing(method, whole, (options.get("headers") or {}).items(), body)
        whole_body = {"body": body or None, "response_conn": None, "preload_content": False}
        send = partial(original, pool, conn, method, url, **options | whole_body)
        upstream = _Urllib3Upstream(request, provider.clock, conn, send)
        response = _play(urllib3, provider, upstream, pool, conn, options)
        if response is None:
            return original(pool, conn, method, url, **options | {"body": body or None})
        return response

    return _make_request


def _play(
    urllib3: ModuleType,
    provider: Provider,
    upstream: "_Urllib3Upstream",
    pool: Any,
    conn: Any,
    options: dict[str, Any],
) -> Any:
    request, timeout = upstream.request, pool._get_timeout(options["timeout"])
    timeout.start_connect()
    seconds = urllib3.Timeout.resolve_default_timeout
    timeouts = RequestTimeouts(seconds(timeout.connect_timeout), timeout.read_timeout)
    exchange = routing.open_exchange(
        provider, request.outline, request.url, Headers(request.headers), timeouts
    )
    errors = urllib3.exceptions

    def error_for(broke: Break) -> Exception:
        error: Exception = {
            Break.REFUSED: errors.NewConnectionError(conn, "[Errno 111] Connection refused"),
            Break.CONNECT_TIMEOUT: errors.ConnectTimeoutError(conn, "Connection timed out."),
            Break.READ_TIMEOUT: errors.ReadTimeoutError(pool, request.path, "Read timed out."),
        }.get(broke) or _socket_error(Break.RESET)
        return error

    stream: io.BufferedIOBase
    if exchange:
        routing.wait_for_head(provider.clock, exchange, upstream.fetch, error_for)
        stream = io.BufferedReader(_Socket(provider.clock, exchange))
    elif side := routing.side_response(provider, request, upstream.fetch(False), error_for):
        stream = io.BytesIO(_head(side) + side.body)
    else:
        return None
    socket: Any = SimpleNamespace(makefile=lambda mode: stream)
    parsed = http.client.HTTPResponse(socket, method=request.method)
    parsed.begin()
    return urllib3.HTTPResponse(
        body=parsed,
        headers=parsed.getheaders(),
        status=parsed.status,
        version=parsed.version,
        reason=parsed.reason,
        preload_content=options.get("preload_content", True),
        decode_content=options.get("decode_content", True),
        original_response=parsed,
        pool=pool,
        connection=options.get("response_conn"),
        retries=options.get("retries"),
        request_method=request.method,
        request_url=request.url,
    )


def _head(response: Response, *more: str) -> bytes:
    reason = http.client.responses.get(response.status or 0, "")
    lines = [f"HTTP/1.1 {response.status} {reason}", *map(": ".join, response.headers), *more]
    return "\r\n".join([*lines, "", ""]).encode()


def _socket_error(broke: Break) -> Exception:
    if broke is Break.READ_TIMEOUT:
        return TimeoutError("timed out")
    if broke is Break.CUT:
        return http.client.IncompleteRead(b"")
    return ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")


class _Socket(io.RawIOBase):
    """The bytes of a response, each of which comes when it is due."""

    def __init__(self, clock: Clock, exchange: Exchange) -> None:
        self._exchange = exchange
        self._pieces = self._framed(routing.read_body(clock, exchange, _socket_error))
        self._unread = b""

    def _framed(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        response = self._exchange.response
        if "content-length" in Headers(response.headers):
            # A short body comes with its headers, so the attempt is over even if it goes unread.
            yield _head(response) + b"".join(chunks)
            self._exchange.close()
            return
        yield _head(response, "transfer-encoding: chunked")
        yield from (b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks if chunk)
        yield b"0\r\n\r\n"

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread or next(self._pieces, b"")
        size = min(len(buffer), len(data))
        buffer[:size], self._unread = data[:size], data[size:]
        return size

    def close(self) -> None:
        self._exchange.close()
        super().close()


class _Urllib3Upstream(Upstream):
    def __init__(self, request: Outgoing, clock: Clock, conn: Any, send: Callable[[], Any]) -> None:
        # vcrpy's connections carry their cassette.
        cassette = getattr(conn, "cassette", None)
        super().__init__(request, clock, cassette=cassette, is_mock=_mock.get() is not None)
        self._send = send

    def fetch(self, live: bool) -> FetchResult:
        with self._noting_failure():
            if sending := self._sending(live):
                with sending:
                    self._receive()
        return self._result()

    def _receive(self) -> None:
        if mock := _mock.get():
            with guard.fetching(self.request.hostname, permitted=False):
                response = mock()
            self._status, self._headers = response.status_code, list(response.headers.items())
            self._body.append(response.content or b"")
        else:
            response = self._send()
            self._status, self._headers = response.status, list(response.headers.items())
            self._body.extend(response.stream(decode_content=True))

    async def _asend(self) -> None:
        self._receive()


def _without_connecting(original: Callable[..., None]) -> Callable[..., None]:
    def _prepare_proxy(pool: Any, conn: Any) -> None:
        """Leaves the tunnel to be opened by a request that is really sent."""
        provider = active_provider()
        if not provider or not (provider.services.declared or provider.hosts.is_guarded(pool.host)):
            return original(pool, conn)
        conn.connect = lambda: None
        try:
            return original(pool, conn)
        finally:
            del conn.connect

    return _prepare_proxy


def _above_mocks(requests: ModuleType, original: Callable[[Any, str], Any]) -> Callable[..., Any]:
    def __getattribute__(session: Any, name: str) -> Any:
        found = original(session, name)
        return partial(_adapter_for, requests, found) if name == "get_adapter" else found

    return __getattribute__


def _adapter_for(requests: ModuleType, get_adapter: Callable[[str], Any], url: str) -> Any:
    """Sends a service's request down to urllib3 even if a mock would have answered it."""
    adapter, plain = get_adapter(url), requests.adapters.HTTPAdapter
    # The `responses` library keeps the method that it replaces.
    real_send = getattr(sys.modules.get("responses"), "_real_send", plain.send)
    if not _provider_of_service(url) or (isinstance(adapter, plain) and plain.send is real_send):
        return adapter

    def send(request: Any, **options: Any) -> Any:
        token = _mock.set(partial(adapter.send, request, **options))
        try:
            return real_send(adapter if isinstance(adapter, plain) else plain(), request, **options)
        finally:
            _mock.reset(token)

    return SimpleNamespace(send=send)
