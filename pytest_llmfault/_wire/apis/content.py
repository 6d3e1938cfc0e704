"""The parts of a conversation that every API has, brought into one shape."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from pytest_llmfault._model.markers import find_markers
from pytest_llmfault._model.messages import Message, ToolCall
from pytest_llmfault._wire.documents import Json, as_object, as_objects, as_text

_ROLES: Mapping[str, Any] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
}
# These fields say how an attachment is packed, which differs between APIs, and not what it is.
_PACKING = {"type", "media_type", "mime_type", "mimeType", "detail", "format", "cache_control"}
_DATA_URL = re.compile(r"^data:[^,]*,")
_PIECES = 4
# Words stay whole, so that no marker is cut in two.
_WORD = re.compile(r"\W*\w+|\W+")
_URL_SAFE = str.maketrans("-_", "+/")


def message(
    role: object,
    content: object,
    calls: Iterable[ToolCall] = (),
    call_id: object = None,
) -> Message:
    """A turn whose `content` is a string or a list of parts."""
    name = _ROLES.get(as_text(role), "user")
    if isinstance(content, str):
        if not calls and not call_id:
            return _text_turn(name, content)
        return Message(name, content, tuple(calls), as_text(call_id) or None)
    if not isinstance(content, list):
        return Message(name, "", tuple(calls), as_text(call_id) or None)
    texts, attachments = [], []
    for part in content:
        text = part.get("text", part.get("refusal")) if isinstance(part, dict) else part
        if isinstance(text, str):
            texts.append(text)
        else:
            attachments.append(digest(part))
    said = "\n\n".join(filter(None, texts))
    return Message(name, said, tuple(calls), as_text(call_id) or None, tuple(attachments))


# A conversation sends the same turns again and again, and its requests then share them.
_text_turn = lru_cache(maxsize=4096)(Message)


def digest(part: object) -> str:
    """A hash that is the same for one image or file, whichever API carries it."""
    values, pending = [], [part]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending.extend(value[key] for key in sorted(value) if key not in _PACKING)
        elif isinstance(value, list):
            pending.extend(value)
        elif value is not None:
            values.append(_DATA_URL.sub("", str(value)).translate(_URL_SAFE))
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def merged(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Joins adjacent system or assistant turns, since APIs differ in how they split those."""
    turns: list[Message] = []
    for turn in messages:
        if turns and turn.role == turns[-1].role and turn.role in ("system", "assistant"):
            last = turns[-1]
            turns[-1] = Message(
                turn.role,
                "\n\n".join(filter(None, (last.content, turn.content))),
                last.tool_calls + turn.tool_calls,
                attachments=last.attachments + turn.attachments,
            )
        else:
            turns.append(turn)
    return tuple(turns)


def declared(tools: Iterable[Json], schema_key: str) -> dict[str, Json]:
    return {
        name: as_object(tool.get(schema_key))
        for tool in tools
        if (name := as_text(tool.get("name")))
    }


def openai_functions(body: Json) -> list[Json]:
    return [as_object(tool.get("function")) for tool in as_objects(body.get("tools"))]


def openai_required(choice: object, tools: Mapping[str, Json]) -> list[str]:
    """The tools of which a `tool_choice` of Chat Completions or Responses demands one."""
    if not isinstance(choice, dict):
        return list(tools) if choice in ("required", "any") else []
    named = [choice]
    if choice.get("type") == "allowed_tools":
        allowed = as_object(choice.get("allowed_tools", choice))
        named = as_objects(allowed.get("tools")) if allowed.get("mode") == "required" else []
    names = [as_object(tool.get("function", tool)).get("name") for tool in named]
    return [name for name in tools if name in names]


def openai_schema(format: object) -> Json | None:
    format = as_object(format)
    if format.get("type") not in ("json_schema", "json_object"):
        return None
    return as_object(as_object(format.get("json_schema", format)).get("schema"))


def pieces(text: str) -> tuple[str, ...]:
    """Splits text into the pieces that a stream delivers."""
    words: list[str] = _WORD.findall(text)
    if len(words) == 1 and not find_markers(text):  # Some scripts have no spaces.
        words = list(text)
    count = min(_PIECES, len(words))
    return tuple(
        "".join(words[len(words) * n // count : len(words) * (n + 1) // count])
        for n in range(count)
    )
