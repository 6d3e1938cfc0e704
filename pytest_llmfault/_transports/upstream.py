"""Fetches a healthy response from the test's own mocks, or from the real provider."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pytest_llmfault._clock import Clock, unsupported
from pytest_llmfault._provider import Break, Fetched, Miss
from pytest_llmfault._transports import guard
from pytest_llmfault._transports.errors import break_behind
from pytest_llmfault._transports.patches import active_provider

__tracebackhide__ = True

FetchResult = Fetched | Miss | None
# A request is recognised by its method, host, path and body.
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


class VcrRequest(NamedTuple):
    """The vcrpy cassette that a request went around, and how to send the request through it."""

    cassette: Any
    send: Callable[[], Awaitable[Any]]


def host_of(hostname: str, port: int | None) -> str:
    return f"{hostname}:{port}" if port else hostname


def vcr_cassette(patched: object) -> Any:
    """The cassette behind a method that vcrpy has replaced, or None."""
    if not guard.is_vcr_stub(patched):
        return None
    assert callable(patched)
    held = inspect.getclosurevars(patched).nonlocals
    # Older versions hold the cassette. Newer ones look it up, since each thread may have its own.
    if "cassette" not in held and "get_cassette" not in held:
        raise unsupported(sys.modules["vcr"], "stubs that hold their cassette")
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

    async def afetch(self, live: bool) -> FetchResult:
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
        """The context in which to send the request, or None if it must not be sent."""
        if self._is_mock:
            return nullcontext()  # The mock's handler may sleep, in simulated time.
        if self._is_under_vcr():
            if not live and self._would_record_service():
                return None
            return self._really_sending(permitted=not self._cassette.write_protected)
        self._source = "live"
        return self._really_sending(permitted=True) if live else None

    def _is_under_vcr(self) -> bool:
        # vcrpy sends what it was told to ignore straight to the network.
        return self._cassette is not None and bool(self._cassette.filter_request(self._for_vcr()))

    def _would_record_service(self) -> bool:
        """A service is not contacted even to record it, since its requests have side effects."""
        provider, request = active_provider(), self.request
        is_service = provider and provider.services.find(request.host, request.path)
        return bool(is_service) and not self._cassette.can_play_response_for(self._for_vcr())

    def _for_vcr(self) -> object:
        from vcr.request import Request

        request = self.request
        return Request(request.method, request.url, request.body, dict(request.headers))

    @contextmanager
    def _really_sending(self, *, permitted: bool) -> Iterator[None]:
        with guard.fetching(self.request.hostname, permitted), self._clock.real_work():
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

    def _result(self) -> FetchResult:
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
