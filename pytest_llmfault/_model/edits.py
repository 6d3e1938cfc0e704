"""How each content fault changes a healthy reply."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

from pytest_llmfault._model.messages import Reply, Request, ToolCall


def empty(request: Request, reply: Reply) -> Reply:
    return replace(reply, parts=(), tool_calls=(), finish="stop", opaque=False)


def filtered(request: Request, reply: Reply) -> Reply:
    return replace(reply, parts=(), tool_calls=(), finish="filtered")


def refused(request: Request, reply: Reply) -> Reply:
    return replace(reply, parts=("I can't help with that.",), tool_calls=(), finish="refusal")


def cut_at_token_limit(request: Request, reply: Reply) -> Reply:
    if reply.tool_calls:
        return replace(_with_half_the_arguments(reply), finish="length")
    return replace(reply, parts=_first_half(reply.parts), finish="length")


def invalid_json(request: Request, reply: Reply) -> Reply:
    if request.required_tools and reply.tool_calls:  # the arguments are the structured output
        return _with_half_the_arguments(reply)
    if opening := re.search(r"[{\[]", reply.text):
        closing = max(reply.text.rfind("}"), reply.text.rfind("]"), opening.end())
        parts = _first_characters(reply.parts, (opening.end() + closing) // 2)
    else:
        # Prose stays whole: nothing would tell the application that it had been cut.
        parts = ("{", *reply.parts)
    return replace(reply, parts=parts, tool_calls=(), finish="stop")


def off_schema(request: Request, reply: Reply) -> Reply:
    if request.schema is not None and not reply.tool_calls:
        return replace(reply, parts=(json.dumps(_misfit(request.schema)),))
    first, *others = reply.tool_calls
    arguments = json.dumps(_misfit(request.tools.get(first.name, {})))
    return replace(reply, tool_calls=(replace(first, arguments=arguments), *others))


def broken_arguments(request: Request, reply: Reply) -> Reply:
    return _with_half_the_arguments(reply)


def unknown_tool(request: Request, reply: Reply) -> Reply:
    first, *others = reply.tool_calls
    return replace(reply, tool_calls=(replace(first, name="no_such_tool"), *others))


def tool_again(request: Request, reply: Reply) -> Reply:
    allowed = request.required_tools or request.tools
    made = [
        call for message in request.messages for call in message.tool_calls if call.name in allowed
    ]
    calls = (replace(made[-1], id=None),) if made else reply.tool_calls
    return replace(reply, parts=(), tool_calls=calls, finish="stop")


def other_model(request: Request, reply: Reply) -> Reply:
    return replace(reply, model="drifted-model")


def _first_half(parts: tuple[str, ...]) -> tuple[str, ...]:
    if len(parts) > 1:
        return parts[: len(parts) // 2]
    return tuple(part[: len(part) // 2] for part in parts)


def _first_characters(parts: tuple[str, ...], count: int) -> tuple[str, ...]:
    starts = accumulate(map(len, parts), initial=0)
    return tuple(
        part[: count - start] for part, start in zip(parts, starts, strict=False) if start < count
    )


def _with_half_the_arguments(reply: Reply) -> Reply:
    *others, last = reply.tool_calls
    text = last.arguments if isinstance(last.arguments, str) else json.dumps(dict(last.arguments))
    cut = ToolCall(last.name, text[: len(text) // 2] or "{", id=last.id)
    return replace(reply, tool_calls=(*others, cut))


def _misfit(schema: Mapping[str, Any]) -> Any:
    """Valid JSON that lacks the required fields and has the wrong type in the others."""
    required = schema.get("required", ())
    wrong = {
        name: "unexpected" if isinstance(field, Mapping) and field.get("type") == "array" else [[]]
        for name, field in schema.get("properties", {}).items()
        if name not in required
    }
    return {"unexpected": True, **wrong}
