"""Reads a response that was recorded, mocked or live."""

from collections.abc import Sequence

from pytest_llmfault import faults
from pytest_llmfault._model.catalogue import KINDS
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.messages import Reply, Request
from pytest_llmfault._model.responses import Chunk, Response, decoded_headers
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.classification import classify, lasting_fault
from pytest_llmfault._wire.documents import as_objects, load
from pytest_llmfault._wire.reading import Reading

_ENDINGS = {"length": "max_tokens", "filtered": "filtered_reply", "refusal": "refusal"}

_Read = tuple[list[Chunk], Reply | None, Fault | None]


def adopt(
    request: Request, status: int, headers: Sequence[tuple[str, str]], body: bytes
) -> Response:
    """Wraps the bytes unchanged, with their reply and their fault. `body` is decompressed."""
    kept = decoded_headers(headers)
    if 200 <= status < 300:
        read = _read_stream if APIS[request.api].framing.is_stream(body) else _read_plain
        chunks, reply, fault = read(request, body)
    else:
        chunks, reply = [Chunk(body)], None
        fault = classify(status, {name.lower(): value for name, value in kept}, body)
    return Response(status=status, headers=kept, chunks=tuple(chunks), reply=reply, fault=fault)


def read_event(request: Request, raw: bytes, reading: Reading) -> bool:
    """Adds one event to `reading`. False if its data is not JSON."""
    name, data = APIS[request.api].framing.fields(raw)
    if data.startswith(b"[DONE]"):
        reading.ended = True
    elif data.strip():
        document = load(data)
        if not isinstance(document, dict):
            return document is not None or name == "ping"
        if document.get("error"):
            reading.fail(document["error"])
        APIS[request.api].read_event(name, document, reading)
    return True


def _read_stream(request: Request, body: bytes) -> _Read:
    framing, reading, chunks = APIS[request.api].framing, Reading(), []
    fault: Fault | None = None
    reply = None
    for raw in framing.split(body):
        had_ended, had_failed = reading.ended, reading.error is not None
        # Clients drop an incomplete last event, so that counts as a truncated stream, not a corrupt
        # one.
        corrupt = not read_event(request, raw, reading) and framing.is_whole(raw) and not had_ended
        failed = reading.error is not None and not had_failed
        if fault is None and (failed or corrupt):
            broken = faults.stream_corrupt if corrupt else faults.stream_error
            fault = lasting_fault(reading.error) or broken(after=reading.deltas)
            reply = reading.reply(whole=False)
        chunks.append(Chunk(raw, settles=corrupt or failed or (reading.ended and not had_ended)))
    if fault is not None:
        return chunks, reply, fault
    if not reading.ended:
        return chunks, reading.reply(whole=False), faults.stream_truncated(after=reading.deltas)
    reply = reading.reply(whole=True)
    return chunks, reply, _content_fault(request, reading, reply)


def _read_plain(request: Request, body: bytes) -> _Read:
    chunks = [Chunk(body)]
    parsed = load(body)
    if parsed is None:
        is_page = body.lstrip().startswith(b"<")
        return chunks, None, faults.html_body() if is_page else faults.malformed_body()
    reading = Reading()
    # Without alt=sse, Gemini streams one JSON array.
    for document in as_objects(parsed if isinstance(parsed, list) else [parsed]):
        if document.get("error"):
            reading.fail(document["error"])
        APIS[request.api].read(document, reading)
    if reading.error is not None:
        return chunks, None, lasting_fault(reading.error) or faults.error_body()
    reply = reading.reply(whole=True)
    return chunks, reply, _content_fault(request, reading, reply)


def _content_fault(request: Request, reading: Reading, reply: Reply) -> Fault | None:
    if kind := reading.kind or _ENDINGS.get(reply.finish or ""):
        return KINDS[kind]()
    if any(isinstance(call.arguments, str) for call in reply.tool_calls):
        return faults.bad_tool_arguments()
    # After a tool's result or a prefill, a model may rightly have nothing to add.
    was_asked = bool(request.messages) and request.messages[-1].role == "user"
    if reading.finish and was_asked and not (reply.parts or reply.tool_calls or reply.opaque):
        return faults.empty_reply()
    return None
