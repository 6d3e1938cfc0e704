"""Writes an HTTP error in the dialect of the provider that was called."""

import math
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal

from pytest_llmfault._model.catalogue import KINDS, traits_of
from pytest_llmfault._model.faults import ErrorStatus
from pytest_llmfault._model.messages import Reply, Request
from pytest_llmfault._model.responses import Chunk, Response
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.dialects import Wording, dialect_of
from pytest_llmfault._wire.documents import Json, dump, load
from pytest_llmfault._wire.replies import completed, ok_headers, render
from pytest_llmfault._wire.tokens import estimate_tokens

# The limits of OpenAI's lowest paid tier.
_USUAL_RPM = 500
_USUAL_TPM = 30_000


def write_error(
    request: Request,
    kind: str,
    error: ErrorStatus,
    stamp: str,
    *,
    is_custom: bool = False,
    **facts: object,
) -> Response:
    """`facts` are the values that the provider's message quotes."""
    wording = worded(request, kind, error, facts)
    return write_worded(request, wording, error, stamp, is_custom=is_custom)


def write_worded(
    request: Request, wording: Wording, error: ErrorStatus, stamp: str, *, is_custom: bool = False
) -> Response:
    if wording.as_blocked_reply:
        return render(request, Reply(finish="refusal"), stamp)
    dialect = dialect_of(request)
    content_type = wording.content_type
    if error.body is not None:
        content_type, data = given_body(error.body)
    elif content_type == "text/html":
        data = wording.message.encode()
    else:
        body = dialect.body(wording, f"req_{stamp}")
        if wording.in_stream and request.stream and error.retry_after is None:
            return _in_stream(request, body, stamp)
        data = dump(body)

    headers = {"content-type": content_type}
    # An HTML page comes from a proxy, which sends none of these headers.
    if content_type != "text/html":
        headers[dialect.id_header] = f"req_{stamp}"
        headers |= dialect.headers(wording)
        if dialect.says_should_retry and not is_custom:
            retried = wording.status in (408, 409, 429) or wording.status >= 500
            headers["x-should-retry"] = "true" if retried else "false"
    in_body = dialect.retry_after == "body" and error.body is None and content_type != "text/html"
    if error.retry_after is not None and not in_body and (dialect.retry_after or is_custom):
        headers |= _retry_headers(error.retry_after)
    headers |= {name.lower(): value for name, value in error.headers.items()}
    return Response(status=wording.status, headers=tuple(headers.items()), chunks=(Chunk(data),))


def catalogued(kind: str) -> ErrorStatus:
    error = KINDS[kind]().effect
    assert isinstance(error, ErrorStatus)
    return error


def failure_body(request: Request, stamp: str) -> Json:
    """The error with which the provider gives up after its 200."""
    dialect = dialect_of(request)
    kind = dialect.stream_error
    body = dialect.body(worded(request, kind, catalogued(kind), {}), f"req_{stamp}")
    # Mistral's flat form is known only from errors that have a status of their own.
    return {"error": body} if body.get("object") == "error" else body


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


def worded(
    request: Request, kind: str | Wording, error: ErrorStatus, facts: Mapping[str, object]
) -> Wording:
    """The dialect's wording of a kind, or a given wording, with its blanks filled in."""
    dialect, values = dialect_of(request), {"model": request.model, **facts}
    if isinstance(kind, Wording):
        wording = kind
    elif found := dialect.wordings.get(f"{kind}/{request.api}") or dialect.wordings.get(kind):
        wording, values = found, _plausible_numbers(request, kind) | values
    else:
        wording = Wording(error.status, "{message}")
        values["message"] = error.message
    param = wording.param and wording.param.format_map(values)
    wording = replace(wording, message=wording.message.format_map(values), param=param)
    if error.retry_after is None or dialect.retry_after is None:
        return wording
    seconds = _decimal(error.retry_after)
    advice = wording.wait.format(wait=duration(error.retry_after), seconds=seconds)
    extra = dict(wording.extra)
    if dialect.retry_after == "body":
        info = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{seconds}s"}
        extra["details"] = [*extra.get("details", ()), info]
    return replace(wording, message=wording.message + advice, extra=extra)


def _plausible_numbers(request: Request, kind: str) -> dict[str, int]:
    """Numbers that agree with the request, for an application that reads them to recover."""
    tokens = max(estimate_tokens(request), 2)
    traits = traits_of(kind)
    if "oversized" in traits:  # Dropping a quarter of the request makes it fit.
        return {"limit": tokens * 3 // 4, "used": 0, "requested": tokens}
    if "counts_tokens" in traits:  # The limit is spent, and would have had room for the request.
        limit = max(_USUAL_TPM, 2 * tokens)
        return {"limit": limit, "used": limit, "requested": tokens}
    return {"limit": _USUAL_RPM, "used": _USUAL_RPM, "requested": 1}


def given_body(body: Mapping[str, object] | str | bytes) -> tuple[str, bytes]:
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
