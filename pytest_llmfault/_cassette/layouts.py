"""The layouts in which tools save HTTP interactions, read into one shape."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from pytest_llmfault._cassette.compression import DECODERS, GZIP_MAGIC, decompress
from pytest_llmfault._cassette.limits import Unusable
from pytest_llmfault._model.responses import decoded_headers
from pytest_llmfault._safety.urls import shown_path

HeaderPairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Interaction:
    """One request and its response."""

    method: str
    url: str
    request_headers: HeaderPairs
    request_body: bytes
    status: int
    reason: str
    headers: HeaderPairs
    body: bytes

    def header(self, name: str) -> str:
        """The first response header of that lower-case name, if there is one."""
        return next((value for key, value in self.headers if key.lower() == name), "")

    def decompressed(self, limit: int) -> "Interaction":
        body, where = self.body, f" in the response to {shown_path(urlsplit(self.url).path)}"
        encoding = self.header("content-encoding").lower()
        # Recorders drop the header and keep the compression, or the other way round.
        if body.startswith(GZIP_MAGIC):
            body = decompress(body, "gzip", limit, where)
        elif encoding in DECODERS and not _is_text(body):
            body = decompress(body, encoding, limit, where)
        return replace(self, body=body, headers=decoded_headers(self.headers))


def without(headers: Iterable[tuple[str, str]], names: set[str]) -> HeaderPairs:
    return tuple(pair for pair in headers if pair[0].lower() not in names)


def _is_text(body: bytes) -> bool:
    return body.decode(errors="ignore").encode() == body


def read_interactions(document: Any) -> list[Interaction]:
    interactions = []
    for number, entry in enumerate(_entries(document), 1):
        try:
            interactions.append(_interaction(entry))
        except ValueError as error:
            raise Unusable(f"is cut off or damaged in interaction {number}: {error}") from None
    return interactions


def _entries(document: Any) -> list[Any]:
    match document:
        case {"interactions": list(entries)}:
            return entries
        case {"requests": list(requests), "responses": list(responses)}:
            if len(requests) == len(responses):
                pairs = zip(requests, responses, strict=True)
                return [{"request": request, "response": response} for request, response in pairs]
            raise Unusable(f"is cut off: {len(requests)} requests, {len(responses)} responses")
        case {"request": _}:
            return [document]
        case {"interactions": _} | {"requests": list()}:
            raise Unusable("is cut off or damaged: its list of interactions is not whole")
    raise Unusable("is not a vcrpy cassette: it has no `interactions`")


def _interaction(entry: Any) -> Interaction:
    request = _field(entry, dict, "request")
    response = _field(entry, dict, "response")
    url = _field(request, str, "uri", "url")
    urlsplit(url).port  # noqa: B018 (raises ValueError for a bad one)
    method = _field(request, str, "method")
    if not re.fullmatch("[A-Za-z-]+", method):
        raise ValueError(f"{method!r:.40} is not an HTTP method")
    status, reason = _status(response)
    if not response.keys() & {"body", "parsed_body", "content"} and status == 200:
        raise ValueError("the response has no `body`")
    return Interaction(
        method=method.upper(),
        url=url,
        request_headers=_headers(request),
        request_body=_body(request),
        status=status,
        reason=reason,
        headers=_headers(response),
        body=_body(response),
    )


def _field(owner: Any, kind: type, *names: str) -> Any:
    for name in names:
        if isinstance(owner, dict) and isinstance(owner.get(name), kind):
            return owner[name]
    raise ValueError(f"it has no `{names[0]}`")


def _status(response: Mapping[str, Any]) -> tuple[int, str]:
    status = response.get("status", response.get("status_code"))
    fields = status if isinstance(status, dict) else {"code": status}
    code, reason = fields.get("code"), fields.get("message")
    if code is None:
        raise ValueError("the response has no `status`")
    if not (str(code).isdecimal() and 100 <= int(code) <= 599):
        raise ValueError(f"{code!r:.40} is not an HTTP status")
    return int(code), str(reason or "")


def _headers(message: Mapping[str, Any]) -> HeaderPairs:
    headers = message.get("headers") or {}
    if not isinstance(headers, dict):
        raise ValueError("`headers` is not a mapping")
    pairs: list[tuple[str, str]] = []
    for name, given in headers.items():
        values = given if isinstance(given, list) else [given]
        pairs += ((_text(name), _text(value)) for value in values if value is not None)
    return tuple(pairs)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):  # an unquoted `x-should-retry: false`
        return str(value).lower()
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _body(message: Mapping[str, Any]) -> bytes:
    if message.get("parsed_body") is not None:
        return _as_json(message["parsed_body"])
    return _as_bytes(message.get("body", message.get("content")))


def _as_bytes(body: Any) -> bytes:
    match body:
        case None:
            return b""
        case bytes():
            return body
        case str():
            return body.encode()
        case {"string": content} | {"state": [content, *_]}:  # the second is a BytesIO
            return _as_bytes(content)
        case {"args": [list(parts)]} | [list(parts)]:  # an iterator
            return b"".join(map(_as_bytes, parts))
    return _as_json(body)


def _as_json(value: Any) -> bytes:
    try:
        return json.dumps(value, default=_text).encode()
    except TypeError as error:
        raise ValueError(f"a body is not JSON ({error})") from None
