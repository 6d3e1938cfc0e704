"""Fetches a healthy response through an httpx2 or httpx transport."""

import sys
from collections.abc import Callable
from functools import lru_cache
from types import ModuleType
from typing import Any

from pytest_llmfault._clock import Clock, private
from pytest_llmfault._model.libraries import LIBRARIES
from pytest_llmfault._transports import httpx_mock, httpx_vcr
from pytest_llmfault._transports.upstream import (
    FetchResult,
    Outgoing,
    Upstream,
    respx_routers,
)

__tracebackhide__ = True


@lru_cache(maxsize=256)
def is_in_process(cls: type) -> bool:
    """Whether the transport calls a web application, which may itself serve a provider's path."""
    for library in LIBRARIES.values():
        for path in library.in_process_transports:
            module, _, name = path.partition(":")
            if sys.modules.get(module) and issubclass(cls, private(sys.modules[module], name)):
                return True
    return False


def _is_mock(httpx: ModuleType, transport: Any) -> bool:
    cls: type = type(transport)
    return isinstance(transport, httpx.MockTransport) or is_in_process(cls)


def is_mocked(httpx: ModuleType, transport: Any) -> bool:
    """Whether the test has a mock of its own that a fetch could ask."""
    return (
        _is_mock(httpx, transport)
        or httpx_vcr.cassette(httpx) is not None
        or bool(respx_routers())
        or httpx_mock.is_patched(transport)
    )


class HttpxUpstream(Upstream):
    def __init__(
        self,
        httpx: ModuleType,
        transport: Any,
        send: Callable[[Any], Any],
        request: Any,
        clock: Clock,
        *,
        opaque: bool,
    ) -> None:
        outgoing = Outgoing(
            method=request.method,
            url=str(request.url),
            hostname=request.url.host,
            port=request.url.port,
            path=request.url.path,
            headers=request.headers.multi_items(),
            body=request.content,
            extensions=request.extensions,
        )
        cassette = httpx_vcr.cassette(httpx)
        is_mock = _is_mock(httpx, transport) or httpx_mock.can_answer(transport, request)
        super().__init__(outgoing, clock, cassette=cassette, is_mock=is_mock)
        self._httpx = httpx
        self._send = send
        self._httpx_request = request
        self._opaque = opaque

    def fetch(self, live: bool) -> FetchResult:
        with self._noting_failure():
            if not self._fetch_routed() and (sending := self._sending(live)):
                with sending:
                    send = self._send
                    if self._might_evade_replay():
                        send = self._httpx.HTTPTransport().handle_request
                    send = httpx_vcr.through(self._httpx, send, is_async=False)
                    response = send(self._httpx_request)
                    try:
                        self._read(response)
                    finally:
                        response.close()
        return self._result()

    async def _asend(self) -> None:
        send = self._send
        if self._might_evade_replay():
            send = self._httpx.AsyncHTTPTransport().handle_async_request
        send = httpx_vcr.through(self._httpx, send, is_async=True)
        response = await send(self._httpx_request)
        try:
            await self._aread(response)
        finally:
            await response.aclose()

    def _might_evade_replay(self) -> bool:
        """vcrpy may be unable to stop a transport that we cannot see into."""
        if self._is_mock or not self._opaque:
            return False
        return self._is_under_vcr() and self._cassette.write_protected
