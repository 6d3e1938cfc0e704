"""What the rest of the layer needs from an API."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pytest_llmfault._model.faults import ErrorShape
from pytest_llmfault._model.messages import Message, Reply, Request
from pytest_llmfault._model.responses import Chunk
from pytest_llmfault._wire import reasoning
from pytest_llmfault._wire.documents import Json, as_text
from pytest_llmfault._wire.framing import SSE, Framing
from pytest_llmfault._wire.reading import Reading

CREATED = 1_767_225_600  # The instant is fixed, so that equal runs give equal bytes.

# With "in_chunk", the error is one more field of an ordinary chunk.
EventShape = ErrorShape | Literal["in_chunk"]


class ParsedRequest(NamedTuple):
    """The part of a `Request` that only its API can read."""

    model: str
    stream: bool
    messages: Sequence[Message]
    tools: Mapping[str, Mapping[str, Any]] = {}
    required_tools: Sequence[str] = ()
    tools_forbidden: bool = False
    schema: Mapping[str, Any] | None = None


class Api(ABC):
    name: str
    owner: str  # The provider that a request to an unknown host is credited to.
    paths: tuple[str, ...]  # The endings of its paths.
    counting_paths: tuple[str, ...] = ()  # The endings of its token counter's paths.
    reply_prefix = ""  # How the id of a reply begins.
    call_prefix = "call_"
    # The fields of a plain reply that an edit rewrites. A recording's other fields are kept.
    content_fields: tuple[str, ...]
    # The fields of a request that only label it, and have no bearing on the reply.
    label_fields: tuple[str, ...] = ("metadata",)
    turns_key = "messages"  # The field of a request that lists the turns.
    parts_key = "content"  # The field of a turn that lists its parts.
    names_model = True  # Whether a reply says which model made it.
    flags_refusals = True  # Whether a reply can say that it was refused or filtered.
    has_text = True  # False for an API whose replies are vectors.
    error_shapes: tuple[ErrorShape, ...] = ("nested",)
    framing: Framing = SSE
    keep_alive = b": keep-alive\n\n"
    corrupt_event = SSE.frame(b'{"id":"')

    @abstractmethod
    def parse(self, path: str, body: Json) -> ParsedRequest | None:
        """None if the body is not of this API."""

    @abstractmethod
    def write(self, request: Request, reply: Reply) -> Json:
        """A plain reply."""

    @abstractmethod
    def read(self, document: Json, reading: Reading) -> None:
        """Reads a plain reply."""

    def serves(self, path: str) -> bool:
        """Whether a path with one of the API's endings is really the API's."""
        return True

    def is_distinctive(self, body: Json) -> bool:
        """Whether a body shows the request to be this API's, even on a host that is not known."""
        return True

    def write_stream(self, request: Request, reply: Reply) -> list[Chunk]:
        raise NotImplementedError(f"The {self.name} API has no streams.")

    def read_event(self, name: str, data: Json, reading: Reading) -> None:
        self.read(data, reading)

    def unfinish(self, data: Json) -> None:
        """Takes the finish reason out of an event that also holds content."""
        return

    def write_error_events(
        self, request: Request, body: Json, shape: EventShape, sent: Sequence[Chunk], so_far: Reply
    ) -> list[Chunk]:
        """How a stream that has `sent` some events reports the error whose plain form is `body`."""
        return [Chunk(self.framing.event(body), settles=True)]

    def write_failed(self, request: Request, body: Json, so_far: Reply) -> Json:
        """A plain 200 that says that it has failed."""
        return body

    def write_value(self, request: Request, value: object) -> str:
        """The text of a reply that holds a value of the requested schema."""
        return json.dumps(value)

    def write_headers(self, reply: Reply) -> tuple[tuple[str, str], ...]:
        """The headers of a plain reply that say something about it."""
        return ()

    def write_token_count(self, tokens: int) -> Json:
        return {"input_tokens": tokens}

    def parse_incomplete(self, path: str, body: Json) -> ParsedRequest | None:
        """Reads a body without turns, sent to the provider's own host, for the rules to refuse."""
        return ParsedRequest(as_text(body.get("model")), False, ())

    def reasons(self, request: Request) -> bool:
        """Whether a reply to this request begins with reasoning."""
        return False

    def output_tokens(self, request: Request, visible: int) -> int:
        """What is billed for a reply whose text and calls come to `visible` tokens."""
        return visible + reasoning.TOKENS if self.reasons(request) else visible

    def allows_open_call(self, request: Request) -> bool:
        """Whether the conversation may end with a tool call, as a prefill does."""
        return False

    def is_stateful(self, request: Request) -> bool:
        """Whether the provider holds a part of the conversation that the request does not show."""
        return False
