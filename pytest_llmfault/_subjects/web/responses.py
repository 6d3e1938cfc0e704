"""Reads what an application has sent, as its client would."""

import json
from collections.abc import Iterator
from contextlib import suppress
from email.message import Message

from pytest_llmfault._model.web import WebEvent, WebResponse, joined_text
from pytest_llmfault._provider.asgi import SentResponse
from pytest_llmfault._wire.framing.sse import SSE


def read_response(sent: SentResponse) -> WebResponse:
    assert sent.status is not None
    headers = {name.lower(): value for name, value in sent.headers}
    content = b"".join(sent.chunks)
    content_type = Message()
    content_type["content-type"] = headers.get("content-type", "")
    try:
        text = content.decode(content_type.get_content_charset("utf-8"), errors="replace")
    except LookupError:  # The charset is unknown.
        text = content.decode(errors="replace")
    events = _events_in(content, content_type.get_content_type(), "content-length" not in headers)
    if events is not None:
        text = joined_text(events)
    return WebResponse(sent.status, headers, content, text, events)


def _events_in(content: bytes, media_type: str, is_streamed: bool) -> list[WebEvent] | None:
    """The bytes count for more than the media type, which streams often have wrong."""
    if SSE.is_stream(content) and (is_streamed or media_type == "text/event-stream"):
        return list(_server_sent_events(content))
    lines = [line for line in content.splitlines() if line.strip()]
    is_one_document = len(lines) < 2 and (media_type == "application/json" or not is_streamed)
    if lines and not is_one_document:
        with suppress(ValueError):
            values = [json.loads(line) for line in lines]
            if all(isinstance(value, dict | list | str) for value in values):
                return [WebEvent("", value) for value in values]
    return None


def _server_sent_events(content: bytes) -> Iterator[WebEvent]:
    for event in SSE.split(content):
        name, data = SSE.fields(event)
        if name or data:  # Anything else is a comment that keeps the connection alive.
            yield WebEvent(name, _parsed(data.decode(errors="replace")))


def _parsed(data: str) -> object:
    """A token such as `42` or `true` is text, although it is valid JSON."""
    if data.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError):
            return json.loads(data)
    return data
