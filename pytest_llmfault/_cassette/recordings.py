"""A file's model calls, each with what a request must have in common with it."""

import json
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from pytest_llmfault import _wire
from pytest_llmfault._cassette import limits
from pytest_llmfault._cassette.layouts import Exchange, Headers
from pytest_llmfault._cassette.volatile import Volatile
from pytest_llmfault._model.messages import Message, Request, ToolCall
from pytest_llmfault._model.responses import Response
from pytest_llmfault._wire.documents import JSON_TYPE, load
from pytest_llmfault._wire.sse import STREAM_TYPE, is_stream

# Fits every API, so that a recording without a request body is known by its path alone.
_ANY_BODY = b'{"model": "unknown", "messages": [], "input": [], "contents": [], "max_tokens": 1}'
_NO_BODY = re.compile(rb"\W{0,9}(null|redacted|filtered|removed)?\W{0,9}", re.IGNORECASE)
# With these, the Responses API takes a part of the conversation from its own store.
_STORED = ("previous_response_id", "prompt")
_canonical = json.JSONEncoder(sort_keys=True, ensure_ascii=False).encode


class Turn(NamedTuple):
    role: str
    content: str
    extras: tuple[str, ...]  # tool calls, the call that it answers, attachments


class Subject(NamedTuple):
    """What a request and a recording must share."""

    api: str
    model: str
    turns: tuple[Turn, ...] | None  # None: the recorder kept no request body


class Match(NamedTuple):
    """A subject, and what tells the recordings of one subject apart."""

    subject: Subject
    stream: bool
    body: int
    host: str

    def groups(self) -> Iterator[Hashable]:
        """The keys of ever wider groups of recordings."""
        return (self[:size] for size in (4, 3, 2, 1))


@dataclass(eq=False)
class Recording:
    exchange: Exchange
    request: Request
    match: Match

    @cached_property
    def response(self) -> Response:
        exchange = self.exchange
        return _wire.adopt(self.request, exchange.status, _typed(exchange), exchange.body)


@dataclass(frozen=True)
class Matcher:
    hosts: _wire.Hosts
    volatile: Volatile

    def match(self, request: Request) -> Match:
        body = self.volatile.strip(request.body)
        steady = self._reread(request, body) if self.volatile else request
        stored = [Turn(name, _canonical(body[name]), ()) for name in _STORED if body.get(name)]
        subject = Subject(request.api, steady.model, (*stored, *_turns(steady.messages)))
        return Match(subject, request.stream, hash(_canonical(body)), request.host)

    def _reread(self, request: Request, body: Mapping[str, Any]) -> Request:
        # A body that lacked `model` or `messages` altogether would not be recognised.
        blanks = {key: type(value)() for key, value in request.body.items()}
        text = json.dumps({**blanks, "model": request.model, **body}).encode()
        steady = _wire.recognize("POST", request.host, request.path, text, self.hosts) or request
        return replace(steady, model="") if ("model",) in self.volatile.paths else steady

    def recordings(self, exchanges: Iterable[Exchange]) -> Iterator[Recording]:
        """The model calls among the exchanges. Other traffic is not even decompressed."""
        room = limits.MAX_BYTES
        for exchange in exchanges:
            if request := self._request(exchange):
                plain = exchange.decompressed(room)
                room -= len(plain.body)
                yield self._recording(plain, request)

    def _request(self, exchange: Exchange) -> Request | None:
        url = urlsplit(exchange.url)
        host = url.netloc.rpartition("@")[2].lower()
        host = host.removesuffix(":443" if url.scheme == "https" else ":80")
        read = partial(_wire.recognize, exchange.method, host, unquote(url.path), hosts=self.hosts)
        body = exchange.request_body
        request = read(_ANY_BODY if _NO_BODY.fullmatch(body) else body)
        # The provider understood it, so the damage came later. Skipping it would shift repeats.
        answered = request is None and exchange.status == 200 and body.startswith(b"{")
        if answered and read(_ANY_BODY) and load(body) is None:
            start = body[:60].decode(errors="replace")
            raise limits.Unusable(f"has a request body that is not valid JSON: {start!r}..")
        return request

    def _recording(self, exchange: Exchange, request: Request) -> Recording:
        if not _NO_BODY.fullmatch(exchange.request_body):
            return Recording(exchange, request, self.match(request))
        request = replace(request, stream=request.stream or is_stream(exchange.body))
        return Recording(exchange, request, Match(unknown_subject(request), request.stream, 0, ""))


def _typed(exchange: Exchange) -> Headers:
    """The headers, with the content type that a recorder dropped, redacted or got wrong."""
    others = tuple(pair for pair in exchange.headers if pair[0].lower() != "content-type")
    given = next((value for name, value in exchange.headers if name.lower() == "content-type"), "")
    if is_stream(exchange.body) and "event-stream" not in given:
        return STREAM_TYPE, *others
    if "/" not in given and exchange.body.lstrip().startswith((b"{", b"[")):
        return JSON_TYPE, *others
    return exchange.headers


def unknown_subject(request: Request) -> Subject:
    return Subject(request.api, "", None)


def _turns(messages: Iterable[Message]) -> tuple[Turn, ...]:
    # Frameworks make up random call ids, so only the pairing of calls and results counts.
    numbers: dict[str | None, int] = {}

    def number(call_id: str | None) -> int:
        return numbers.setdefault(call_id, len(numbers) + 1)

    turns = []
    for message in messages:
        extras = [f"call {number(call.id)}: {_signature(call)}" for call in message.tool_calls]
        if message.tool_call_id:
            extras.append(f"result of call {number(message.tool_call_id)}")
        extras += (f"attachment {digest}" for digest in message.attachments)
        if message.content or extras:
            turns.append(Turn(message.role, _content(message), tuple(extras)))
    return tuple(turns)


def _content(message: Message) -> str:
    """The text, but for the key order and spacing of a tool's JSON."""
    result = load(message.content) if message.role == "tool" else None
    return _canonical(result) if isinstance(result, dict | list) else message.content


def _signature(call: ToolCall) -> str:
    return f"{call.name}({_canonical(call.arguments)})"


class Index:
    """Recordings in their recorded order, and grouped for lookup."""

    def __init__(self, recordings: Iterable[Recording] = ()) -> None:
        self.recordings: list[Recording] = []
        self.groups: dict[Hashable, list[Recording]] = {}
        for recording in recordings:
            self.add(recording)

    def add(self, recording: Recording) -> None:
        self.recordings.append(recording)
        for key in recording.match.groups():
            self.groups.setdefault(key, []).append(recording)
