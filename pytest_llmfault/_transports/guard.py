"""Watches the connections that are really made.

It stops the stacks that we do not intercept from reaching a provider's host, and asks the
provider about every other host and server.
"""

import http.client
import os
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import urljoin, urlsplit

from pytest_llmfault import _wire
from pytest_llmfault._clock import as_leftover
from pytest_llmfault._provider import Provider
from pytest_llmfault._provider.outside import is_local
from pytest_llmfault._transports.patches import active_provider, before, installed

__tracebackhide__ = True

# While we fetch a healthy reply, this says whether that may use the network. Otherwise it is None.
_fetch_is_permitted: ContextVar[bool | None] = ContextVar("llmfault_fetch", default=None)
# The hosts that we are permitted to fetch from now. The context variable is not enough, since
# asyncio resolves names on a thread that lacks our context.
_permitted: list[str] = []
# The name that was looked up for each address. A connection is checked by that name.
_names: dict[str, str] = {}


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


def is_vcr_stub(method: object) -> bool:
    return bool(getattr(method, "__globals__", {}).get("__name__", "").startswith("vcr.stubs."))


def check_replay(hostname: str) -> None:
    """Stops a request that vcrpy was meant to replay, and is about to go out."""
    provider = active_provider()
    if provider and _fetch_is_permitted.get() is False:
        provider.refuse(f"Refused a connection to {hostname}: vcrpy did not replay the request.")


def install() -> None:
    installed.wrap(socket, "getaddrinfo", _guard_lookup)
    installed.wrap(socket, "gethostbyname", _guard_lookup)
    before(socket.socket, "connect", _check_connect)
    before(socket.socket, "connect_ex", _check_connect)
    # A proxy or a kept-alive connection needs no lookup. vcrpy may have swapped the class.
    connection = getattr(http.client.HTTPConnection, "_baseclass", http.client.HTTPConnection)
    before(connection, "putrequest", _check_request)
    # However the bytes travel, through a tunnel or to a bare address, TLS names the host.
    before(ssl.SSLContext, "wrap_socket", partial(_check_tls, position=5))
    before(ssl.SSLContext, "wrap_bio", partial(_check_tls, position=4))


def install_in_httpcore(httpcore: ModuleType) -> None:
    """Covers an httpx transport that is used without a client, or hidden inside another."""
    installed.wrap(httpcore.Request, "__init__", partial(_guard_core_request, httpcore))


def install_in_uvloop(uvloop: ModuleType) -> None:
    """uvloop resolves names and connects without the socket module."""
    before(uvloop.Loop, "create_connection", _check_loop_connection)


def _guard_lookup(original: Callable[..., Any]) -> Callable[..., Any]:
    def lookup(host: Any, *args: Any, **kwargs: Any) -> Any:
        _check(host, args[0] if args else kwargs.get("port"))
        name = host.decode() if isinstance(host, bytes) else host
        try:
            found = original(host, *args, **kwargs)
        except socket.gaierror:
            if (provider := guarding_provider()) and isinstance(name, str):
                provider.outside.note_unknown(name)
            raise
        if isinstance(found, str):  # from `gethostbyname`
            addresses = [found]
        else:
            addresses = [socket_address[0] for *_, socket_address in found]
        for address in addresses:
            if name and address != name and not is_local(address):
                _names[address] = name
        return found

    return lookup


def _check_connect(sock: socket.socket, address: object) -> None:
    # Connecting a datagram socket sends nothing, and is the usual way to find the local address.
    is_stream = sock.type == socket.SOCK_STREAM
    if isinstance(address, tuple) and is_stream:
        check_connection(address[0], address[1])
    elif isinstance(address, tuple):
        _check(address[0], address[1], is_real=False)
    elif isinstance(address, str | bytes) and is_stream:
        check_unix_connection(os.fsdecode(address))


