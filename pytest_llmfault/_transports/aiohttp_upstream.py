"""Fetches a healthy response through aiohttp."""

from typing import Any

import aiohttp

from pytest_llmfault._clock import Clock
from pytest_llmfault._transports.upstream import Outgoing, Upstream, VcrRequest

__tracebackhide__ = True

# The body is sent on whole and uncompressed, however the application framed it.
_FRAMING = ("Content-Encoding", "Transfer-Encoding")


class AiohttpUpstream(Upstream):
    def __init__(
        self,
        connector: aiohttp.BaseConnector,
        request: aiohttp.ClientRequest,
        body: bytes,
        timeout: aiohttp.ClientTimeout,
        vcr: VcrRequest | None,
        clock: Clock,
    ) -> None:
        url = request.url
        outgoing = Outgoing(
            method=request.method,
            url=str(url),
            hostname=url.host or "",
            port=None if url.is_default_port() else url.port,
            path=url.path,
            headers=[(str(name), value) for name, value in request.headers.items()],
            body=body,
        )
        super().__init__(outgoing, clock, cassette=vcr and vcr.cassette)
        self._connector = connector
        self._aiohttp_request = request
        self._timeout = timeout
        self._vcr = vcr

    async def _asend(self) -> None:
        if self._vcr:
            await self._aread_aiohttp(await self._vcr.send())
            return
        request = self._aiohttp_request
        # The session is bare, since the application's has run its middlewares and tracing already.
        async with aiohttp.ClientSession(connector=self._connector, connector_owner=False) as bare:
            proxy = request.proxy
            if proxy and request.proxy_auth:
                login, password, _ = request.proxy_auth
                proxy = proxy.with_user(login).with_password(password)
            response = await bare.request(
                request.method,
                request.url,
                headers=[pair for pair in self.request.headers if pair[0] not in _FRAMING],
                data=self.request.body,
                allow_redirects=False,
                timeout=self._timeout,
                proxy=proxy,
                proxy_headers=request.proxy_headers,
                ssl=request.ssl,
                server_hostname=request.server_hostname,
            )
            await self._aread_aiohttp(response)

    async def _aread_aiohttp(self, response: Any) -> None:
        self._status = response.status
        self._headers = [(str(name), value) for name, value in response.headers.items()]
        try:
            # vcrpy has read the body already, and before vcrpy 8.2 its stream is incomplete.
            if self._vcr:
                self._body.append(await response.read())
                return
            async for data in response.content.iter_any():
                self._body.append(data)
        finally:
            response.release()
