"""Turns a fault into the response that the client gets."""

import math
import re
from dataclasses import replace

from pytest_llmfault._model.faults import (
    BadBody,
    ErrorStatus,
    Fault,
    NoResponse,
    ReplyEdit,
    StreamBreak,
    Trickle,
    has_trait,
)
from pytest_llmfault._model.messages import Reply, Request
from pytest_llmfault._model.responses import Chunk, Response
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.breaks import break_off
from pytest_llmfault._wire.documents import JSON_TYPE, dump, load
from pytest_llmfault._wire.errors import catalogued, failure_body, write_error
from pytest_llmfault._wire.replies import completed, ok_headers, render, synthesize, write

PAGE = (
    b"<!DOCTYPE html>\n<html><head><title>Just a moment</title></head>"
    b"<body><h1>Checking your connection</h1></body></html>\n"
)
_MAX_KEEP_ALIVES = 1_000_000


def why_inapplicable(request: Request, fault: Fault) -> str | None:
    """What keeps the fault from applying to this request, or None."""
    effect, api = fault.effect, APIS[request.api]
    if isinstance(effect, StreamBreak) and effect.shape not in api.error_shapes:
        return f"the {api.name} API has no error of the shape {effect.shape!r}"
    if not isinstance(effect, ReplyEdit):
        return None
    if not api.has_text and not has_trait(fault, "edits_vectors"):
        return f"a reply of the {api.name} API holds no text and no tool calls"
    if has_trait(fault, "flagged") and not api.flags_refusals:
        return f"a reply of the {api.name} API cannot say that it was refused or filtered"
    if has_trait(fault, "keeps_content") and not api.names_model:
        return f"a reply of the {api.name} API does not name its model"
    if effect.needs is None or (effect.needs == "structure" and request.schema is not None):
        return None
    lacks = "the request" if effect.needs == "tools" else "the request asks for no JSON and"
    if not request.tools:
        return f"{lacks} declares no tools"
    return f"{lacks} forbids tool calls" if request.tools_forbidden else None


def needs_reply(request: Request, fault: Fault) -> bool:
    """Whether `apply` works on the healthy response."""
    effect = fault.effect
    if isinstance(effect, StreamBreak):
        return request.stream or effect.form != "error"
    return isinstance(effect, ReplyEdit)


def apply(request: Request, fault: Fault, healthy: Response | None, stamp: str) -> Response:
    """The response under `fault`, which is neither a delay nor a crash."""
    match fault.effect:
        case ErrorStatus() as error:
            return write_error(
                request, fault.kind, error, stamp, is_custom=has_trait(fault, "custom")
            )
        case NoResponse(ending):
            return Response(status=None, ending=ending)
        case BadBody(form):
            return _bad_body(request, form, stamp)
        case Trickle(seconds):
            return _trickle(request, seconds, stamp)
        case StreamBreak(shape=shape) if not needs_reply(request, fault):
            return _failed_unstreamed(request, shape, stamp)
        case StreamBreak() as effect:
            return break_off(request, effect, _with_whole_reply(request, healthy, stamp), stamp)
        case ReplyEdit() as effect:
            return _edited(request, effect, _with_whole_reply(request, healthy, stamp), stamp)
    raise ValueError(f"{fault!r} does not change a response.")


def _with_whole_reply(request: Request, healthy: Response | None, stamp: str) -> Response:
    """A response that holds a whole reply, in the form that the request asks for."""
    if healthy is None or healthy.reply is None or healthy.reply.finish is None:
        return render(request, synthesize(request, stamp), stamp)
    if request.stream != APIS[request.api].framing.is_stream(healthy.body):
        return render(request, healthy.reply, stamp)
    return healthy


def _bad_body(request: Request, form: str, stamp: str) -> Response:
    content_type, *others = ok_headers(request, stamp)
    if form == "html":
        content_type, others, data = ("content-type", "text/html"), [], PAGE
    elif form == "error":
        content_type, data = JSON_TYPE, dump(failure_body(request, stamp))
    else:
        data = APIS[request.api].corrupt_event if request.stream else b'{"id": "'
    return Response(
        status=200, headers=(content_type, *others), chunks=(Chunk(data, settles=True),)
    )


def _trickle(request: Request, seconds: float, stamp: str) -> Response:
    data = APIS[request.api].keep_alive if request.stream else b"\n"
    chunks = keep_alives(data, seconds)
    return Response(status=200, headers=ok_headers(request, stamp), chunks=chunks)


def keep_alives(data: bytes, seconds: float) -> tuple[Chunk, ...]:
    interval = max(math.ceil(seconds / _MAX_KEEP_ALIVES), 1)
    count, rest = divmod(seconds, interval)
    chunks = (Chunk(data, interval),) * int(count)
    return (*chunks, Chunk(data, rest)) if rest or not chunks else chunks


def _failed_unstreamed(request: Request, shape: str, stamp: str) -> Response:
    """Nothing has been sent when the generation fails, so the status can still say so."""
    if shape != "failed":
        return write_error(request, "server_error", catalogued("server_error"), stamp)
    nothing = completed(request, Reply(finish=None), stamp)
    document = APIS[request.api].write_failed(request, failure_body(request, stamp), nothing)
    return Response(status=200, headers=ok_headers(request, stamp), chunks=(Chunk(dump(document)),))


def _edited(request: Request, effect: ReplyEdit, healthy: Response, stamp: str) -> Response:
    assert healthy.reply is not None
    intact = reply = healthy.reply
    has_structure = effect.needs == "structure" and request.schema is not None
    if effect.needs and not has_structure and not reply.tool_calls:
        calls = synthesize(request, stamp, call_tool=True).tool_calls
        reply = replace(reply, parts=(), tool_calls=calls, finish="stop")
    reply = effect.edit(request, reply)
    chunks = healthy.chunks
    if replace(reply, model=intact.model) == intact and intact.model:
        chunks = _renamed(chunks, intact.model, reply.model)
    # Renaming does not work in a binary frame, so such a response is rewritten as for any other
    # edit.
    if chunks == healthy.chunks and reply != intact:
        reply = completed(request, reply, stamp)
        chunks = _rewritten(request, healthy, reply, stamp)
    return replace(healthy, chunks=chunks, reply=reply, intact=intact, fault=None)


def _renamed(chunks: tuple[Chunk, ...], old: str, new: str) -> tuple[Chunk, ...]:
    """The same bytes from another model."""
    field = re.compile(rb'("model(?:Version)?":\s*)' + re.escape(dump(old)))
    return tuple(
        replace(chunk, data=field.sub(lambda match: match[1] + dump(new), chunk.data))
        for chunk in chunks
    )


def _rewritten(request: Request, healthy: Response, reply: Reply, stamp: str) -> tuple[Chunk, ...]:
    api = APIS[request.api]
    original = None if request.stream else load(healthy.body)
    if not isinstance(original, dict):
        return write(request, reply, stamp).chunks
    kept = {key: value for key, value in original.items() if key not in api.content_fields}
    return (Chunk(dump(api.write(request, reply) | kept)),)
