"""Fetches a healthy response from the test's own mocks, or from the real transport."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

from pytest_llmfault._clock import Clock
from pytest_llmfault._intercept import backstop
from pytest_llmfault._intercept.httpx_errors import break_behind
from pytest_llmfault._provider import Break, Fetched

__tracebackhide__ = True


@dataclass(frozen=True)
class Miss:
    """The test's own vcrpy cassette has no such request."""

    reason: str


class Upstream:
    """One fetch. The body is read whole, because a fault may have to cut or edit it."""

    def __init__(
        self,
        httpx: ModuleType,
        transport: Any,
        send: Callable[[Any], Any],
        request: Any,
        clock: Clock,
    ) -> None:
        self._httpx = httpx
        self._transport = transport
        self._send = send
        self._request = request
        self._clock = clock
        self._source: Literal["mock", "live"] = "mock"
        self._response: Any = None
        self._body: list[bytes] = []
        self._broke: Break | None = None
        self._miss: Miss | None = None

    def fetch(self, *, live: bool) -> Fetched | Miss | None:
        with self._noting_failure():
            for router in _respx_routers():
                with _unless_unrouted():
                    self._take_routed(router.resolve(self._respx_request()))
                if self._response is not None:
                    break
            if self._response is not None:
                self._body.extend(self._response.iter_bytes())
            elif self._should_send(live):
                with self._sending():
                    self._response = self._send(self._request)
                    try:
                        self._body.extend(self._response.iter_bytes())
                    finally:
                        self._response.close()
        return self._result()

    async def afetch(self, *, live: bool) -> Fetched | Miss | None:
        with self._noting_failure():
            for router in _respx_routers():
                with _unless_unrouted():
                    self._take_routed(await router.aresolve(self._respx_request()))
                if self._response is not None:
                    break
            if self._response is not None:
                await self._aread()
            elif self._should_send(live):
                with self._sending():
                    self._response = await self._send(self._request)
                    try:
                        await self._aread()
                    finally:
                        await self._response.aclose()
        return self._result()

    async def _aread(self) -> None:
        async for data in self._response.aiter_bytes():
            self._body.append(data)

    def _respx_request(self) -> Any:
        """Routes are resolved here, because respx's own patches miss httpx2 and aiohttp."""
        request = self._request
        return sys.modules["httpx"].Request(
            request.method,
            str(request.url),
            headers=request.headers.raw,
            content=request.content,
            extensions=request.extensions,
        )

    def _take_routed(self, resolved: Any) -> None:
        # Without a route, a lenient router answers an empty 200, which is no reply.
        if resolved.route is not None:
            self._response = resolved.response

    def _should_send(self, live: bool) -> bool:
        if isinstance(self._transport, self._httpx.MockTransport) or self._vcr_takes_it():
            return True
        self._source = "live"
        return live

    def _vcr_takes_it(self) -> bool:
        patched = self._httpx.HTTPTransport.handle_request
        if getattr(patched, "__globals__", {}).get("__name__") != "vcr.stubs.httpx_stubs":
            return False
        from vcr.request import Request

        cassette = inspect.getclosurevars(patched).nonlocals["cassette"]
        request = self._request
        # vcrpy sends what it was told to ignore straight to the network.
        asked = Request(request.method, str(request.url), request.content, request.headers)
        return bool(cassette.filter_request(asked))

    @contextmanager
    def _sending(self) -> Iterator[None]:
        if isinstance(self._transport, self._httpx.MockTransport):
            yield  # its handler may sleep, in simulated time
        else:
            with backstop.permitting(self._request.url.host), self._clock.real_work():
                yield

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if type(error).__name__ == "CannotOverwriteExistingCassetteException":
                self._miss = Miss(f"The test's vcrpy cassette has no such request.\n{error}")
            elif broke := break_behind(error):
                self._broke = broke
            else:
                raise

    def _result(self) -> Fetched | Miss | None:
        request, response = self._request, self._response
        if response is None and self._broke is None:
            return self._miss
        return Fetched(
            source=self._source,
            url=str(request.url),
            request_headers=request.headers.multi_items(),
            request_body=request.content,
            status=None if response is None else response.status_code,
            headers=() if response is None else response.headers.multi_items(),
            body=b"".join(self._body),
            broke=self._broke,
        )


def _respx_routers() -> list[Any]:
    mocks = sys.modules.get("respx.mocks")
    mockers = mocks.Mocker.registry.values() if mocks else ()
    return [router for mocker in mockers for router in mocker.routers]


@contextmanager
def _unless_unrouted() -> Iterator[None]:
    models = sys.modules["respx.models"]
    try:
        yield
    except (models.AllMockedAssertionError, models.PassThrough):
        return
