"""Stops the HTTP stacks that we do not intercept from reaching a provider's host."""

import http.client
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from pytest_llmfault import _wire
from pytest_llmfault._clock import as_leftover
from pytest_llmfault._intercept.patches import active_provider, patch
from pytest_llmfault._provider import Provider

__tracebackhide__ = True

# While we fetch a healthy reply: whether that may use the network. Otherwise None.
_fetch_is_permitted: ContextVar[bool | None] = ContextVar("llmfault_fetch", default=None)
# Beside the context variable, since asyncio resolves names on a thread that has none of ours.
_permitted: list[str] = []


@contextmanager
def fetching(hostname: str, permitted: bool) -> Iterator[None]:
    """Marks a request as our own. It is `permitted` if the test asked to record or to go live."""
    token = _fetch_is_permitted.set(permitted)
    if permitted:
        _permitted.append(hostname)
    try:
        yield
    finally:
        _fetch_is_permitted.reset(token)
        if permitted:
            _permitted.remove(hostname)


def is_fetching() -> bool:
    return _fetch_is_permitted.get() is not None


def check_replay(hostname: str) -> None:
    """Stops a request that vcrpy was meant to replay, and is about to go out."""
    provider = active_provider()
    if provider and _fetch_is_permitted.get() is False:
        provider.refuse(f"Refused a connection to {hostname}: vcrpy did not replay the request.")


def install() -> None:
    patch(socket, "getaddrinfo", _guard_lookup)
    patch(socket, "gethostbyname", _guard_lookup)
    patch(socket.socket, "connect", _guard_connect)
    patch(socket.socket, "connect_ex", _guard_connect)
    # A proxy or a kept-alive connection needs no lookup. vcrpy may have swapped the class.
    connection = getattr(http.client.HTTPConnection, "_baseclass", http.client.HTTPConnection)
    patch(connection, "putrequest", _guard_request)
    # However the bytes travel, through a tunnel or to a bare address, TLS names the host.
    patch(ssl.SSLContext, "wrap_socket", partial(_guard_tls, 4))
    patch(ssl.SSLContext, "wrap_bio", partial(_guard_tls, 3))


def install_in_httpcore(httpcore: ModuleType) -> None:
    """For an httpx transport that is used without a client, or hidden inside another."""
    patch(httpcore.Request, "__init__", _guard_core_request)


def install_in_uvloop(uvloop: ModuleType) -> None:
    """uvloop resolves names and connects without the socket module."""
    patch(uvloop.Loop, "create_connection", _guard_loop_connection)


def install_in_litellm(rust_runtime: ModuleType) -> None:
    """litellm sends some requests from Rust, where nothing could stop them later."""
    for name in {"attempt", "aattempt"} & vars(rust_runtime).keys():
        patch(rust_runtime, name, _guard_rust)


def _guard_rust(original: Callable[..., Any]) -> Callable[..., Any]:
    def attempt(*args: Any, **kwargs: Any) -> Any:
        provider = _guarding_provider()
        route = getattr(kwargs.get("context"), "route", "native")
        # Its address is not known here, so while our server runs we take it to be that.
        if provider and not provider.listening and route not in ("token_counter", "tokenizer"):
            provider.refuse(
                f"Refused litellm's {route} route: it sends its requests from Rust, so no fault "
                "could reach them. Nothing was sent. Point its api_base at llmfault.serve()."
            )
        return original(*args, **kwargs)

    return attempt


def _guard_lookup(original: Callable[..., Any]) -> Callable[..., Any]:
    def lookup(host: Any, *args: Any, **kwargs: Any) -> Any:
        _check(host, args[0] if args else kwargs.get("port"))
        return original(host, *args, **kwargs)

    return lookup


def _guard_connect(original: Callable[..., Any]) -> Callable[..., Any]:
    def connect(self: socket.socket, address: Any) -> Any:
        if isinstance(address, tuple):
            _check(*address[:2])
        return original(self, address)

    return connect


def _guard_request(original: Callable[..., Any]) -> Callable[..., Any]:
    def putrequest(self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
        if self._tunnel_host:
            _check(self._tunnel_host, self._tunnel_port)
        elif url.startswith(("http://", "https://")):
            _check(urlsplit(url).hostname, urlsplit(url).port)
        else:
            _check(self.host, self.port)
        return original(self, method, url, *args, **kwargs)

    return putrequest


def _guard_tls(position: int, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def wrap(self: ssl.SSLContext, *args: Any, **kwargs: Any) -> Any:
        _check(args[position] if len(args) > position else kwargs.get("server_hostname"), None)
        return original(self, *args, **kwargs)

    return wrap


def _guard_loop_connection(original: Callable[..., Any]) -> Callable[..., Any]:
    async def create_connection(
        self: Any, protocol_factory: Any, host: Any = None, port: Any = None, **kwargs: Any
    ) -> Any:
        _check(host, port)
        return await original(self, protocol_factory, host, port, **kwargs)

    return create_connection


def _guard_core_request(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        provider = _guarding_provider()
        if provider is None or _fetch_is_permitted.get():
            return
        hostname, port = self.url.host.decode(), self.url.port
        _check(hostname, port)
        method, path = self.method.decode(), urlsplit(self.url.target.decode()).path
        # Any other stream can be read only once.
        if _wire.may_be_llm(method, path) and type(self.stream).__name__ == "ByteStream":
            host = _host(hostname, port)
            if _wire.recognize(method, host, path, b"".join(self.stream), provider.hosts):
                _refuse(provider, host)

    return __init__


def _guarding_provider() -> Provider | None:
    provider = active_provider()
    return provider if provider and (provider.upstream != "live" or as_leftover()) else None


def _host(hostname: str, port: object) -> str:
    return hostname if port in (None, 0, 80, 443, "http", "https") else f"{hostname}:{port}"


def _check(hostname: object, port: object) -> None:
    provider = _guarding_provider()
    hostname = hostname.decode() if isinstance(hostname, bytes) else hostname
    if provider and isinstance(hostname, str) and hostname not in _permitted:
        host = _host(hostname, port)
        if provider.hosts.is_guarded(host):
            _refuse(provider, host)


def _refuse(provider: Provider, host: str) -> None:
    if host in provider.listening:  # our own server
        return
    provider.refuse(
        f"Refused a connection to {host}: it came from an HTTP stack that is not intercepted "
        "(requests, urllib, a WebSocket, a raw socket or a custom transport), so no fault could "
        "reach it. Use a client built on httpx2, httpx or aiohttp, or point it at llmfault.serve()."
    )
