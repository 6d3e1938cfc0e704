"""Plays an exchange as an httpx2 or httpx transport, sync or async."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

from pytest_llmfault._intercept import routing
from pytest_llmfault._intercept.breaks import httpx_error
from pytest_llmfault._intercept.httpx_upstream import HttpxUpstream, is_mocked
from pytest_llmfault._intercept.upstream import Miss, Upstream, host_of
from pytest_llmfault._model.events import RequestTimeouts
from pytest_llmfault._provider import Break, Exchange, Fetched, Provider

__tracebackhide__ = True


class _Player:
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
        return routing.provider_for(request.method, host_of(url.host, url.port), url.path)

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
        return routing.open_exchange(provider, outline, request.headers, timeouts, bypassed)

    def _connect_retries(self) -> list[float]:
        """The waits that httpcore makes for `HTTPTransport(retries=...)`, beneath where we are."""
        retries = getattr(getattr(self._transport, "_pool", None), "_retries", 0)
        return [0.5 * 2 ** (number - 1) if number else 0 for number in range(retries)]

    def _respond(self, exchange: Exchange, body: Any) -> Any:
        response = exchange.response
        return self._httpx.Response(response.status, headers=response.headers, stream=body)

    def _side_response(
        self, provider: Provider, upstream: Upstream, mocked: Fetched | Miss | None
    ) -> Any:
        side = routing.side_response(provider, upstream.request, mocked, self._error_for)
        if side is None:
            return None
        content = b"".join(chunk.data for chunk in side.chunks)
        return self._httpx.Response(side.status, headers=side.headers, content=content)


class Player(_Player):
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
        exchange = self._open(provider, request)
        if exchange is None:
            upstream = self._upstream(provider, request)
            mocked = upstream.fetch(live=False)
            return self._side_response(provider, upstream, mocked) or self._send(request)
        try:
            for step in exchange.head():
                if isinstance(step, Break):
                    raise self._error_for(step)
                if isinstance(step, str):
                    fetched = self._fetch(provider, request, live=exchange.may_go_live)
                    routing.supply(exchange, fetched)
                else:
                    provider.clock.wait(step)
        except BaseException:
            exchange.close()
            raise
        body = _stream_class(_SyncBody, self._httpx.SyncByteStream)
        return self._respond(exchange, body(self._httpx, provider, exchange))

    def _fetch(self, provider: Provider, request: Any, *, live: bool) -> Fetched | Miss | None:
        if live or is_mocked(self._httpx, self._transport):
            return self._upstream(provider, request).fetch(live=live)
        return None


class AsyncPlayer(_Player):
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
        exchange = self._open(provider, request)
        if exchange is None:
            upstream = self._upstream(provider, request)
            mocked = await upstream.afetch(live=False)
            return self._side_response(provider, upstream, mocked) or await self._send(request)
        fetch = partial(self._fetch, provider, request)
        await routing.await_head(provider, exchange, fetch, self._error_for)
        body = _stream_class(_AsyncBody, self._httpx.AsyncByteStream)
        return self._respond(exchange, body(self._httpx, provider, exchange))

    async def _fetch(
        self, provider: Provider, request: Any, *, live: bool
    ) -> Fetched | Miss | None:
        if live or is_mocked(self._httpx, self._transport):
            return await self._upstream(provider, request).afetch(live=live)
        return None


class _Body:
    def __init__(self, httpx: ModuleType, provider: Provider, exchange: Exchange) -> None:
        self._httpx = httpx
        self._clock = provider.clock
        self._exchange = exchange


class _SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        for step in self._exchange.body():
            if isinstance(step, bytes):
                yield step
            elif isinstance(step, Break):
                self._exchange.close()
                raise httpx_error(self._httpx, step)
            else:
                self._clock.wait(step)

    def close(self) -> None:
        self._exchange.close()


class _AsyncBody(_Body):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        for step in self._exchange.body():
            if isinstance(step, bytes):
                yield step
                continue
            try:
                if isinstance(step, Break):
                    raise httpx_error(self._httpx, step)
                await self._clock.await_(step)
            except BaseException:  # httpcore closes the connection on a cancellation too
                self._exchange.close()
                raise

    async def aclose(self) -> None:
        self._exchange.close()


@cache
def _stream_class(body: type, base: type) -> Any:
    """Each library accepts only streams that derive from its own base class."""
    return type(body.__name__, (body, base), {})
