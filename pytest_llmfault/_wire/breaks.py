"""Breaks a healthy response off part of the way through."""

from dataclasses import replace

from pytest_llmfault._model.faults import StreamBreak
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.responses import Chunk, Ending, Response
from pytest_llmfault._wire.adoption import read_event
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.dialects import dialect_of
from pytest_llmfault._wire.documents import as_object, load
from pytest_llmfault._wire.errors import failure_body
from pytest_llmfault._wire.reading import Reading

_ENDINGS: dict[str, Ending] = {"cut": "cut", "stall": "stall"}


def break_off(request: Request, effect: StreamBreak, healthy: Response, stamp: str) -> Response:
    api, intact = APIS[request.api], healthy.reply
    assert intact is not None
    reading = Reading(id=intact.id, model=intact.model)
    if request.stream:
        chunks = _first_events(request, healthy.chunks, effect.after)
        for chunk in chunks:
            read_event(request, chunk.data, reading)
    else:
        chunks = _first_bytes(healthy.body.rstrip(), effect)
    reply = reading.reply(whole=False)
    if request.stream and effect.form == "corrupt":
        chunks.append(Chunk(api.corrupt_event, settles=True))
    elif effect.form == "error":
        body = failure_body(request, stamp)
        shape = dialect_of(request).event_shapes.get(api.name, effect.shape)
        chunks += api.write_error_events(request, body, shape, chunks, reply)
    ending = _ENDINGS.get(effect.form, "complete")
    return replace(
        healthy, chunks=tuple(chunks), ending=ending, reply=reply, intact=intact, fault=None
    )


def _first_events(request: Request, events: tuple[Chunk, ...], after: int) -> list[Chunk]:
    """The events up to the last of `after` content chunks, with no sign that the reply is over."""
    reading = Reading()
    kept: list[Chunk] = []
    between: list[Chunk] = []  # The events since the last one that had content.
    seen = 0
    for event in events:
        deltas = reading.deltas
        read_event(request, event.data, reading)
        if reading.deltas == deltas:
            if reading.ended:
                break
            between.append(event)
            continue
        data = _unfinished(request, event.data) if reading.ended else event.data
        if seen == after or data is None:
            break
        kept += [*between, Chunk(data, event.delay)]
        between, seen = [], seen + 1
    return kept or between


def _unfinished(request: Request, raw: bytes) -> bytes | None:
    """An event without its finish reason, or None if its content cannot be kept without it."""
    api = APIS[request.api]
    name, data = api.framing.fields(raw)
    document = as_object(load(data))
    api.unfinish(document)
    event, reading = api.framing.event(document, name), Reading()
    read_event(request, event, reading)
    return None if reading.ended else event


def _first_bytes(body: bytes, effect: StreamBreak) -> list[Chunk]:
    half = body[: len(body) // 2] if effect.after else b""
    if effect.form == "corrupt":  # A raw control character is invalid anywhere in JSON.
        return [Chunk(half + b"\x1a" + body[len(half) :], settles=True)]
    return [Chunk(half)] if half else []
