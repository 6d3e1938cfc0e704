"""What a response says, gathered as its events are read."""

from dataclasses import dataclass, field
from typing import Literal

from pytest_llmfault._model.messages import Reply, ToolCall, Usage
from pytest_llmfault._wire.documents import (
    Json,
    as_count,
    as_object,
    as_text,
    read_arguments,
    write_arguments,
)

Finish = Literal["stop", "length", "filtered", "refusal"]


@dataclass(slots=True)
class _PartialToolCall:
    name: str = ""
    id: str = ""
    arguments: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Reading:
    """Collects a reply. Its methods take values straight from JSON, and ignore wrong types."""

    parts: list[str] = field(default_factory=list)
    calls: dict[int, _PartialToolCall] = field(
        default_factory=dict
    )  # The latest call at each index.
    all_calls: list[_PartialToolCall] = field(default_factory=list)
    deltas: int = 0  # how many pieces of text or of arguments have come
    opaque: bool = False
    refused: bool = False
    finish: Finish | None = None
    ended: bool = False  # A finish reason or a terminator has come.
    error: Json | None = None
    kind: str | None = None  # The fault that a finish reason names, if `finish` cannot.
    id: str = ""
    model: str = ""
    usage: Usage = field(default_factory=Usage)

    def identify(self, id: object, model: object) -> None:
        self.id = as_text(id) or self.id
        self.model = as_text(model) or self.model

    def count(self, usage: object, input_key: str, output_key: str) -> None:
        if counts := as_object(usage):
            self.usage = Usage(
                as_count(counts.get(input_key)) or self.usage.input_tokens,
                as_count(counts.get(output_key)) or self.usage.output_tokens,
            )

    def say(self, text: object) -> None:
        if piece := as_text(text):
            self.parts.append(piece)
            self.deltas += 1

    def refuse(self, text: object) -> None:
        if as_text(text):
            self.refused = True
            self.say(text)

    def call(self, index: int, name: object, id: object, arguments: object) -> None:
        """Begins or continues the tool call at `index`."""
        call = self.calls.get(index)
        # Some servers give every call the index 0.
        if call is None or (name and id and call.id not in ("", id)):
            call = self.calls[index] = _PartialToolCall()
            self.all_calls.append(call)
        call.name = call.name or as_text(name)
        call.id = call.id or as_text(id)
        piece = write_arguments(arguments) if isinstance(arguments, dict) else as_text(arguments)
        if piece:
            call.arguments.append(piece)
            self.deltas += 1

    def end(self, finish: Finish) -> None:
        self.finish = "refusal" if self.refused and finish == "stop" else finish
        self.ended = True

    def fail(self, error: object) -> None:
        """Notes an error. Only the first is kept, since later ones repeat it."""
        if self.error is None:
            self.error = error if isinstance(error, dict) else {"message": error}
        self.ended = True

    def reply(self, *, whole: bool) -> Reply:
        calls = tuple(
            ToolCall(call.name, read_arguments("".join(call.arguments)), id=call.id or None)
            for call in self.all_calls
        )
        finish = self.finish or ("refusal" if self.refused else "stop")
        return Reply(
            parts=tuple(self.parts),
            tool_calls=calls,
            finish=finish if whole else None,
            model=self.model,
            usage=self.usage,
            id=self.id,
            opaque=self.opaque,
        )
