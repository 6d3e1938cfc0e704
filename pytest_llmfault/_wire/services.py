"""A service's traffic as bytes: reads its requests, and writes and damages its responses."""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from http import HTTPStatus
from urllib.parse import parse_qsl, unquote, urlsplit

from pytest_llmfault import faults
from pytest_llmfault._model.faults import (
    BadBody,
    Crash,
    Delay,
    ErrorStatus,
    Fault,
    NoResponse,
    StreamBreak,
    Trickle,
    has_trait,
)
from pytest_llmfault._model.messages import Message
from pytest_llmfault._model.responses import Chunk, Response, decoded_headers
from pytest_llmfault._model.services import SERVICE, Headers, ServiceRequest, request_line
from pytest_llmfault._model.stamps import STAMP
from pytest_llmfault._wire.classification import retry_after_in
from pytest_llmfault._wire.damage import PAGE, keep_alives
from pytest_llmfault._wire.documents import JSON_TYPE, dump, load
from pytest_llmfault._wire.errors import given_body

# The other kinds of error are told apart by a provider's wording, which a service does not have.
_BY_STATUS = {
    429: faults.rate_limit,
    500: faults.server_error,
    502: faults.bad_gateway,
    503: faults.unavailable,
    504: faults.gateway_timeout,
    400: faults.bad_request,
    401: faults.auth_error,
    403: faults.permission_denied,
    413: faults.request_too_large,
}
_STATUS_KINDS = {*(make().kind for make in _BY_STATUS.values()), faults.overloaded().kind}
_BOUNDARY = re.compile(r'boundary="?([^";]+)')


def read_request(
    name: str, method: str, host: str, url: str, headers: Iterable[tuple[str, str]], content: bytes
) -> ServiceRequest:
    parts, named = urlsplit(url), Headers(headers)
    path, method = unquote(parts.path) or "/", method.upper()
    asked = STAMP.sub("", payload_of(url, named, content))
    digest = hashlib.sha256(f"{name} {path} {asked}".encode()).hexdigest()[:16]
    return ServiceRequest(
        provider=SERVICE,
        host=host,
        path=path,
        api="http",
        model=name,
        stream=False,
        # As one turn, a request is told from its retries in the same way as a model's.
        messages=(Message("user", request_line(method, url), attachments=(digest,)),),
        method=method,
        url=url,
        query=dict(parse_qsl(parts.query, keep_blank_values=True)),
        headers=named,
        content=content,
        body=_parsed(named, content),
    )


def payload_of(url: str, headers: Headers, content: bytes) -> str:
    """A request's query and body as text in which stamps can be found."""
    text = f"{urlsplit(url).query}\n{content.decode('latin-1')}"
    if boundary := _BOUNDARY.search(headers.get("content-type", "")):
        text = text.replace(boundary[1], "")
    return text.replace("%3A", ":")


def _parsed(headers: Headers, content: bytes) -> object:
    # aiohttp and requests send no type, or a wrong one, with JSON that was serialised by hand.
    if (document := load(content)) is not None:
        return document
    if "x-www-form-urlencoded" in headers.get("content-type", ""):
        return dict(parse_qsl(content.decode(errors="replace"), keep_blank_values=True))
    return content or None


def why_inapplicable(fault: Fault) -> str | None:
    match fault.effect:
        case ErrorStatus() if fault.kind in _STATUS_KINDS or has_trait(fault, "custom"):
            return None
        case NoResponse() | Trickle() | Delay() | Crash():
            return None
        case BadBody(form="html" | "malformed") | StreamBreak(form="cut" | "stall"):
            return None
    return "only a model fails in that way. For a service's own error, use faults.http(...)"


def reaches_service(fault: Fault) -> bool:
    """Whether the service gets to do its work before the fault strikes."""
    match fault.effect:
        case Delay() | StreamBreak() | BadBody(form="malformed") | Crash(after=True):
            return True
    return has_trait(fault, "does_work")


def render(value: object) -> Response:
    """A healthy 200 with a JSON value."""
    return adopt(200, [JSON_TYPE], json.dumps(value).encode())


def adopt(status: int, headers: Iterable[tuple[str, str]], body: bytes) -> Response:
    """A response that the service itself gave."""
    kept = (*decoded_headers(headers), ("content-length", str(len(body))))
    fault = None
    # Any other status, such as a 404 or a 409, is an answer to the question that was asked.
    if status >= 500 or status in (408, 429):
        wait = retry_after_in(Headers(kept), "")
        make = _BY_STATUS.get(status)
        fault = make(retry_after=wait) if make else faults.http(min(status, 599), retry_after=wait)
    return Response(status=status, headers=kept, chunks=(Chunk(body),), fault=fault)


def apply(fault: Fault, healthy: Response | None) -> Response:
    """The response under `fault`. It is given the `healthy` one if it `reaches_service`."""
    match fault.effect, healthy:
        case ErrorStatus() as error, _:
            return _error(error)
        case NoResponse(ending), _:
            return Response(status=None, ending=ending)
        case Trickle(seconds), _:
            return Response(status=200, headers=(JSON_TYPE,), chunks=keep_alives(b"\n", seconds))
        case BadBody(form="html"), _:
            return adopt(200, [("content-type", "text/html")], PAGE)
        case Delay(seconds), Response() as whole:
            return replace(whole, delay=seconds)
        case BadBody(), Response() as whole:
            return adopt(200, [JSON_TYPE], b'{"' + whole.body[: len(whole.body) // 2].strip(b'{"}'))
        case StreamBreak(form, after), Response() as whole:
            half = whole.body[: len(whole.body) // 2] if after else b""
            return Response(
                status=whole.status,
                headers=decoded_headers(whole.headers),
                chunks=(Chunk(half),) if half else (),
                ending="cut" if form == "cut" else "stall",
            )
    raise ValueError(f"{fault!r} does not change a service's response.")


def _error(error: ErrorStatus) -> Response:
    if error.body is not None:
        content_type, data = given_body(error.body)
    elif error.status in (HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT):
        content_type, data = "text/html", f"<html><h1>{error.message}</h1></html>".encode()
    else:
        content_type, data = "application/json", dump({"error": f"{error.message} (simulated)"})
    headers = {"content-type": content_type}
    if error.retry_after is not None:
        headers["retry-after"] = str(math.ceil(error.retry_after))
    headers |= {name.lower(): value for name, value in error.headers.items()}
    return replace(adopt(error.status, headers.items(), data), fault=None)
