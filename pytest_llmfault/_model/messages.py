"""Requests and replies, in one shape for every API."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class ToolCall:
    """The model's request to run a tool. `arguments` given as a string are sent as they are."""

    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict, hash=False)
    id: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation. `message["content"]` works too, as with the SDKs' dicts."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    # Digests of the parts that are not text, so that two images are two conversations.
    attachments: tuple[str, ...] = ()

    def __getitem__(self, key: str) -> Any:
        if key not in self.__dataclass_fields__:
            raise KeyError(key)
        return getattr(self, key)


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """What the application asked for.

    `model`, `messages` and `tools` (each tool's name and JSON schema) read alike for every API.
    `body` is the JSON as it was sent.
    """

    provider: str
    host: str  # with its port, unless that is the scheme's default
    path: str = field(repr=False)  # A gateway may take its key in the path.
    api: str
    model: str
    stream: bool
    messages: tuple[Message, ...]
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    # The tools of which the reply must call one. Empty if it is free to answer in text.
    required_tools: tuple[str, ...] = ()
    tools_forbidden: bool = False  # by `tool_choice="none"`
    # The JSON schema that the reply's text must fit. Empty for any JSON object, None for prose.
    schema: Mapping[str, Any] | None = field(default=None, hash=False)
    body: Mapping[str, Any] = field(default_factory=dict, hash=False, repr=False)


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    """What the model said."""

    parts: tuple[str, ...] = ()  # the text, in the pieces that a stream delivers
    tool_calls: tuple[ToolCall, ...] = ()
    # None: the reply broke off before it said why it ended.
    finish: Literal["stop", "length", "filtered", "refusal"] | None = "stop"
    model: str = ""
    usage: Usage = Usage()
    id: str = ""
    opaque: bool = False  # it holds more than text and tool calls: vectors, reasoning, an image

    @property
    def text(self) -> str:
        return "".join(self.parts)


@dataclass(frozen=True, slots=True, kw_only=True)
class Defect:
    """What is wrong with the form of a request that the provider refused."""

    condition: str  # The rule that it broke, in our words.
    message: str  # The provider's words.
    place: str = ""  # Such as "messages[3]", if one turn is at fault.
    turn: str = ""  # That turn's JSON.
    is_orphan: bool = False  # A tool call has no result at all.
