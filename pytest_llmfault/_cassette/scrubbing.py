"""Keeps keys, cookies and account ids out of what is written."""

import base64
import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, unquote_plus, urlsplit

from pytest_llmfault._cassette.ignored_fields import map_strings
from pytest_llmfault._cassette.layouts import HeaderPairs, Interaction
from pytest_llmfault._safety import secrets, urls
from pytest_llmfault._wire.documents import as_object, load

_REDACTED = "REDACTED"

# A model call keeps only the headers and parameters that replaying, or an SDK, reads. A list of
# names to remove would not do, because gateways keep inventing names for secrets.
_CONTENT = r"content-(type|length|encoding)|transfer-encoding"
_REQUEST_HEADERS = re.compile(rf"{_CONTENT}|accept|(anthropic|openai)-(beta|version)")
_RESPONSE_HEADERS = re.compile(
    rf"{_CONTENT}|date|retry-after(-ms)?|x-should-retry|(x-|apim-)?request-id"
    r"|(x-|anthropic-)?ratelimit-(?!key)[a-z-]+|openai-(model|processing-ms|version)"
    r"|x-amzn-(errortype|requestid|bedrock-[a-z-]+)|x-ms-(deployment-name|region)"
)
# An API's own part of a path starts where it names the model, or else is the last segment.
_API_PATH = re.compile(r"/(?:models?|deployments|endpoints)/.*|/[^/]*/?$")

_ID_NAME = re.compile(
    r"(cookie2?|(organi[sz]ation|project|workspace|account|(^|[-_])org)([-_]?id)?)$", re.IGNORECASE
)
_ID_SHAPE = r"(?:org-|org_|proj_)[A-Za-z0-9]{20,}"
_PROJECT_IN_PATH = re.compile(r"(?<=/projects/)[^/]+", re.IGNORECASE)
# This is stricter than the shape that messages mask, since a match here refuses the recording.
_KEY_SHAPE = re.compile(
    rf"{secrets.KEY_START}(?<![_-])"
    r"(?:(?:sk-|gsk_|xai-|pplx-)(?=[\w-]{0,80}\d)[\w-]{20,}|AIza[\w-]{35}(?![\w+/-]))",
    re.ASCII,
)

# Changing one of these fields would make the request miss its own recording.
CONVERSATION = {
    *("chat_history", "contents", "documents", "input", "inputs", "instructions", "message"),
    *("messages", "model", "preamble", "previous_response_id", "prompt", "query", "system"),
    *("system_instruction", "systemInstruction", "texts"),
}
# Every string beneath one of these fields is a credential, or may be. They are MCP's and gateways'
# headers, Azure's and Google's authentication for a data source, and a container's secrets.
_CREDENTIALS_BENEATH = re.compile(
    r"(.*_)?(headers|auth|authentication|secrets|credentials)|auth_?config|apiAuth", re.IGNORECASE
)
# Beneath these, a JSON schema's names are the application's own and hold no values.
_SCHEMA = {"properties", "$defs", "definitions"}
_URL = re.compile(r"(https?|wss?)://\S+")


