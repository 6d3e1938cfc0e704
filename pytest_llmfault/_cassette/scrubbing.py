"""Keeps keys, cookies and account ids out of what is written."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, unquote_plus, urlsplit

from pytest_llmfault._cassette.layouts import Exchange, Headers
from pytest_llmfault._wire.documents import as_object, load

_REDACTED = "REDACTED"
_KEY_NAME = re.compile(
    r"(authorization|api[-_]?key|secret|password|signature|credentials?|(access|auth)token"
    r"|(^|[-_])(key|token|auth|sig))$",
    re.IGNORECASE,
)
_ID_NAME = re.compile(
    r"(cookie2?|(organi[sz]ation|project|workspace|account|(^|[-_])org)([-_]?id)?)$", re.IGNORECASE
)
# A body's other names, such as `prompt_cache_key`, belong to the API and hold no secret.
_KEY_FIELD = re.compile(r"api[-_]?key|authorization([-_]?token)?|access[-_]?token", re.IGNORECASE)
_KEY_SHAPE = re.compile(
    r"(?:(?<![\w-])|(?<=\\n))"
    r"(?:(?:sk-|gsk_|xai-)(?=[\w-]{0,80}\d)[\w-]{20,}|AIza[\w-]{35}(?![\w+/-]))",
    re.ASCII,
)
_ID_SHAPE = r"(?<![\w-])(?:org-|org_|proj_)[A-Za-z0-9]{20,}"
_PROJECT_IN_PATH = re.compile(r"(?<=/projects/)[^/]+", re.IGNORECASE)
# Changing these would make the request miss its own recording.
_CONVERSATION = {"messages", "system", "input", "instructions", "contents", "systemInstruction"}


class Scrubber:
    """Learns the secrets of some exchanges, removes them, and finds the keys that remain."""

    def __init__(self, exchanges: Iterable[Exchange]) -> None:
        keys = _environment_keys()
        ids: set[str] = set()
        for exchange in exchanges:
            url = urlsplit(exchange.url)
            ids.update(_PROJECT_IN_PATH.findall(url.path))
            named = [*exchange.request_headers, *exchange.headers, *parse_qsl(url.query)]
            for name, value in [*named, *_key_fields(exchange), ("password", url.password or "")]:
                if _KEY_NAME.search(name):
                    keys[value.strip().rpartition(" ")[2]] = name  # without "Bearer"
                elif _ID_NAME.search(name):
                    ids.update(_id_values(name, value))
        self._keys = {key.lower(): name for key, name in keys.items() if _is_distinctive(key)}
        self._ids = {value for value in ids if _is_distinctive(value)}

    def scrub(self, exchange: Exchange) -> Exchange:
        request_body = self._request_body(exchange.request_body)
        return replace(
            exchange,
            url=self._url(exchange.url),
            request_headers=self._headers(exchange.request_headers),
            request_body=request_body,
            headers=self._headers(exchange.headers),
            body=self._without_ids(exchange.body.decode("latin-1")).encode("latin-1"),
        )

    def leak(self, exchange: Exchange, reply: str) -> str | None:
        """Which key is where, if one is left. A stream's `reply` may spell one across events."""
        places = [
            ("the URL", unquote_plus(exchange.url)),
            *((f"the request header {name}", value) for name, value in exchange.request_headers),
            ("the request body", exchange.request_body.decode("latin-1")),
            *((f"the response header {name}", value) for name, value in exchange.headers),
            ("the response body", exchange.body.decode("latin-1").replace("\\/", "/")),
            ("the reply's text", reply),
        ]
        for place, text in places:
            lowered = text.lower()
            for key, name in self._keys.items():
                if key in lowered:
                    return f"the key from {name} appears in {place}"
            if shaped := _KEY_SHAPE.search(text):
                return f"what looks like a key ({shaped[0][:4]}...) appears in {place}"
        return None

    def _url(self, url: str) -> str:
        parts = urlsplit(url)
        query = [
            pair
            for pair in parts.query.split("&")
            if not _is_private(unquote_plus(pair.partition("=")[0]))
        ]
        return parts._replace(
            netloc=parts.netloc.rpartition("@")[2],
            path=_PROJECT_IN_PATH.sub(_REDACTED, parts.path),
            query=self._without_ids("&".join(query)),
        ).geturl()

    def _headers(self, headers: Headers) -> Headers:
        return tuple(
            (name, self._without_ids(value)) for name, value in headers if not _is_private(name)
        )

    def _request_body(self, body: bytes) -> bytes:
        fields = as_object(load(body))
        clean = {
            name: value if name in _CONVERSATION else self._field(name, value)
            for name, value in fields.items()
        }
        return body if clean == fields else json.dumps(clean).encode()

    def _field(self, name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._field(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._field(name, item) for item in value]
        if isinstance(value, str) and name != "model":
            return _REDACTED if _KEY_FIELD.fullmatch(name) else self._without_ids(value)
        return value

    def _without_ids(self, text: str) -> str:
        lowered = text.lower()
        present = sorted((id_ for id_ in self._ids if id_.lower() in lowered), key=len)
        pattern = "|".join([_ID_SHAPE, *map(re.escape, reversed(present))])
        return re.sub(pattern, _REDACTED, text, flags=re.IGNORECASE)


def masked(text: str) -> str:
    """For a message that quotes a request."""
    for key in filter(_is_distinctive, _environment_keys()):
        text = text.replace(key, "***")
    return _KEY_SHAPE.sub("***", text)


def _environment_keys() -> dict[str, str]:
    return {value: name for name, value in os.environ.items() if name.endswith("_API_KEY")}


def _is_private(name: str) -> bool:
    return bool(_KEY_NAME.search(name) or _ID_NAME.search(name))


def _is_distinctive(value: str) -> bool:
    """Whether finding the value means anything: local servers take keys such as "anything"."""
    return len(value) >= (16 if value.isalpha() else 8) and _REDACTED not in value.upper()


def _id_values(name: str, value: str) -> list[str]:
    if "cookie" not in name.lower():
        return [value]
    cookies = value.split(";")[: 1 if name.lower().startswith("set-") else None]
    return [cookie.partition("=")[2].strip() for cookie in cookies]


def _key_fields(exchange: Exchange) -> Iterator[tuple[str, str]]:
    fields = as_object(load(exchange.request_body))
    pending = [(name, value) for name, value in fields.items() if name not in _CONVERSATION]
    while pending:
        name, value = pending.pop()
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += ((name, item) for item in value)
        elif isinstance(value, str) and _KEY_FIELD.fullmatch(name):
            yield name, value
