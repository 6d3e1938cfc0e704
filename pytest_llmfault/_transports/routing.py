"""What becomes of a request, whichever library sent it: simulated, answered, refused or passed."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from pytest_llmfault import _wire
from pytest_llmfault._clock import Clock, refuse_leftover
from pytest_llmfault._model.events import RequestTimeouts
from pytest_llmfault._model.keys import key_digest
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.responses import Chunk, Response, decoded_headers
from pytest_llmfault._provider import Break, Exchange, Fetch, Fetched, Provider
from pytest_llmfault._transports import guard
from pytest_llmfault._transports.patches import active_provider
from pytest_llmfault._transports.sdk_retries import sdk_retry_number
from pytest_llmfault._transports.upstream import FetchResult, Outgoing, Outline
from pytest_llmfault._wire import services

__tracebackhide__ = True

ErrorFor = Callable[[Break], Exception]


def provider_for(method: str, host: str, path: str, url: object) -> Provider | None:
    """The active provider, unless the request is none of its business."""
    provider = active_provider()
    if provider is None or guard.is_fetching() or host in provider.listening:
        return None
    may_be_llm = _wire.may_be_llm(method, path) or provider.hosts.is_guarded(host)
    if not may_be_llm and not provider.services.find(host, path):
        provider.services.note_undeclared(method, str(url))
        return None
    refuse_leftover()
    return provider


def open_exchange(
    provider: Provider,
    request: Outline,
    url: object,
    headers: Mapping[str, str],
    timeouts: RequestTimeouts,
    bypassed_transport: str | None = None,
) -> Exchange | None:
    """Returns None for anything but a model's or a service's request.

    `headers` must find a header by its name in lower case.
    """
    method, host, path, body = request
    asked: Request | None
    if service := provider.services.find(host, path):
        asked = services.read_request(service.name, method, host, str(url), headers.items(), body)
    else:
        asked = _wire.recognize(*request, provider.hosts)
    if asked is None:
        return None
    return provider.open(
        asked,
        timeouts=timeouts,
        sdk_retry=sdk_retry_number(provider, headers),
        key_digest=key_digest(headers),
        bypassed_transport=bypassed_transport,
    )


def wait_for_head(
    clock: Clock, exchange: Exchange, fetch: Callable[[bool], FetchResult], error_for: ErrorFor
) -> None:
    """Plays an exchange up to its headers. `fetch` is told whether it may go live."""
    with _closing_on_error(exchange):
        for step in exchange.head():
            if isinstance(step, Break):
                raise error_for(step)
            if not isinstance(step, Fetch):
                clock.wait(step)
            elif step.work:
                # This thread may have a running loop, which a sync client blocks.
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(asyncio.run, step.work()).result()
            else:
                step.result = fetch(step.live)


async def await_head(
    clock: Clock,
    exchange: Exchange,
    fetch: Callable[[bool], Awaitable[FetchResult]],
    error_for: ErrorFor,
) -> None:
    with _closing_on_error(exchange):
        # A real request always yields to the loop, so that concurrent ones overlap.
        await clock.await_(0)
        for step in exchange.head():
            if isinstance(step, Break):
                raise error_for(step)
            if not isinstance(step, Fetch):
                await clock.await_(step)
            elif step.work:
                await step.work()
            else:
                step.result = await fetch(step.live)


def read_body(clock: Clock, exchange: Exchange, error_for: ErrorFor) -> Iterator[bytes]:
    for step in exchange.body():
        if isinstance(step, bytes):
            yield step
        elif isinstance(step, Break):
            exchange.close()
            raise error_for(step)
        else:
            clock.wait(step)


async def aread_body(clock: Clock, exchange: Exchange, error_for: ErrorFor) -> AsyncIterator[bytes]:
    for step in exchange.body():
        if isinstance(step, bytes):
            yield step
            continue
        with _closing_on_error(exchange):  # httpcore closes the connection on a cancellation too.
            if isinstance(step, Break):
                raise error_for(step)
            await clock.await_(step)


@contextmanager
def _closing_on_error(exchange: Exchange) -> Iterator[None]:
    try:
        yield
    except BaseException:
        exchange.close()
        raise


def side_response(
    provider: Provider, request: Outgoing, mocked: FetchResult, error_for: ErrorFor
) -> Response | None:
    """The answer to something other than a model request, or None to send it as usual."""
    if isinstance(mocked, Fetched):
        if mocked.broke:
            raise error_for(mocked.broke)
        headers = decoded_headers(mocked.headers)
        return Response(status=mocked.status, headers=headers, chunks=(Chunk(mocked.body),))
    if provider.upstream != "live":
        if side := _wire.side_response(*request.outline, provider.hosts, provider.models_named):
            return side
        if provider.hosts.is_guarded(request.host):
            provider.refuse(
                f"Refused {request.method} {request.host}{request.path}: that is a "
                "provider's host, and the request is not one that can be simulated. Nothing was "
                "sent. Answer it with respx, vcrpy or a MockTransport."
            )
    if mocked:
        raise mocked.error
    if not provider.hosts.is_guarded(request.host):
        provider.services.note_undeclared(request.method, request.url)
    return None