def check_connection(hostname: object, port: object) -> None:
    _check(hostname, port)
    provider = guarding_provider()
    if provider is None or not isinstance(hostname, str | bytes) or not isinstance(port, int):
        return
    if is_local(name := os.fsdecode(hostname).lower()):
        if not _fetch_is_permitted.get():  # The provider that is recorded may be a local one.
            provider.outside.admit_local(port)
    elif provider.outside.is_repeated:
        # The caller may resolve a name in C. The guarded lookup shows where that would lead.
        with suppress(socket.gaierror):
            for *_, address in socket.getaddrinfo(name, port, type=socket.SOCK_STREAM):
                _check(address[0], port)


def check_unix_connection(path: str) -> None:
    if provider := guarding_provider():
        provider.outside.admit_local(path)


def _check_request(connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
    if connection._tunnel_host:
        _check(connection._tunnel_host, connection._tunnel_port)
    elif url.startswith(("http://", "https://")):
        _check(urlsplit(url).hostname, urlsplit(url).port)
    else:
        _check(connection.host, connection.port)
    provider, host = guarding_provider(), _host(connection.host, connection.port)
    if provider is None or is_fetching() or host in provider.listening:
        return
    # Ollama's port is not guarded as a whole, since clients also ask it about its models.
    is_for_reply = method == "POST" and _wire.apis_at(urlsplit(url).path)
    if is_for_reply and provider.hosts.provider_of(host) == "ollama":
        _refuse(provider, host)
    scheme = "https" if connection.default_port == http.client.HTTPS_PORT else "http"
    provider.services.note_undeclared(method, urljoin(f"{scheme}://{host}", url))


def _check_tls(*args: Any, position: int, server_hostname: object = None, **kwargs: Any) -> None:
    """`position` is that of `server_hostname` among the method's arguments."""
    _check(args[position] if len(args) > position else server_hostname, None)


def _check_loop_connection(
    loop: object, protocol_factory: object, host: object = None, port: object = None, **kwargs: Any
) -> None:
    check_connection(host, port)


def _guard_core_request(httpcore: ModuleType, original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        provider = guarding_provider()
        if provider is None or _fetch_is_permitted.get():
            return
        # vcrpy 8.0 and 8.1 replay from further down. The guards on sockets still hold there.
        if is_fetching() and is_vcr_stub(httpcore.ConnectionPool.handle_request):
            return
        hostname, port = self.url.host.decode(), self.url.port
        _check(hostname, port, is_real=False)  # A mock may yet answer it.
        method, path = self.method.decode(), urlsplit(self.url.target.decode()).path
        # Any other stream can be read only once.
        if _wire.may_be_llm(method, path) and type(self.stream).__name__ == "ByteStream":
            host = _host(hostname, port)
            if _wire.recognize(method, host, path, b"".join(self.stream), provider.hosts):
                _refuse(provider, host)

    return __init__


def guarding_provider() -> Provider | None:
    provider = active_provider()
    return provider if provider and (provider.upstream != "live" or as_leftover()) else None


def _host(hostname: str, port: object) -> str:
    return hostname if port in (None, 0, 80, 443, "http", "https") else f"{hostname}:{port}"


def _check(hostname: object, port: object, *, is_real: bool = True) -> None:
    provider = guarding_provider()
    hostname = hostname.decode() if isinstance(hostname, bytes) else hostname
    if provider and isinstance(hostname, str) and hostname not in _permitted:
        host = _host(hostname, port)
        if provider.hosts.is_guarded(host):
            _refuse(provider, host)
        elif is_real and (name := _names.get(hostname, hostname)) not in _permitted:
            provider.outside.admit(name, port, address=hostname)


def _refuse(provider: Provider, host: str) -> None:
    if host in provider.listening:
        return
    provider.refuse(
        f"Refused a connection to {host}: it came from an HTTP stack that is not intercepted "
        "(urllib, a WebSocket, a raw socket or a custom transport), so no fault could "
        "reach it. Use a client built on httpx2, httpx, aiohttp or urllib3, or point it at "
        "llmfault.serve()."
    )
