"""One JSON document on each line."""

import re

from pytest_llmfault._wire.framing.base import Framing, split_after

_NEWLINES = re.compile(rb"\n+")
_FIRST_LINE = re.compile(rb"\s*\{[^\n]*\}\r?\n")


class JsonLines(Framing):
    def __init__(self, content_type: str = "application/x-ndjson") -> None:
        self.content_type = content_type

    def frame(self, data: bytes, name: str = "") -> bytes:
        return data + b"\n"

    def fields(self, event: bytes) -> tuple[str, bytes]:
        return "", event

    def is_stream(self, body: bytes) -> bool:
        return _FIRST_LINE.match(body) is not None

    def split(self, body: bytes) -> list[bytes]:
        return split_after(_NEWLINES, body)

    def is_whole(self, event: bytes) -> bool:
        return event.endswith(b"\n")
