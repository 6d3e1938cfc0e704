"""Intercepts httpx2 and httpx between a client and the transport that it picks.

That point is above vcrpy and respx, whichever starts first, and below the client's own hooks,
redirects and cookies.
"""

import os
import ssl
import sys
from collections.abc import Callable
from functools import cached_property, partial
from types import ModuleType
from typing import Any

from pytest_llmfault._clock import private
from pytest_llmfault._transports import asgi, httpx_vcr, routing
from pytest_llmfault._transports.httpx_transports import simulated_transport
from pytest_llmfault._transports.patches import active_provider, installed
from pytest_llmfault._transports.upstream import host_of

__tracebackhide__ = True


def install(httpx: ModuleType) -> None:
    for client in (httpx.Client, httpx.AsyncClient):
        private(client, "_transport_for_url")
        installed.wrap(client, "_send_single_request", partial(_intercepted, httpx))
        installed.wrap(client, "_send_handling_redirects", partial(_around_vcr, httpx))
    asgi.install_in_httpx(httpx)
    installed.wrap(private(httpx, "_transports.default"), "create_ssl_context", _deferred)


def _intercepted(httpx: ModuleType, original: Callable[..., Any]) -> Callable[..., Any]:
    # For the async client this hands back the original's coroutine.
    def _send_single_request(client: Any, request: Any) -> Any:
        # The client may be wrapped already: a library that patched over an earlier copy of this
        # function may have put that copy back.
        if active_provider() and not isinstance(client, _Client | httpx_vcr.BareClient):
            client = _Client(httpx, client)
        return original(client, request)

    return _send_single_request


def _around_vcr(httpx: ModuleType, original: Callable[..., Any]) -> Callable[..., Any]:
    def _send_handling_redirects(client: Any, *args: Any, **kwargs: Any) -> Any:
        # When vcrpy 6 or 7 stops, it also removes our `_send_single_request` if we patched later.
        is_old = hasattr(sys.modules.get("vcr.stubs.httpx_stubs"), "sync_vcr_send")
        if is_old and active_provider() and not isinstance(client, httpx_vcr.AroundVcr):
            client = httpx_vcr.AroundVcr(client, _Client(httpx, client), _is_simulated)
        return original(client, *args, **kwargs)

    return _send_handling_redirects


def _is_simulated(request: Any) -> bool:
    url = request.url
    return (
        routing.provider_for(request.method, host_of(url.host, url.port), url.path, url) is not None
    )


class _Client:
    """A proxy for a client, which differs from it only in the transport that it picks."""

    def __init__(self, httpx: ModuleType, client: Any) -> None:
        self._httpx = httpx
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def _transport_for_url(self, url: Any) -> Any:
        is_async = isinstance(self._client, self._httpx.AsyncClient)
        transport, provider = self._client._transport_for_url(url), active_provider()
        services = provider.services if provider and provider.services.declared else None
        service = services and services.find(host_of(url.host, url.port), url.path)
        return simulated_transport(self._httpx, transport, is_async, bool(service))


def _deferred(create: Callable[..., Any]) -> Callable[..., Any]:
    def create_ssl_context(**options: Any) -> Any:
        is_default = options.get("verify") is True and options.get("trust_env")
        if active_provider() and is_default and not options.get("cert"):
            return _DeferredContext(partial(create, **options))
        return create(**options)

    return create_ssl_context


def _trusted() -> tuple[str | None, str | None]:
    return os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")


class _DeferredContext:
    """An SSL context that is built when a real connection first needs it.

    Loading the certificates is nearly all that a new client costs, and simulated traffic never
    uses them.
    """

    def __init__(self, create: Callable[..., Any]) -> None:
        vars(self).update(_create=create, _trusted=_trusted())

    @cached_property
    def _context(self) -> Any:
        if self._trusted == _trusted():
            return self._create()
        # The environment has changed since the client was built. Use the values that it had then.
        cafile, capath = self._trusted
        if cafile or capath:
            return ssl.create_default_context(cafile=cafile, capath=None if cafile else capath)
        return self._create(trust_env=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._context, name, value)
