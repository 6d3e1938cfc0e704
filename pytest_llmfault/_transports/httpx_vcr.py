"""Keeps vcrpy beneath the simulation, whichever part of httpx its version patches.

vcrpy 8.2 and later replace the transports' methods, and 8.0 and 8.1 replace httpcore's. Both are
beneath us. vcrpy 6 and 7 replace the same method of the client as we do, and never call the method
that they replaced. For those versions we bypass vcrpy from one call higher up, and ask it only for
healthy replies.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from pytest_llmfault._transports.upstream import vcr_cassette

__tracebackhide__ = True


def cassette(httpx: ModuleType) -> Any:
    """The vcrpy cassette that is in use for this library, or None."""
    if "vcr" not in sys.modules:
        return None
    core = sys.modules.get(httpx.__name__.replace("httpx", "httpcore"))
    for method in (
        httpx.HTTPTransport.handle_request,
        core and core.ConnectionPool.handle_request,
        in_client(httpx.Client),
    ):
        if (found := vcr_cassette(method)) is not None:
            return found
    return None


def in_client(cls: Any) -> Callable[..., Any] | None:
    """The function that vcrpy 6 or 7 has put on a client's class, above or below our own."""
    method: Callable[..., Any] | None = cls._send_single_request
    while method is not None and vcr_cassette(method) is None:
        method = getattr(method, "__wrapped__", None)
    return method


def through(httpx: ModuleType, send: Callable[[Any], Any], *, is_async: bool) -> Any:
    """`send`, with vcrpy 6 or 7 in front of it, if one of those is in use."""
    method = in_client(httpx.AsyncClient if is_async else httpx.Client)
    return send if method is None else partial(method, BareClient(httpx, send))


class BareClient:
    """As much of a client as vcrpy and httpx need to send one request with `send`."""

    _default_encoding = "utf-8"

    def __init__(self, httpx: ModuleType, send: Callable[[Any], Any]) -> None:
        self.cookies = httpx.Cookies()
        self._transport = SimpleNamespace(handle_request=send, handle_async_request=send)

    def _transport_for_url(self, url: object) -> object:
        return self._transport


class AroundVcr:
    """A proxy for a client, which bypasses vcrpy for the requests that `is_ours` picks."""

    def __init__(self, client: Any, simulated: Any, is_ours: Callable[[Any], bool]) -> None:
        self._client = client
        self._simulated = simulated
        self._is_ours = is_ours

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def _send_single_request(self, request: Any) -> Any:
        if not self._is_ours(request):
            return self._client._send_single_request(request)
        return inspect.unwrap(type(self._client)._send_single_request)(self._simulated, request)
