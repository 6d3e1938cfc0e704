"""Stops the HTTP stacks that we do not intercept from reaching a provider's host."""

import http.client
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from pytest_llmfault._intercept.patches import active_provider, patch

__tracebackhide__ = True

# Not a context variable: asyncio resolves names on a thread that has none of ours.
_permitted: list[str] = []


@contextmanager
def permitting(hostname: str) -> Iterator[None]:
    """Lets a request through that the test asked to record."""
    _permitted.append(hostname)
    try:
        yield
    finally:
        _permitted.remove(hostname)


def install() -> None:
    patch(socket, "getaddrinfo", _guard_lookup)
    patch(socket, "gethostbyname", _guard_lookup)
    patch(socket.socket, "connect", _guard_connect)
    patch(socket.socket, "connect_ex", _guard_connect)
    # A proxy or a kept-alive connection needs no lookup.
    patch(http.client.HTTPConnection, "putrequest", _guard_request)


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


def _check(hostname: object, port: object) -> None:
    provider = active_provider()
    hostname = hostname.decode() if isinstance(hostname, bytes) else hostname
    if provider is None or provider.upstream == "live" or not isinstance(hostname, str):
        return
    host = hostname if port in (None, 0, 80, 443, "http", "https") else f"{hostname}:{port}"
    if hostname not in _permitted and provider.hosts.is_guarded(host):
        provider.refuse(
            f"Refused a connection to {host}: it came from an HTTP stack that is not intercepted "
            "(requests, urllib, a raw socket or a custom transport), so no fault could reach it. "
            "Use a client built on httpx2, httpx or aiohttp, or point it at llmfault.serve()."
        )
