"""A file's model calls, each with what a request must have in common with it."""

import json
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from pytest_llmfault import _wire
from pytest_llmfault._cassette import limits
from pytest_llmfault._cassette.layouts import Exchange
from pytest_llmfault._cassette.volatile import Volatile
from pytest_llmfault._model.messages import Message, Request, ToolCall
from pytest_llmfault._model.responses import Response
from pytest_llmfault._wire.sse import is_stream

# Fits every API, so that a recording without a request body is known by its path alone.
_ANY_BODY = b'{"model": "unknown", "messages": [], "input": [], "contents": [], "max_tokens": 1}'
_NO_BODY = (b"", b"{}", b"null")
# With these, the Responses API takes a part of the conversation from its own store.
_STORED = ("previous_response_id", "prompt")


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
        return _wire.adopt(self.request, exchange.status, exchange.headers, exchange.body)


@dataclass(frozen=True)
class Matcher:
    # Left out of a cache's key: it names providers, and providers play no part in a match.
    hosts: _wire.Hosts = field(compare=False)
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
            if request := self.request(exchange):
                plain = exchange.decompressed(room)
                room -= len(plain.body)
                yield self._recording(plain, request)

    def request(self, exchange: Exchange) -> Request | None:
        url = urlsplit(exchange.url)
        host = url.netloc.rpartition("@")[2].lower()
        host = host.removesuffix(":443" if url.scheme == "https" else ":80")
        body = _ANY_BODY if exchange.request_body in _NO_BODY else exchange.request_body
        return _wire.recognize(exchange.method, host, unquote(url.path), body, self.hosts)

    def _recording(self, exchange: Exchange, request: Request) -> Recording:
        if exchange.request_body not in _NO_BODY:
            return Recording(exchange, request, self.match(request))
        request = replace(request, stream=request.stream or is_stream(exchange.body))
        return Recording(exchange, request, Match(unknown_subject(request), request.stream, 0, ""))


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
            turns.append(Turn(message.role, message.content, tuple(extras)))
    return tuple(turns)


def _signature(call: ToolCall) -> str:
    return f"{call.name}({_canonical(call.arguments)})"


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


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
