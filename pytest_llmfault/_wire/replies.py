"""Healthy replies: made up, and written out."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_llmfault._model.markers import Marker, find_markers
from pytest_llmfault._model.messages import Reply, Request, ToolCall, Usage
from pytest_llmfault._model.responses import Chunk, Response
from pytest_llmfault._wire import tokens
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.apis.content import pieces
from pytest_llmfault._wire.dialects import dialect_of
from pytest_llmfault._wire.documents import JSON_TYPE, dump
from pytest_llmfault._wire.schemas import example

_WORDS = ("Simulated reply {}", " goes on {}", " and on {}", " and ends {}.")
_PROSE = [words.format(Marker("{stamp}", part)) for part, words in enumerate(_WORDS)]
_ANY_OBJECT = {"properties": {"answer": {"type": "string"}}, "required": ["answer"]}


def synthesize(request: Request, stamp: str, *, call_tool: bool = False) -> Reply:
    """A reply that gives the request what it asks for, and bears the markers of `stamp`."""
    api = APIS[request.api]
    if not api.has_text:
        return Reply()
    if request.required_tools or (call_tool and request.tools):
        return Reply(tool_calls=(_call(request, stamp),))
    if request.schema is not None:
        value = example(request.schema or _ANY_OBJECT, "the reply", stamp)
        return Reply(parts=pieces(api.write_value(request, value)))
    return Reply(parts=tuple([part.replace("{stamp}", stamp) for part in _PROSE]))


def _call(request: Request, stamp: str) -> ToolCall:
    names = request.required_tools or tuple(request.tools)
    called = [c.name for turn in request.messages for c in turn.tool_calls if c.name in names]
    called += _named_in_text(request, names)
    name = next((name for name in names if name not in called), None) or called[-1]
    # A forced call is often how structured output is asked for, so it is marked like a reply.
    marked = stamp if request.required_tools else None
    schema = {"type": "object", **request.tools[name]}
    return ToolCall(name, example(schema, f"the tool {name!r}", marked))


def _named_in_text(request: Request, names: Sequence[str]) -> list[str]:
    """The tools that have been called, for an application that sends calls back as text.

    Synthetic replies call the tools in order, so each distinct marker in the conversation stands
    for one more tool. A call without arguments leaves no marker, but then an assistant's turn names
    the tool.
    """
    if len(names) < 2 or any(message.tool_calls for message in request.messages):
        return []
    replies = [message.content for message in request.messages if message.role == "assistant"]
    later = [message.content for message in request.messages if message.role != "system"][1:]
    named = [name for name in names if any(name in text for text in replies)]
    stamps = {marker.stamp for text in later for marker in find_markers(text)}
    return [*named, *names[: len(stamps)]]


def render(request: Request, reply: Reply, stamp: str) -> Response:
    """A healthy 200. What `reply` leaves open is filled in."""
    if not APIS[request.api].has_text:
        reply = Reply(model=reply.model, opaque=True)
    return write(request, completed(request, reply, stamp), stamp)


def completed(request: Request, reply: Reply, stamp: str) -> Reply:
    api = APIS[request.api]
    parts = tuple(filter(None, reply.parts))
    calls = tuple(
        call if call.id else replace(call, id=f"{api.call_prefix}{stamp}_{index}")
        for index, call in enumerate(reply.tool_calls)
    )
    visible = tokens.count(reply.text, calls)
    output_tokens = visible and api.output_tokens(request, visible)
    return Reply(
        parts=pieces(parts[0]) if request.stream and len(parts) == 1 else parts,
        tool_calls=calls,
        finish=reply.finish,
        model=reply.model or request.model,
        usage=Usage(
            reply.usage.input_tokens or tokens.estimate_tokens(request),
            reply.usage.output_tokens or output_tokens,
        ),
        id=reply.id or api.reply_prefix + stamp,
        opaque=reply.opaque,
    )


def write(request: Request, reply: Reply, stamp: str) -> Response:
    api = APIS[request.api]
    if request.stream:
        chunks = tuple(api.write_stream(request, reply))
    else:
        chunks = (Chunk(dump(api.write(request, reply))),)
    headers = ok_headers(request, stamp)
    if not request.stream:
        headers += api.write_headers(reply)
    return Response(status=200, headers=headers, chunks=chunks, reply=reply)


def ok_headers(request: Request, stamp: str) -> tuple[tuple[str, str], ...]:
    streamed = "content-type", APIS[request.api].framing.content_type
    content_type = streamed if request.stream else JSON_TYPE
    return content_type, (dialect_of(request).id_header, f"req_{stamp}")
