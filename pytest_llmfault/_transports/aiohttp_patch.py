"""Intercepts aiohttp between a session and its connector.

Timeouts, redirects, middlewares and tracing all run above that point. So does vcrpy. A second patch
therefore routes simulated requests around vcrpy, which is asked only for healthy replies.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from pytest_llmfault._provider import Provider
from pytest_llmfault._transports import guard, routing
from pytest_llmfault._transports.patches import active_provider, installed
from pytest_llmfault._transports.upstream import VcrRequest, host_of, vcr_cassette

__tracebackhide__ = True

_around_vcr: ContextVar[VcrRequest | None] = ContextVar("llmfault_around_vcr", default=None)


def install(aiohttp: ModuleType) -> None:
    installed.wrap(aiohttp.BaseConnector, "connect", _intercepted)
    # vcrpy replaces `_request` and never calls the method that it replaced. Patching attribute
    # access is the only way to stay above it.
    installed.wrap(aiohttp.ClientSession, "__getattribute__", _above_vcr)


def _provider_for(method: str, url: Any) -> Provider | None:
    port = None if url.is_default_port() else url.port
    return routing.provider_for(method, host_of(url.host or "", port), url.path, url)


def _intercepted(original: Callable[..., Any]) -> Callable[..., Any]:
    async def connect(self: Any, req: Any, traces: Any, timeout: Any) -> Any:
        if provider := _provider_for(req.method, req.url):
            from pytest_llmfault._transports.aiohttp_simulated import simulated_connection

            vcr = _around_vcr.get()
            if connection := await simulated_connection(provider, self, req, timeout, vcr):
                return connection
        else:
            guard.check_replay(req.url.host)
        return await original(self, req, traces=traces, timeout=timeout)

    return connect


def _above_vcr(original: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    def __getattribute__(session: Any, name: str) -> Any:
        found = original(session, name)
        if name == "_request" and active_provider():
            through_vcr = getattr(found, "__func__", None)
            if (cassette := vcr_cassette(through_vcr)) is not None:
                return partial(_request_around_vcr, cassette, through_vcr, session)
        return found

    return __getattribute__


async def _request_around_vcr(
    cassette: Any, through_vcr: Any, session: Any, method: str, url: Any, **options: Any
) -> Any:
    if not _provider_for(method, session._build_url(url)):
        return await through_vcr(session, method, url, **options)
    send = partial(through_vcr, session, method, url, **options | {"raise_for_status": False})
    token = _around_vcr.set(VcrRequest(cassette, send))
    try:
        return await through_vcr.__wrapped__(session, method, url, **options)
    finally:
        _around_vcr.reset(token)
