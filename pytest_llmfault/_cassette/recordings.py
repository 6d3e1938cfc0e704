"""A file's model calls, and the rules by which a request matches one of them."""

import base64
import json
import re
import struct
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from pytest_llmfault import _wire
from pytest_llmfault._cassette import aws_accounts, limits
from pytest_llmfault._cassette.ignored_fields import IgnoredFields
from pytest_llmfault._cassette.layouts import HeaderPairs, Interaction, without
from pytest_llmfault._model.markers import stamp_for
from pytest_llmfault._model.messages import Message, Request
from pytest_llmfault._model.responses import Response
from pytest_llmfault._wire.apis.embeddings import pack_vector
from pytest_llmfault._wire.documents import JSON_TYPE, load
from pytest_llmfault._wire.framing import SSE

# A body that is valid for every API. It lets a recording with no request body be recognised by its
# path.
_ANY_BODY = b'{"model": "unknown", "messages": [], "input": [], "contents": [], "max_tokens": 1}'
_NO_BODY = re.compile(rb"\W{0,9}(null|redacted|filtered|removed)?\W{0,9}", re.IGNORECASE)
# With these, the Responses API takes a part of the conversation from its own store.
_STORED = ("previous_response_id", "prompt")
_canonical = json.JSONEncoder(sort_keys=True, ensure_ascii=False).encode


class MatchedMessage(NamedTuple):
    """The parts of a message that must be equal for a request to match a recording."""

    role: str
    content: str
    extras: tuple[str, ...]  # tool calls, the call that it answers, attachments


class Conversation(NamedTuple):
    """What a request and a recording must share."""

    api: str
    model: str
    turns: tuple[MatchedMessage, ...] | None  # None: the recorder kept no request body


class Match(NamedTuple):
    """A conversation, and what tells the recordings of one conversation apart."""

    conversation: Conversation
    stream: bool
    body: int
    host: str

    def groups(self) -> Iterator[Hashable]:
        """The keys of ever wider groups of recordings."""
        return (self[:size] for size in range(len(self), 0, -1))


@dataclass(eq=False)
class Recording:
    interaction: Interaction
    request: Request
    match: Match

    @cached_property
    def response(self) -> Response:
        interaction = self.interaction
        return _wire.adopt(
            self.request, interaction.status, _with_content_type(interaction), interaction.body
        )

    def response_for(self, request: Request) -> Response | None:
        """The response in the form that `request` asks for, unless too broken to convert."""
        response, interaction = self.response, self.interaction
        if interaction.status != 200:
            return response
        if request.stream != self.request.stream:
            if response.reply is None or response.reply.finish is None:
                return None
            rendered = _wire.render(request, response.reply, stamp_for(0, request, None))
            return replace(rendered, fault=response.fault)
        wanted = request.body.get("encoding_format")
        recorded = self.request.body.get("encoding_format")
        # If the same encoding was recorded, play it unchanged: its vectors need not be floats.
        if request.api == "embeddings" and response.fault is None and wanted != recorded:
            as_base64 = wanted == "base64"
            if body := _reencoded(interaction.body, as_base64):
                return _wire.adopt(request, 200, interaction.headers, body)
        return response


def _reencoded(body: bytes, as_base64: bool) -> bytes | None:
    """The embeddings in the other encoding, or None if they are best played as recorded."""
    try:
        document = json.loads(body)
        if all(isinstance(item["embedding"], str) == as_base64 for item in document["data"]):
            return None
        for item in document["data"]:
            vector = item["embedding"]
            item["embedding"] = pack_vector(vector) if as_base64 else _unpack(vector)
    except (ValueError, LookupError, TypeError, OverflowError, struct.error):
        return None
    return json.dumps(document).encode()


def _unpack(text: Any) -> Any:
    return [number for (number,) in struct.iter_unpack("<f", base64.b64decode(text))]


