"""Where we enter aiohttp: between a session and its connector.

Timeouts, redirects, middlewares and tracing all run above that. So does vcrpy, which a second
patch takes out of the way of the requests that concern us, until we ask it for a healthy reply.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from pytest_llmfault._intercept import backstop, routing
from pytest_llmfault._intercept.patches import active_provider, patch
from pytest_llmfault._intercept.upstream import host_of, vcr_cassette
from pytest_llmfault._provider import Provider

__tracebackhide__ = True

# The vcrpy cassette that the current request went around, and the call as it would have had it.
Tape = tuple[Any, Callable[[], Awaitable[Any]]]
_tape: ContextVar[Tape | None] = ContextVar("llmfault_tape", default=None)


def install(aiohttp: ModuleType) -> None:
    patch(aiohttp.BaseConnector, "connect", _intercepted)
    # vcrpy replaces `_request` and never calls what it found, so only this stays above it.
    patch(aiohttp.ClientSession, "__getattribute__", _above_vcr)


def _provider_for(method: str, url: Any) -> Provider | None:
    port = None if url.is_default_port() else url.port
    return routing.provider_for(method, host_of(url.host or "", port), url.path)


def _intercepted(original: Callable[..., Any]) -> Callable[..., Any]:
    async def connect(self: Any, req: Any, traces: Any, timeout: Any) -> Any:
        if provider := _provider_for(req.method, req.url):
            from pytest_llmfault._intercept.aiohttp_player import simulated_connection

            if connection := await simulated_connection(provider, self, req, timeout, _tape.get()):
                return connection
        else:
            backstop.check_replay(req.url.host)
        return await original(self, req, traces=traces, timeout=timeout)

    return connect


def _above_vcr(original: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    def __getattribute__(session: Any, name: str) -> Any:
        found = original(session, name)
        if name == "_request" and active_provider():
            taped = getattr(found, "__func__", None)
            if (cassette := vcr_cassette(taped)) is not None:
                return partial(_request_around_vcr, cassette, taped, session)
        return found

    return __getattribute__


async def _request_around_vcr(
    cassette: Any, taped: Any, session: Any, method: str, url: Any, **options: Any
) -> Any:
    if not _provider_for(method, session._build_url(url)):
        return await taped(session, method, url, **options)
    send = partial(taped, session, method, url, **options | {"raise_for_status": False})
    token = _tape.set((cassette, send))
    try:
        return await taped.__wrapped__(session, method, url, **options)
    finally:
        _tape.reset(token)
