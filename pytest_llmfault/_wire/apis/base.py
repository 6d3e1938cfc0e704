"""What the rest of the layer needs from an API."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from pytest_llmfault._model.faults import ErrorShape
from pytest_llmfault._model.messages import Message, Reply, Request
from pytest_llmfault._model.responses import Chunk
from pytest_llmfault._wire import sse
from pytest_llmfault._wire.documents import Json
from pytest_llmfault._wire.reading import Reading

CREATED = 1_767_225_600  # a fixed instant, so that equal runs give equal bytes

# in_chunk: the error is one more field of an ordinary chunk.
EventShape = ErrorShape | Literal["in_chunk"]


class Asked(NamedTuple):
    """The share of a `Request` that only its API can read."""

    model: str
    stream: bool
    messages: Sequence[Message]
    tools: Mapping[str, Mapping[str, Any]] = {}
    required_tools: Sequence[str] = ()
    tools_forbidden: bool = False
    schema: Mapping[str, Any] | None = None


class Api(ABC):
    name: str
    owner: str  # the provider, on a host that names none
    paths: tuple[str, ...]  # how its paths end
    counting_paths: tuple[str, ...] = ()  # how those of its token counter end
    reply_prefix = ""  # of ids
    call_prefix = "call_"
    # The fields of a plain reply that an edit rewrites. A recording keeps its others.
    content_fields: tuple[str, ...]
    # For an API whose replies hold no text: the only kinds that can edit them.
    only_edits: tuple[str, ...] | None = None
    error_shapes: tuple[ErrorShape, ...] = ("nested",)
    keep_alive = b": keep-alive\n\n"
    corrupt_event = b'data: {"id":"\n\n'

    @abstractmethod
    def parse(self, path: str, body: Json) -> Asked | None:
        """None if the body is not of this API."""

    @abstractmethod
    def write(self, request: Request, reply: Reply) -> Json:
        """A plain reply."""

    @abstractmethod
    def read(self, document: Json, reading: Reading) -> None:
        """Reads a plain reply."""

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
        return [Chunk(sse.event(body), settles=True)]

    def write_failed(self, request: Request, body: Json, so_far: Reply) -> Json:
        """A plain 200 that says that it has failed."""
        return body

    def write_value(self, request: Request, value: object) -> str:
        """The text of a reply that holds a value of the requested schema."""
        return json.dumps(value)

    def write_token_count(self, tokens: int) -> Json:
        return {"input_tokens": tokens}

    def allows_open_call(self, request: Request) -> bool:
        """Whether the conversation may end with a tool call, as a prefill does."""
        return False

    def is_stateful(self, request: Request) -> bool:
        """Whether the provider holds a part of the conversation that the request does not show."""
        return False
