"""The errors and headers of a provider whose limits the traffic has really reached."""

import math
from dataclasses import replace
from datetime import UTC, datetime

from pytest_llmfault._model.catalogue import KINDS
from pytest_llmfault._model.faults import has_trait
from pytest_llmfault._model.markers import stamp_for
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.responses import Response
from pytest_llmfault._wire.dialects import dialect_of
from pytest_llmfault._wire.errors import catalogued, duration, write_error

_Allowance = tuple[int, int, float]  # the limit, what remains of it, the seconds until it resets


def over_limit(
    request: Request, kind: str, *, limit: int, used: int, requested: int, retry_after: float | None
) -> Response:
    """The error of `kind`, quoting these numbers."""
    error = replace(catalogued(kind), retry_after=retry_after)
    stamp = stamp_for(0, request, kind)
    response = write_error(request, kind, error, stamp, limit=limit, used=used, requested=requested)
    headers: dict[str, str] = {}
    fault = KINDS[kind](retry_after=retry_after)
    if has_trait(fault, "counts_requests") or has_trait(fault, "counts_tokens"):
        unit = "tokens" if has_trait(fault, "counts_tokens") else "requests"
        headers = _headers(request, unit, limit=str(limit), remaining=str(max(limit - used, 0)))
    return replace(response, headers=(*response.headers, *headers.items()), fault=fault)


def limit_headers(
    request: Request, *, requests: _Allowance | None, tokens: _Allowance | None, wall_now: float
) -> tuple[tuple[str, str], ...]:
    """The headers in which the provider reports what is left of its limits."""
    headers: dict[str, str] = {}
    allowances = {"requests": requests, "tokens": tokens}
    if tokens and dialect_of(request).limit_headers == "anthropic":
        # Only input is limited here. Output reports the same limit, with none of it used.
        allowances |= {"input-tokens": tokens, "output-tokens": (tokens[0], tokens[0], 0)}
    for unit, allowance in allowances.items():
        if allowance is None:
            continue
        limit, remaining, seconds = allowance
        # The reset is rounded up, so that a client which waits until then is never early.
        if dialect_of(request).limit_headers == "anthropic":
            instant = datetime.fromtimestamp(math.ceil(wall_now + seconds), UTC)
            reset = f"{instant:%Y-%m-%dT%H:%M:%SZ}"
        else:
            reset = duration(math.ceil(round(seconds * 1000, 6)) / 1000)
        headers |= _headers(request, unit, limit=str(limit), remaining=str(remaining), reset=reset)
    return tuple(headers.items())


def _headers(request: Request, unit: str, **values: str) -> dict[str, str]:
    match dialect_of(request).limit_headers:
        case "openai":
            return {f"x-ratelimit-{name}-{unit}": value for name, value in values.items()}
        case "anthropic":
            return {f"anthropic-ratelimit-{unit}-{name}": value for name, value in values.items()}
    return {}
