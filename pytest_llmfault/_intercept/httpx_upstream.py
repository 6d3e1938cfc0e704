"""Fetches a healthy response through an httpx2 or httpx transport."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from pytest_llmfault._clock import Clock
from pytest_llmfault._intercept.upstream import (
    Miss,
    Outgoing,
    Upstream,
    respx_routers,
    vcr_cassette,
)
from pytest_llmfault._provider import Fetched

__tracebackhide__ = True


def is_mocked(httpx: ModuleType, transport: Any) -> bool:
    """Whether the test has a mock of its own that a fetch could ask."""
    return (
        isinstance(transport, httpx.MockTransport)
        or vcr_cassette(httpx.HTTPTransport.handle_request) is not None
        or bool(respx_routers())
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
        cassette = vcr_cassette(httpx.HTTPTransport.handle_request)
        is_mock = isinstance(transport, httpx.MockTransport)
        super().__init__(outgoing, clock, cassette=cassette, is_mock=is_mock)
        self._httpx = httpx
        self._send = send
        self._httpx_request = request
        self._opaque = opaque

    def fetch(self, *, live: bool) -> Fetched | Miss | None:
        with self._noting_failure():
            if not self._fetch_routed() and (sending := self._sending(live)):
                with sending:
                    send = self._send
                    if self._might_evade_replay():
                        send = self._httpx.HTTPTransport().handle_request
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
        response = await send(self._httpx_request)
        try:
            await self._aread(response)
        finally:
            await response.aclose()

    def _might_evade_replay(self) -> bool:
        """A transport that we cannot see into may be one that vcrpy cannot stop."""
        if self._is_mock or not self._opaque:
            return False
        return self._is_taped() and self._cassette.write_protected