class Scrubber:
    """Learns the secrets of some interactions, removes them, and finds the keys that remain."""

    def __init__(self, interactions: Iterable[Interaction], environment: Mapping[str, str]) -> None:
        self._keys: dict[str, str] = {}  # each spelling of a key in lower case, and its source
        self._ids: set[str] = set()
        for key, variable in environment.items():
            self._learn_key(variable, key)
        for interaction in interactions:
            self._ids.update(_PROJECT_IN_PATH.findall(urlsplit(interaction.url).path))
            for name, value in _named_values(interaction):
                self._learn(name, value)
            # Called for its side effect: it learns the secrets that it would redact.
            self._cleaned_fields(interaction.request_body)
        known = [*self._keys, *filter(_is_searchable, self._ids)]
        self._secret = _whole_words([_ID_SHAPE, *map(re.escape, sorted(known, key=len)[::-1])])
        ids = sorted(filter(_is_searchable, self._ids), key=len, reverse=True)
        self._id = _whole_words([_ID_SHAPE, *map(re.escape, ids)])

    def _learn(self, name: str, value: str, *, is_suspect: bool = False) -> None:
        if isinstance(settings := load(value), dict):  # Some gateways take JSON in a header.
            map_strings(settings, self._learn)
        elif "cookie" in name.lower():
            cookies = value.split(";")
            if name.lower().startswith("set-"):
                cookies = cookies[:1]  # The other parts of a Set-Cookie header are attributes.
            for cookie in cookies:
                content = cookie.partition("=")[2].strip()
                self._ids.add(content)
                if secrets.looks_random(content):
                    self._learn_key(name, content)
        elif secrets.is_credential(name) or (
            (is_suspect or secrets.may_be_credential(name)) and secrets.looks_random(value)
        ):
            self._learn_key(name, value)
        elif _ID_NAME.search(name):
            self._ids.add(value)

    def _learn_key(self, name: str, value: str) -> None:
        scheme, _, key = value.strip().rpartition(" ")
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                self._learn_key(name, base64.b64decode(key).decode().partition(":")[2])
        elif scheme.lower() not in ("", "bearer", "token", "key", "api-key"):
            key = value.strip()
        if _is_searchable(key):
            for spelling in key, json.dumps(key)[1:-1], quote(key, safe=""):
                self._keys[spelling.lower()] = name

    def scrub(self, interaction: Interaction, *, is_model_call: bool) -> Interaction:
        """The interaction without its secrets.

        Traffic that is not a model call is replayed by other tools, which may need any header. So
        it loses only the headers and parameters whose names say that they are private.
        """

        def keeps(allowed: re.Pattern[str], name: str) -> bool:
            return bool(allowed.fullmatch(name.lower())) if is_model_call else not _is_private(name)

        def cleaned(headers: HeaderPairs, allowed: re.Pattern[str]) -> HeaderPairs:
            return tuple((n, self._id.sub(_REDACTED, v)) for n, v in headers if keeps(allowed, n))

        fields = self._cleaned_fields(interaction.request_body)
        for name in fields.keys() - CONVERSATION:
            fields[name] = map_strings(fields[name], lambda _, v: self._secret.sub(_REDACTED, v))
        is_same = fields == as_object(load(interaction.request_body))
        return replace(
            interaction,
            url=self._url(interaction.url, is_model_call),
            request_headers=cleaned(interaction.request_headers, _REQUEST_HEADERS),
            request_body=interaction.request_body if is_same else json.dumps(fields).encode(),
            headers=cleaned(interaction.headers, _RESPONSE_HEADERS),
            body=self._error(interaction.body) if interaction.status >= 400 else interaction.body,
        )

    def _url(self, url: str, is_model_call: bool) -> str:
        parts = urlsplit(url)
        path, query = parts.path, parts.query
        if is_model_call:
            start = api.start() if (api := _API_PATH.search(path)) else 0
            path = _plain_path(path[:start]) + path[start:]
            query = _parameters(query, lambda name: name in urls.PUBLIC_PARAMETERS)
        clean = parts._replace(
            path=self._secret.sub(_REDACTED, path), query=self._id.sub(_REDACTED, query)
        )
        return without_named_secrets(clean.geturl())

    def _error(self, body: bytes) -> bytes:
        """Providers name the account in their errors. A successful reply is never changed."""
        document = load(body)
        if document is None:
            return self._id.sub(_REDACTED, body.decode("latin-1")).encode("latin-1")
        clean = map_strings(document, lambda _, text: self._id.sub(_REDACTED, text))
        return body if clean == document else json.dumps(clean).encode()

    def _cleaned_fields(self, body: bytes) -> dict[str, Any]:
        return {
            name: value if name in CONVERSATION else self._field((name,), value)
            for name, value in as_object(load(body)).items()
        }

    def _field(self, path: tuple[str, ...], value: Any) -> Any:
        """The value without the credentials that the APIs define. They are learned as keys too."""
        name = path[-1]
        if name in _SCHEMA:
            return value
        if isinstance(value, dict):
            return {key: self._field((*path, key), item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._field(path, item) for item in value]
        if not isinstance(value, str) or name == "type":
            return value
        is_azure_key = name == "key" and path[0] in ("data_sources", "dataSources")
        if is_azure_key or secrets.is_credential(name):
            self._learn_key(name, value)
            return _REDACTED
        if any(map(_CREDENTIALS_BENEATH.fullmatch, path)):
            self._learn(name, value, is_suspect=True)
            return _REDACTED
        return self._server_address(value) if _URL.fullmatch(value) else value

    def _server_address(self, url: str) -> str:
        """An MCP server may take its key in any part of its URL, so only plain words remain."""
        scheme, _, rest = url.partition("://")
        address, *tail = re.split("[?#]", rest, maxsplit=1)
        authority, *segments = address.split("/")
        login, _, host = authority.rpartition("@")
        self._learn("password", login.partition(":")[2])
        for part in [*segments, *(value for _, value in parse_qsl("".join(tail)))]:
            self._learn("a server's URL", part, is_suspect=True)
        return f"{scheme}://{host}{_plain_path(address.removeprefix(authority))}"

    def leak(self, interaction: Interaction, reply: str) -> str | None:
        """Says which key remains and where, or returns None.

        `reply` is the assembled text, because a stream may split a key across events.
        """
        places = [
            ("the URL", unquote(interaction.url)),
            *((f"the request header {name}", value) for name, value in interaction.request_headers),
            ("the request body", interaction.request_body.decode(errors="replace")),
            ("the status line", interaction.reason),
            *((f"the response header {name}", value) for name, value in interaction.headers),
            ("the response body", interaction.body.decode(errors="replace")),
            ("the reply's text", reply),
        ]
        for place, text in places:
            lowered = text.replace("\\/", "/").lower()
            for key, name in self._keys.items():
                if key in lowered:
                    return f"the key from {name} appears in {place}"
            if shaped := _KEY_SHAPE.search(text):
                return f"what looks like a key ({shaped[0][:4]}...) appears in {place}"
        return None


def without_named_secrets(url: str) -> str:
    """What every URL loses: its login, its fragment, a project, and parameters named as private."""
    parts = urlsplit(url)
    return parts._replace(
        netloc=parts.netloc.rpartition("@")[2],
        path=_PROJECT_IN_PATH.sub(_REDACTED, parts.path),
        query=_parameters(parts.query, lambda name: not _is_private(name)),
        fragment="",
    ).geturl()


def _parameters(query: str, keeps: Callable[[str], bool]) -> str:
    return "&".join(p for p in query.split("&") if keeps(unquote_plus(p.partition("=")[0])))


def _plain_path(path: str) -> str:
    return "/".join(segment if urls.is_plain(segment) else _REDACTED for segment in path.split("/"))


def _named_values(interaction: Interaction) -> Iterator[tuple[str, str]]:
    url = urlsplit(interaction.url)
    yield from (*interaction.request_headers, *interaction.headers, *parse_qsl(url.query))
    yield "password", unquote(url.password or "")


def _whole_words(patterns: list[str]) -> re.Pattern[str]:
    return re.compile(rf"(?<![A-Za-z0-9])(?:{'|'.join(patterns)})(?![A-Za-z0-9])", re.IGNORECASE)


def _is_private(name: str) -> bool:
    return secrets.may_be_credential(name) or bool(_ID_NAME.search(name))


def _is_searchable(value: str) -> bool:
    return secrets.is_distinctive(value) and _REDACTED not in value.upper()
