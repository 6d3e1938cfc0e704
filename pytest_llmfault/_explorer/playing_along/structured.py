"""The replies that a request's own schemas allow: tool calls and structured answers."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.markers import without_markers
from pytest_llmfault._model.messages import Request, ToolCall
from pytest_llmfault._model.reply_rules import FREE_TEXT, RuleReply
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.schemas import Choices, example

# No real stamp is longer, so a string that has room for this one has room for any.
_STAMP = "sim99999x00000"


@dataclass(frozen=True)
class StructuredReply:
    """A value that fits a schema, with a pick wherever the schema leaves a choice."""

    request: Request
    tool: str | None = None  # None for an answer in the request's own schema
    picks: tuple[int, ...] = ()

    @property
    def is_optional(self) -> bool:
        """Whether it calls a tool although the model could also have answered."""
        return self.tool is not None and not self.request.required_tools

    @property
    def is_usual(self) -> bool:
        """Whether the simulated provider gives this reply by itself."""
        return (
            not any(self.picks)
            and self.request.required_tools in ((self.tool,), ())
            and not self.is_optional
        )

    def replies(self) -> tuple[RuleReply, ...]:
        """After a tool that it was free to call, the model answers."""
        return (self._reply(), None) if self.is_optional else (self._reply(),)

    def _reply(self) -> str | ToolCall:
        value, _ = self._made()
        if self.tool is None:
            text = APIS[self.request.api].write_value(self.request, value)
            return without_markers(text, FREE_TEXT)
        return ToolCall(self.tool, json.loads(without_markers(json.dumps(value), FREE_TEXT)))

    @property
    def choices(self) -> int:
        return len(self._made()[1].options)

    def is_named_choice(self, index: int) -> bool:
        """Whether the schema lists the options, as for a boolean, and not only allows them."""
        return index in self._made()[1].named

    def alternatives(self, index: int) -> list["StructuredReply"]:
        """The same value with each other option of one choice."""
        before = (*self.picks, *[0] * index)[:index]
        options = self._made()[1].options[index]
        return [replace(self, picks=(*before, pick)) for pick in range(1, options)]

    def _made(self) -> tuple[Any, Choices]:
        request, choices = self.request, Choices(self.picks)
        if self.tool is None:
            return example(request.schema or {}, "the reply", _STAMP, choices), choices
        # A marker in a tool's arguments would hide that a retry has run the same call again.
        stamp = None if self.is_optional else _STAMP
        schema: Mapping[str, Any] = {"type": "object", **request.tools[self.tool]}
        return example(schema, f"the tool {self.tool!r}", stamp, choices), choices


def structured_replies(request: Request) -> Iterator[StructuredReply]:
    """The plainest answer, if there is a schema, and the plainest call of each tool."""
    tools = () if request.tools_forbidden else request.required_tools or tuple(request.tools)
    answers = [None] if request.schema and not request.required_tools else []
    for tool in (*answers, *tools):
        with suppress(HarnessError, KeyError):  # No value fits, or it is the provider's own tool.
            (candidate := StructuredReply(request, tool)).replies()
            yield candidate
