"""Plays an exchange as an aiohttp connection. Imported only once the application uses aiohttp."""

import asyncio
from collections.abc import Iterator
from functools import partial
from http.client import responses as reasons
from types import SimpleNamespace
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from multidict import CIMultiDict, CIMultiDictProxy

from pytest_llmfault._model.events import RequestTimeouts
from pytest_llmfault._model.responses import Response
from pytest_llmfault._provider import Break, Exchange, Provider
from pytest_llmfault._transports import routing
from pytest_llmfault._transports.aiohttp_upstream import AiohttpUpstream
from pytest_llmfault._transports.errors import aiohttp_error
from pytest_llmfault._transports.upstream import VcrRequest

__tracebackhide__ = True


async def simulated_connection(
    provider: Provider,
    connector: aiohttp.BaseConnector,
    request: aiohttp.ClientRequest,
    timeout: aiohttp.ClientTimeout,
    vcr: VcrRequest | None,
) -> Connection | None:
    """Returns None if the request should go out as usual."""
    if not hasattr(aiohttp.Payload, "as_bytes"):
        provider.refuse(f"Intercepting aiohttp needs 3.12.1 or later, not {aiohttp.__version__}.")
    body = await request.body.as_bytes() if request.body else b""
    upstream = AiohttpUpstream(connector, request, body, timeout, vcr, provider.clock)
    # aiohttp enforces `total` by itself, above us. It takes a timeout of 0 to mean no timeout.
    timeouts = RequestTimeouts(
        connect=min(filter(None, (timeout.connect, timeout.sock_connect)), default=None),
        read=timeout.sock_read or None,
    )
    answer: Exchange | Response | None = routing.open_exchange(
        provider, upstream.request.outline, request.url, request.headers, timeouts
    )
    if answer is None:
        mocked = await upstream.afetch(live=False)
        error_for = partial(aiohttp_error, request=request, mid_body=False)
        answer = routing.side_response(provider, upstream.request, mocked, error_for)
    if answer is None:
        return None
    peer = _Peer(provider, request, upstream, answer)
    connector._acquired.add(peer)  # Closing the session must close the peer.
    return Connection(connector, request.connection_key, peer, asyncio.get_running_loop())


class _Sink(asyncio.Transport):
    """Discards the request's bytes, since we have already read its body."""

    def write(self, data: Any) -> None:
        pass

    def is_closing(self) -> bool:
        return False

    def abort(self) -> None:
        pass


class _Peer(ResponseHandler):
    """The far end of one connection.

    It sends a chunk only when the client waits for one. aiohttp drops what it has buffered when a
    connection breaks, so a peer that ran ahead would lose the chunks before a cut.
    """

    def __init__(
        self,
        provider: Provider,
        request: aiohttp.ClientRequest,
        upstream: AiohttpUpstream,
        answer: Exchange | Response,
    ) -> None:
        super().__init__(asyncio.get_running_loop())
        self.connection_made(_Sink())
        self.force_close()
        self._provider = provider
        self._upstream = upstream
        self._answer = answer
        self._error_for = partial(aiohttp_error, request=request)
        self._steps: Iterator[float | bytes | Break] = iter(())
        self._chunks_to_go = -1
        self.silence: asyncio.Task[None] | None = None

    def set_response_params(self, **params: Any) -> None:
        self._body = _OnDemandReader(
            self, params["read_bufsize"], timer=params["timer"], loop=self._loop
        )

    async def read(self) -> Any:
        answer = self._answer
        if isinstance(answer, Exchange):
            error_for = partial(self._error_for, mid_body=False)
            await routing.await_head(self._provider.clock, answer, self._upstream.afetch, error_for)
            response, self._steps = answer.response, answer.body()
        else:
            response, self._steps = answer, (chunk.data for chunk in answer.chunks)
        if response.ending == "complete":
            self._chunks_to_go = len(response.chunks)
            # A short body comes with its headers, which frees the connection even if it is unread.
            if len(response.chunks) <= 1:
                self.send_next()
        head = SimpleNamespace(
            version=aiohttp.HttpVersion11,
            code=response.status,
            reason=reasons.get(response.status or 0, ""),
            headers=CIMultiDictProxy(CIMultiDict(response.headers)),
            raw_headers=tuple((name.encode(), value.encode()) for name, value in response.headers),
        )
        return head, self._body

    def send_next(self) -> None:
        for step in self._steps:
            if isinstance(step, Break):
                self._fail(self._error_for(step, mid_body=True))
                return
            if not isinstance(step, bytes):
                self.silence = self._loop.create_task(self._send_after(step))
                return
            self._body.feed_data(step)
            self._chunks_to_go -= 1
            if step and self._chunks_to_go:
                return
        self._body.feed_eof()

    async def _send_after(self, seconds: float) -> None:
        try:
            await self._provider.clock.await_(seconds)
            self.silence = None
            self.send_next()
        except asyncio.CancelledError:
            raise
        # Pass on `Aborted` too, so that the task that reads is stopped.
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._body.set_exception(error)
        self.close()

    def close(self) -> None:
        if self.transport is None:
            return
        self.transport = None
        if self.silence and not self._loop.is_closed():
            self.silence.cancel()
        if isinstance(self._answer, Exchange):
            self._answer.close()
        if not self._body.is_eof() and not self._body.exception():
            self._body.set_exception(aiohttp.ClientConnectionError("Connection closed"))

    abort = close

    @property
    def closed(self) -> None:
        """There is never anything to wait for."""

    def pause_reading(self) -> None:
        pass

    def resume_reading(self, resume_parser: bool = True) -> None:
        pass


class _OnDemandReader(aiohttp.StreamReader):
    """A response's body, which asks the peer for the next chunk when the client waits."""

    _protocol: _Peer

    async def _wait(self, func_name: str) -> None:
        peer = self._protocol
        if not peer.silence and not self.exception():
            peer.send_next()
        if error := self.exception():
            raise error
        if peer.silence:
            await super()._wait(func_name)
