"""Server-sent events."""

import re

from pytest_llmfault._wire.documents import dump

STREAM_TYPE = ("content-type", "text/event-stream; charset=utf-8")

_BOM = b"\xef\xbb\xbf"
_BLANK_LINES = re.compile(rb"(?>\r\n|\n|\r){2,}")
_FIRST_FIELD = re.compile(rb"\s*(?:data|event|id|retry)?:")


def event(data: object, name: str = "") -> bytes:
    if name:
        return b"event: %b\ndata: %b\n\n" % (name.encode(), dump(data))
    return b"data: %b\n\n" % dump(data)


def is_stream(body: bytes) -> bool:
    """Judged by the bytes, because recordings and mocks often have the wrong content type."""
    return _FIRST_FIELD.match(body.removeprefix(_BOM)) is not None


def split(body: bytes) -> list[bytes]:
    """The events, each with the blank lines that end it. Joined, they are `body` again."""
    ends = [match.end() for match in _BLANK_LINES.finditer(body)]
    bounds = zip([0, *ends], [*ends, len(body)], strict=True)
    return [body[start:end] for start, end in bounds if start < end]


def is_whole(raw: bytes) -> bool:
    return _BLANK_LINES.search(raw) is not None


def fields(raw: bytes) -> tuple[str, bytes]:
    """An event's name and data."""
    name, data = b"", []
    for line in raw.removeprefix(_BOM).splitlines():
        field, _, value = line.partition(b":")
        if field == b"event":
            name = value.strip()
        elif field == b"data":
            data.append(value.removeprefix(b" "))
    return name.decode(errors="replace"), b"\n".join(data)