@dataclass(frozen=True)
class Matcher:
    hosts: _wire.Hosts
    ignored: IgnoredFields

    def match(self, request: Request) -> Match:
        body = self.ignored.strip(request.body)
        stable = self._reread(request, body) if self.ignored else request
        stored = [
            MatchedMessage(name, _canonical(body[name]), ()) for name in _STORED if body.get(name)
        ]
        conversation = Conversation(request.api, stable.model, (*stored, *_turns(stable.messages)))
        return Match(conversation, request.stream, hash(_canonical(body)), request.host)

    def matches(self, request: Request) -> Iterator[Match]:
        """The request as it is, and then as it may have been recorded, without an AWS account."""
        yield self.match(request)
        body = json.dumps(request.body, ensure_ascii=False)
        for accounts in aws_accounts.guesses(f"{request.path} {body}"):
            path = aws_accounts.hidden(request.path, accounts)
            text = aws_accounts.hidden(body, accounts)
            data = text.encode(errors="surrogatepass")
            if recorded := _wire.recognize("POST", request.host, path, data, self.hosts):
                yield self.match(recorded)

    def _reread(self, request: Request, body: Mapping[str, Any]) -> Request:
        # A body that lacked `model` or `messages` altogether would not be recognised.
        blanks = {key: type(value)() for key, value in request.body.items()}
        text = json.dumps({**blanks, "model": request.model, **body}).encode()
        stable = _wire.recognize("POST", request.host, request.path, text, self.hosts) or request
        return replace(stable, model="") if ("model",) in self.ignored.paths else stable

    def recordings(self, interactions: Iterable[Interaction]) -> Iterator[Recording]:
        """The model calls among the interactions. Other traffic is not even decompressed."""
        room = limits.MAX_BYTES
        for interaction in interactions:
            if request := self._request(interaction):
                plain = interaction.decompressed(room)
                room -= len(plain.body)
                yield self._recording(plain, request)

    def _request(self, interaction: Interaction) -> Request | None:
        url = urlsplit(interaction.url)
        host = url.netloc.rpartition("@")[2].lower()
        host = host.removesuffix(":443" if url.scheme == "https" else ":80")
        read = partial(
            _wire.recognize, interaction.method, host, unquote(url.path), hosts=self.hosts
        )
        body = interaction.request_body
        request = read(_ANY_BODY if _NO_BODY.fullmatch(body) else body)
        # If the provider answered a body that is not valid JSON, the file was damaged later.
        # Skipping the interaction would give later repeats of the request the wrong replies.
        answered = request is None and interaction.status == 200 and body.startswith(b"{")
        if answered and read(_ANY_BODY) and load(body) is None:
            start = body[:60].decode(errors="replace")
            raise limits.Unusable(f"has a request body that is not valid JSON: {start!r}..")
        return request

    def _recording(self, interaction: Interaction, request: Request) -> Recording:
        if not _NO_BODY.fullmatch(interaction.request_body):
            return Recording(interaction, request, self.match(request))
        request = replace(request, stream=request.stream or SSE.is_stream(interaction.body))
        return Recording(
            interaction, request, Match(unknown_conversation(request), request.stream, 0, "")
        )


def _with_content_type(interaction: Interaction) -> HeaderPairs:
    """The headers, with the content type that a recorder dropped, redacted or got wrong."""
    others, given = (
        without(interaction.headers, {"content-type"}),
        interaction.header("content-type"),
    )
    if SSE.is_stream(interaction.body) and "event-stream" not in given:
        return ("content-type", SSE.content_type), *others
    if "/" not in given and interaction.body.lstrip().startswith((b"{", b"[")):
        return JSON_TYPE, *others
    return interaction.headers


def unknown_conversation(request: Request) -> Conversation:
    return Conversation(request.api, "", None)


def _turns(messages: Iterable[Message]) -> tuple[MatchedMessage, ...]:
    # Frameworks make up random call ids, so only the pairing of calls and results counts.
    numbers: dict[str | None, int] = {}

    def number(call_id: str | None) -> int:
        return numbers.setdefault(call_id, len(numbers) + 1)

    turns = []
    for message in messages:
        extras = [
            f"call {number(call.id)}: {call.name}({_canonical(call.arguments)})"
            for call in message.tool_calls
        ]
        if message.tool_call_id:
            extras.append(f"result of call {number(message.tool_call_id)}")
        extras += (f"attachment {digest}" for digest in message.attachments)
        if message.content or extras:
            turns.append(MatchedMessage(message.role, _content(message), tuple(extras)))
    return tuple(turns)


def _content(message: Message) -> str:
    """A message's text. A tool's JSON is normalised, so key order and spacing do not count."""
    result = load(message.content) if message.role == "tool" else None
    return _canonical(result) if isinstance(result, dict | list) else message.content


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
