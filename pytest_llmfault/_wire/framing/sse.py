"""Server-sent events."""

import re

from pytest_llmfault._wire.framing.base import Framing, split_after

_BOM = b"\xef\xbb\xbf"
_BLANK_LINES = re.compile(rb"(?>\r\n|\n|\r){2,}")
_FIRST_FIELD = re.compile(rb"\s*(?:data|event|id|retry)?:")


class ServerSentEvents(Framing):
    content_type = "text/event-stream; charset=utf-8"

    def __init__(self, newline: bytes = b"\n") -> None:
        self._newline = newline

    def frame(self, data: bytes, name: str = "") -> bytes:
        heading = b"event: " + name.encode() + self._newline if name else b""
        return heading + b"data: " + data + self._newline * 2

    def fields(self, event: bytes) -> tuple[str, bytes]:
        name, data = b"", []
        for line in event.removeprefix(_BOM).splitlines():
            field, _, value = line.partition(b":")
            if field == b"event":
                name = value.strip()
            elif field == b"data":
                data.append(value.removeprefix(b" "))
        if not data and event.lstrip().startswith(b"{"):  # Gemini ends a stream with a bare error.
            data = [event]
        return name.decode(errors="replace"), b"\n".join(data)

    def is_stream(self, body: bytes) -> bool:
        return _FIRST_FIELD.match(body.removeprefix(_BOM)) is not None

    def split(self, body: bytes) -> list[bytes]:
        return split_after(_BLANK_LINES, body)

    def is_whole(self, event: bytes) -> bool:
        return _BLANK_LINES.search(event) is not None


SSE = ServerSentEvents()
