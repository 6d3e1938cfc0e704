"""Fetches a healthy response from the test's own mocks, or from the real provider."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_llmfault._clock import Clock
from pytest_llmfault._intercept import backstop
from pytest_llmfault._intercept.breaks import break_behind
from pytest_llmfault._provider import Break, Fetched

__tracebackhide__ = True

# All that it takes to recognise a request: its method, host, path and body.
Outline = tuple[str, str, str, bytes]


@dataclass(frozen=True, kw_only=True)
class Outgoing:
    """The application's request, whichever library sent it."""

    method: str
    url: str
    hostname: str
    port: int | None  # None for the scheme's default
    path: str
    headers: Sequence[tuple[str, str]]
    body: bytes
    extensions: Mapping[str, Any] = field(default_factory=dict)

    @property
    def host(self) -> str:
        return host_of(self.hostname, self.port)

    @property
    def outline(self) -> Outline:
        return self.method, self.host, self.path, self.body


@dataclass(frozen=True)
class Miss:
    """The test's own vcrpy cassette has no such request."""

    error: Exception


def host_of(hostname: str, port: int | None) -> str:
    return f"{hostname}:{port}" if port else hostname


def vcr_cassette(patched: object) -> Any:
    """The cassette behind a method that vcrpy has replaced, or None."""
    if not getattr(patched, "__globals__", {}).get("__name__", "").startswith("vcr.stubs."):
        return None
    assert callable(patched)
    held = inspect.getclosurevars(patched).nonlocals
    # vcrpy 9 holds the cassette itself. Later ones look it up, since each thread may have its own.
    return held["cassette"] if "cassette" in held else held["get_cassette"]()


class Upstream(ABC):
    """One fetch. The body is read whole, because a fault may have to cut or edit it."""

    def __init__(
        self, request: Outgoing, clock: Clock, *, cassette: Any, is_mock: bool = False
    ) -> None:
        self.request = request
        self._clock = clock
        self._cassette = cassette
        self._is_mock = is_mock
        self._source: Literal["mock", "live"] = "mock"
        self._status: int | None = None
        self._headers: Sequence[tuple[str, str]] = ()
        self._body: list[bytes] = []
        self._broke: Break | None = None
        self._miss: Miss | None = None

    @abstractmethod
    async def _asend(self) -> None:
        """Sends the request through the application's own library, and notes the answer."""

    async def afetch(self, *, live: bool) -> Fetched | Miss | None:
        with self._noting_failure():
            for router in respx_routers():
                with _unless_unrouted():
                    if routed := _routed(await router.aresolve(self._respx_request())):
                        await self._aread(routed)
                        return self._result()
            if sending := self._sending(live):
                with sending:
                    await self._asend()
        return self._result()

    def _fetch_routed(self) -> bool:
        for router in respx_routers():
            with _unless_unrouted():
                if routed := _routed(router.resolve(self._respx_request())):
                    self._read(routed)
                    return True
        return False

    def _read(self, response: Any) -> None:
        self._status, self._headers = response.status_code, response.headers.multi_items()
        self._body.extend(response.iter_bytes())

    async def _aread(self, response: Any) -> None:
        self._status, self._headers = response.status_code, response.headers.multi_items()
        async for data in response.aiter_bytes():
            self._body.append(data)

    def _respx_request(self) -> Any:
        """Routes are resolved here, because respx's own patches miss httpx2 and aiohttp."""
        request = self.request
        return sys.modules["httpx"].Request(
            request.method,
            request.url,
            headers=[(name.encode(), value.encode()) for name, value in request.headers],
            content=request.body,
            extensions=request.extensions,
        )

    def _sending(self, live: bool) -> AbstractContextManager[None] | None:
        """What to send the request under. None if it must not be sent."""
        if self._is_mock:
            return nullcontext()  # its handler may sleep, in simulated time
        if self._is_taped():
            return self._really_sending(permitted=not self._cassette.write_protected)
        self._source = "live"
        return self._really_sending(permitted=True) if live else None

    def _is_taped(self) -> bool:
        if self._cassette is None:
            return False
        from vcr.request import Request

        request = self.request
        # vcrpy sends what it was told to ignore straight to the network.
        asked = Request(request.method, request.url, request.body, dict(request.headers))
        return bool(self._cassette.filter_request(asked))

    @contextmanager
    def _really_sending(self, *, permitted: bool) -> Iterator[None]:
        with backstop.fetching(self.request.hostname, permitted), self._clock.real_work():
            yield

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if type(error).__name__ == "CannotOverwriteExistingCassetteException":
                self._miss = Miss(error)
            elif broke := break_behind(error):
                self._broke = broke
            else:
                raise

    def _result(self) -> Fetched | Miss | None:
        if self._status is None and self._broke is None:
            return self._miss
        return Fetched(
            source=self._source,
            url=self.request.url,
            request_headers=self.request.headers,
            request_body=self.request.body,
            status=self._status,
            headers=self._headers,
            body=b"".join(self._body),
            broke=self._broke,
        )


def respx_routers() -> list[Any]:
    mocks = sys.modules.get("respx.mocks")
    mockers = mocks.Mocker.registry.values() if mocks else ()
    return [router for mocker in mockers for router in mocker.routers]


def _routed(resolved: Any) -> Any:
    # Without a route, a lenient router answers an empty 200, which is no reply.
    return None if resolved.route is None else resolved.response


@contextmanager
def _unless_unrouted() -> Iterator[None]:
    models = sys.modules["respx.models"]
    try:
        yield
    except (models.AllMockedAssertionError, models.PassThrough):
        return
