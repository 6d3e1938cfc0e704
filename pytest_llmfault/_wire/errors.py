"""Writes an HTTP error in the dialect of the provider that was called."""

import math
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal

from pytest_llmfault._model.catalogue import KINDS
from pytest_llmfault._model.faults import ErrorStatus
from pytest_llmfault._model.messages import Reply, Request
from pytest_llmfault._model.responses import Chunk, Response
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.dialects import Shape, dialect_of
from pytest_llmfault._wire.documents import Json, dump, load
from pytest_llmfault._wire.replies import completed, ok_headers
from pytest_llmfault._wire.tokens import estimate_tokens


def write_error(
    request: Request, kind: str, error: ErrorStatus, stamp: str, **facts: object
) -> Response:
    """`facts` are the values that the provider's message quotes."""
    dialect = dialect_of(request)
    shape = _worded(request, kind, error, facts)
    content_type = shape.content_type
    if error.body is not None:
        content_type, data = _given_body(error.body)
    elif content_type == "text/html":
        data = shape.message.encode()
    else:
        body = dialect.body(shape, f"req_{stamp}")
        if shape.in_stream and request.stream and error.retry_after is None:
            return _in_stream(request, body, stamp)
        data = dump(body)

    headers = {"content-type": content_type}
    if content_type != "text/html":  # a page comes from a proxy, which knows none of this
        headers[dialect.id_header] = f"req_{stamp}"
        if dialect.says_should_retry and kind != "http":
            retried = shape.status in (408, 409, 429) or shape.status >= 500
            headers["x-should-retry"] = "true" if retried else "false"
    in_body = dialect.retry_after == "body" and error.body is None and content_type != "text/html"
    if error.retry_after is not None and not in_body:
        headers |= _retry_headers(error.retry_after)
    headers |= {name.lower(): value for name, value in error.headers.items()}
    return Response(status=shape.status, headers=tuple(headers.items()), chunks=(Chunk(data),))


def catalogued(kind: str) -> ErrorStatus:
    error = KINDS[kind]().effect
    assert isinstance(error, ErrorStatus)
    return error


def failure_body(request: Request, stamp: str) -> Json:
    """The error with which the provider gives up after its 200."""
    dialect = dialect_of(request)
    kind = dialect.stream_error
    return dialect.body(_worded(request, kind, catalogued(kind), {}), f"req_{stamp}")


def duration(seconds: float) -> str:
    """As OpenAI writes one: 6ms, 11.75s, 1m30s."""
    if 0 < seconds < 1:
        return f"{_decimal(seconds, 1000)}ms"
    rest = Decimal(repr(seconds)) - int(seconds // 60) * 60
    hours, minutes = divmod(int(seconds // 60), 60)
    larger = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return f"{larger}{rest.normalize():f}s"


def _decimal(number: float, factor: int = 1) -> str:
    return f"{(Decimal(repr(number)) * factor).normalize():f}"


def _retry_headers(seconds: float) -> dict[str, str]:
    # Retry-After holds whole seconds, and applications rightly call int() on it.
    headers = {"retry-after": str(math.ceil(seconds))}
    if seconds % 1:
        headers["retry-after-ms"] = _decimal(seconds, 1000)
    return headers


def _worded(request: Request, kind: str, error: ErrorStatus, facts: Mapping[str, object]) -> Shape:
    dialect = dialect_of(request)
    shape = dialect.shapes.get(f"{kind}/{request.api}") or dialect.shapes.get(kind)
    if shape is None:
        shape = Shape(error.status, error.message)
    else:
        values = {"model": request.model, **_plausible_numbers(request, kind), **facts}
        shape = replace(shape, message=shape.message.format_map(values))
    if error.retry_after is None:
        return shape
    seconds = _decimal(error.retry_after)
    advice = shape.wait.format(wait=duration(error.retry_after), seconds=seconds)
    extra = dict(shape.extra)
    if dialect.retry_after == "body":
        info = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{seconds}s"}
        extra["details"] = [*extra.get("details", ()), info]
    return replace(shape, message=shape.message + advice, extra=extra)


def _plausible_numbers(request: Request, kind: str) -> dict[str, int]:
    """Numbers that agree with the request, for an application that reads them to recover."""
    tokens = max(estimate_tokens(request), 2)
    if kind == "token_rate_limit":
        limit = max(30_000, 2 * tokens)
        return {"limit": limit, "used": limit, "requested": tokens}
    if kind in ("context_overflow", "exceeds_token_limit"):
        return {"limit": tokens * 3 // 4, "used": 0, "requested": tokens}
    return {"limit": 500, "used": 500, "requested": 1}


def _given_body(body: Mapping[str, object] | str | bytes) -> tuple[str, bytes]:
    if isinstance(body, Mapping):
        return "application/json", dump(dict(body))
    data = body.encode() if isinstance(body, str) else body
    if load(data) is not None:
        return "application/json", data
    return "text/html" if data.lstrip().startswith(b"<") else "text/plain", data


def _in_stream(request: Request, body: Json, stamp: str) -> Response:
    nothing = completed(request, Reply(finish=None), stamp)
    chunks = APIS[request.api].write_error_events(request, body, "nested", (), nothing)
    return Response(status=200, headers=ok_headers(request, stamp), chunks=tuple(chunks))
