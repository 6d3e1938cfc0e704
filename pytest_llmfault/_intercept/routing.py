"""What becomes of a request, whichever library sent it: simulated, answered, refused or passed."""

import sys
from collections.abc import Awaitable, Callable, Mapping
from types import FrameType

from pytest_llmfault import _wire
from pytest_llmfault._clock import refuse_leftover
from pytest_llmfault._intercept import backstop
from pytest_llmfault._intercept.patches import active_provider
from pytest_llmfault._intercept.upstream import Miss, Outgoing, Outline
from pytest_llmfault._model.events import RequestTimeouts
from pytest_llmfault._model.keys import key_digest
from pytest_llmfault._model.responses import Chunk, Response
from pytest_llmfault._provider import Break, Exchange, Fetched, Provider

__tracebackhide__ = True

ErrorFor = Callable[[Break], Exception]

# These describe the body as it was on the wire, and a fetch has decoded it.
_STALE = ("content-encoding", "content-length", "transfer-encoding")


def provider_for(method: str, host: str, path: str) -> Provider | None:
    """The active provider, unless the request is none of its business."""
    provider = active_provider()
    if provider is None or backstop.is_fetching() or host in provider.listening:
        return None
    if not _wire.may_be_llm(method, path) and not provider.hosts.is_guarded(host):
        return None
    refuse_leftover()
    return provider


def open_exchange(
    provider: Provider,
    request: Outline,
    headers: Mapping[str, str],
    timeouts: RequestTimeouts,
    bypassed_transport: str | None = None,
) -> Exchange | None:
    """None for anything but a model request. `headers` must ignore case."""
    asked = _wire.recognize(*request, provider.hosts)
    if asked is None:
        return None
    return provider.open(
        asked,
        timeouts=timeouts,
        sdk_retry=_sdk_retry(headers),
        key_digest=key_digest(headers),
        bypassed_transport=bypassed_transport,
    )


def supply(exchange: Exchange, fetched: Fetched | Miss | None) -> None:
    if isinstance(fetched, Miss):
        reason = f"The test's vcrpy cassette has no such request.\n{fetched.error}"
        exchange.supply(None, miss=reason)
    else:
        exchange.supply(fetched)


async def await_head(
    provider: Provider,
    exchange: Exchange,
    afetch: Callable[..., Awaitable[Fetched | Miss | None]],
    error_for: ErrorFor,
) -> None:
    """Plays an exchange up to its headers."""
    try:
        # A real request always yields to the loop, so that concurrent ones overlap.
        await provider.clock.await_(0)
        for step in exchange.head():
            if isinstance(step, Break):
                raise error_for(step)
            if isinstance(step, str):
                supply(exchange, await afetch(live=exchange.may_go_live))
            else:
                await provider.clock.await_(step)
    except BaseException:
        exchange.close()
        raise


def side_response(
    provider: Provider, request: Outgoing, mocked: Fetched | Miss | None, error_for: ErrorFor
) -> Response | None:
    """The answer to something other than a model request. None: send it as usual."""
    if isinstance(mocked, Fetched):
        if mocked.broke:
            raise error_for(mocked.broke)
        headers = tuple(pair for pair in mocked.headers if pair[0].lower() not in _STALE)
        return Response(status=mocked.status, headers=headers, chunks=(Chunk(mocked.body),))
    if provider.upstream != "live":
        if side := _wire.side_response(*request.outline, provider.hosts):
            return side
        if provider.hosts.is_guarded(request.host):
            provider.refuse(
                f"Refused {request.method} {request.host}{request.path}: that is a "
                "provider's host, and the request is not one that can be simulated. Nothing was "
                "sent. Answer it with respx, vcrpy or a MockTransport."
            )
    if mocked:
        raise mocked.error
    return None


def _sdk_retry(headers: Mapping[str, str]) -> int:
    if (count := headers.get("x-stainless-retry-count", "")).isdecimal():
        return int(count)
    # Older SDKs send no count, but they retry by recursion.
    depth = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        depth += code.co_name == "_retry_request" and code.co_filename.endswith("_base_client.py")
        frame = frame.f_back
    return depth
