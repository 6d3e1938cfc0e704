"""Plays an exchange as an httpx2 or httpx transport, sync or async."""

import sys
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache
from types import FrameType, ModuleType
from typing import Any

from pytest_llmfault import _wire
from pytest_llmfault._intercept.httpx_errors import error_for
from pytest_llmfault._intercept.httpx_upstream import Miss, Upstream
from pytest_llmfault._intercept.patches import active_provider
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

    def _provider_for(self, request: Any) -> Provider | None:
        """The active provider, unless the request is none of its business."""
        provider = active_provider()
        if provider and (
            _wire.may_be_llm(request.method, request.url.path)
            or provider.hosts.is_guarded(_host(request))
        ):
            return provider
        return None

    def _open(self, provider: Provider, request: Any) -> Exchange | None:
        asked = _wire.recognize(*_outline(request), provider.hosts)
        if asked is None:
            return None
        return provider.open(
            asked,
            timeouts=RequestTimeouts(**request.extensions.get("timeout", {})),
            sdk_retry=_sdk_retry(request),
            bypassed_transport=type(self._transport).__name__ if self._opaque else None,
        )

    def _upstream(self, provider: Provider, request: Any) -> Upstream:
        return Upstream(self._httpx, self._transport, self._send, request, provider.clock)

    def _respond(self, exchange: Exchange, body: Any) -> Any:
        response = exchange.response
        return self._httpx.Response(response.status, headers=response.headers, stream=body)

    def _side_response(
        self, provider: Provider, request: Any, fetched: Fetched | Miss | None
    ) -> Any:
        """The answer to something other than a model request. None: send it as usual."""
        if isinstance(fetched, Fetched):
            if fetched.broke:
                raise error_for(self._httpx, fetched.broke)
            headers = [pair for pair in fetched.headers if pair[0] != "content-encoding"]
            return self._httpx.Response(fetched.status, headers=headers, content=fetched.body)
        if provider.upstream == "live":
            return None
        if side := _wire.side_response(*_outline(request), provider.hosts):
            content = b"".join(chunk.data for chunk in side.chunks)
            return self._httpx.Response(side.status, headers=side.headers, content=content)
        if provider.hosts.is_guarded(_host(request)):
            provider.refuse(
                f"Refused {request.method} {_host(request)}{request.url.path}: that is a "
                "provider's host, and the request is not one that can be simulated. Nothing was "
                "sent. Answer it with respx, vcrpy or a MockTransport."
            )
        return None


class Player(_Player):
    def handle_request(self, request: Any) -> Any:
        provider = self._provider_for(request)
        if provider is None:
            return self._send(request)
        request.read()
        exchange = self._open(provider, request)
        if exchange is None:
            fetched = self._upstream(provider, request).fetch(live=False)
            return self._side_response(provider, request, fetched) or self._send(request)
        try:
            for step in exchange.head():
                if isinstance(step, Break):
                    raise error_for(self._httpx, step)
                if isinstance(step, str):
                    upstream = self._upstream(provider, request)
                    _supply(exchange, upstream.fetch(live=exchange.may_go_live))
                else:
                    provider.clock.wait(step)
        except BaseException:
            exchange.close()
            raise
        body = _stream_class(_SyncBody, self._httpx.SyncByteStream)
        return self._respond(exchange, body(self._httpx, provider, exchange))


class AsyncPlayer(_Player):
    async def handle_async_request(self, request: Any) -> Any:
        provider = self._provider_for(request)
        if provider is None:
            return await self._send(request)
        await request.aread()
        exchange = self._open(provider, request)
        if exchange is None:
            fetched = await self._upstream(provider, request).afetch(live=False)
            return self._side_response(provider, request, fetched) or await self._send(request)
        try:
            # A real request always yields to the loop, so that concurrent ones overlap.
            await provider.clock.await_(0)
            for step in exchange.head():
                if isinstance(step, Break):
                    raise error_for(self._httpx, step)
                if isinstance(step, str):
                    upstream = self._upstream(provider, request)
                    _supply(exchange, await upstream.afetch(live=exchange.may_go_live))
                else:
                    await provider.clock.await_(step)
        except BaseException:
            exchange.close()
            raise
        body = _stream_class(_AsyncBody, self._httpx.AsyncByteStream)
        return self._respond(exchange, body(self._httpx, provider, exchange))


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
                raise error_for(self._httpx, step)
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
                    raise error_for(self._httpx, step)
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


def _supply(exchange: Exchange, fetched: Fetched | Miss | None) -> None:
    if isinstance(fetched, Miss):
        exchange.supply(None, miss=fetched.reason)
    else:
        exchange.supply(fetched)


def _host(request: Any) -> str:
    url = request.url
    return f"{url.host}:{url.port}" if url.port else str(url.host)


def _outline(request: Any) -> tuple[str, str, str, bytes]:
    return request.method, _host(request), request.url.path, request.content


def _sdk_retry(request: Any) -> int:
    count = request.headers.get("x-stainless-retry-count", "")
    if count.isdecimal():
        return int(count)
    # Older SDKs send no count, but they retry by recursion.
    depth = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        depth += code.co_name == "_retry_request" and code.co_filename.endswith("_base_client.py")
        frame = frame.f_back
    return depth
