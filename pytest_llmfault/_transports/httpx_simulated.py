"""Plays an exchange as an httpx2 or httpx transport, sync or async."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

from pytest_llmfault._model.events import RequestTimeouts
from pytest_llmfault._provider import Exchange, Provider
from pytest_llmfault._transports import routing
from pytest_llmfault._transports.errors import httpx_error
from pytest_llmfault._transports.httpx_upstream import HttpxUpstream, is_mocked
from pytest_llmfault._transports.upstream import FetchResult, Upstream, host_of

__tracebackhide__ = True


class _Transport:
    def __init__(
        self, httpx: ModuleType, transport: Any, send: Callable[[Any], Any], *, opaque: bool = False
    ) -> None:
        self._httpx = httpx
        self._transport = transport
        self._send = send
        self._opaque = opaque
        self._error_for = partial(httpx_error, httpx)

    def _provider_for(self, request: Any) -> Provider | None:
        url = request.url
        return routing.provider_for(request.method, host_of(url.host, url.port), url.path, url)

    def _upstream(self, provider: Provider, request: Any) -> HttpxUpstream:
        return HttpxUpstream(
            self._httpx, self._transport, self._send, request, provider.clock, opaque=self._opaque
        )

    def _open(self, provider: Provider, request: Any) -> Exchange | None:
        url = request.url
        outline = request.method, host_of(url.host, url.port), url.path, request.content
        given = request.extensions.get("timeout", {})
        timeouts = RequestTimeouts(*map(given.get, RequestTimeouts._fields))
        bypassed = type(self._transport).__name__ if self._opaque else None
        headers = dict(request.headers.items())  # httpx decodes all its headers to look one up.
        return routing.open_exchange(provider, outline, url, headers, timeouts, bypassed)

    def _connect_retries(self) -> list[float]:
        """The waits that httpcore makes for `HTTPTransport(retries=...)`, beneath where we are."""
        retries = getattr(getattr(self._transport, "_pool", None), "_retries", 0)
        # httpcore retries at once, then after half a second, and doubles that each time.
        return [0.5 * 2 ** (number - 1) if number else 0 for number in range(retries)]

    def _has_upstream(self, live: bool) -> bool:
        return live or is_mocked(self._httpx, self._transport)

    def _respond(self, exchange: Exchange, chunks: object, base: type) -> Any:
        response, body = exchange.response, _body_class(base)(exchange, chunks)
        return self._httpx.Response(response.status, headers=response.headers, stream=body)

    def _side_response(self, provider: Provider, upstream: Upstream, mocked: FetchResult) -> Any:
        side = routing.side_response(provider, upstream.request, mocked, self._error_for)
        return side and self._httpx.Response(side.status, headers=side.headers, content=side.body)


class SyncTransport(_Transport):
    def handle_request(self, request: Any) -> Any:
        provider = self._provider_for(request)
        if provider is None:
            return self._send(request)
        request.read()
        for wait in self._connect_retries():
            with suppress(self._httpx.ConnectError, self._httpx.ConnectTimeout):
                return self._play(provider, request)
            provider.clock.wait(wait)
        return self._play(provider, request)

    def _play(self, provider: Provider, request: Any) -> Any:
        def fetch(live: bool) -> FetchResult:
            if not self._has_upstream(live):
                return None
            return self._upstream(provider, request).fetch(live)

        exchange = self._open(provider, request)
        if exchange is None:
            upstream = self._upstream(provider, request)
            mocked = upstream.fetch(live=False)
            return self._side_response(provider, upstream, mocked) or self._send(request)
        routing.wait_for_head(provider.clock, exchange, fetch, self._error_for)
        chunks = routing.read_body(provider.clock, exchange, self._error_for)
        return self._respond(exchange, chunks, self._httpx.SyncByteStream)


class AsyncTransport(_Transport):
    async def handle_async_request(self, request: Any) -> Any:
        provider = self._provider_for(request)
        if provider is None:
            return await self._send(request)
        await request.aread()
        for wait in self._connect_retries():
            with suppress(self._httpx.ConnectError, self._httpx.ConnectTimeout):
                return await self._play(provider, request)
            await provider.clock.await_(wait)
        return await self._play(provider, request)

    async def _play(self, provider: Provider, request: Any) -> Any:
        async def fetch(live: bool) -> FetchResult:
            if not self._has_upstream(live):
                return None
            return await self._upstream(provider, request).afetch(live)

        exchange = self._open(provider, request)
        if exchange is None:
            upstream = self._upstream(provider, request)
            mocked = await upstream.afetch(live=False)
            return self._side_response(provider, upstream, mocked) or await self._send(request)
        await routing.await_head(provider.clock, exchange, fetch, self._error_for)
        chunks = routing.aread_body(provider.clock, exchange, self._error_for)
        return self._respond(exchange, chunks, self._httpx.AsyncByteStream)


class _ExchangeStream:
    """A response's stream. It is sync or async, depending on `chunks`."""

    def __init__(self, exchange: Exchange, chunks: Any) -> None:
        self._exchange = exchange
        self._chunks = chunks

    def __iter__(self) -> Any:
        return self._chunks

    __aiter__ = __iter__

    def close(self) -> None:
        self._exchange.close()

    async def aclose(self) -> None:
        self._exchange.close()


@cache
def _body_class(base: type) -> Any:
    """Each library accepts only streams that derive from its own base class."""
    return type("Body", (_ExchangeStream, base), {})
