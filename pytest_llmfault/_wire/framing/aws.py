"""AWS's binary event stream.

A frame is a prelude, headers, a payload, and a CRC-32 of all three. The prelude holds the lengths
of the frame and of its headers, and a CRC-32 of those.
"""

import base64
import binascii
import struct
import zlib
from collections.abc import Callable

from pytest_llmfault._wire.documents import as_object, as_text, dump, load
from pytest_llmfault._wire.framing.base import Framing

_LENGTHS = struct.Struct(">II")
_CHECKSUM_SIZE = 4
_PRELUDE_SIZE = _LENGTHS.size + _CHECKSUM_SIZE
_STRING = b"\x07"  # The type of every header that Bedrock sends.
_NOT_JSON = b"?"


class AwsFrames(Framing):
    content_type = "application/vnd.amazon.eventstream"

    def frame(self, data: bytes, name: str = "") -> bytes:
        return _frame("event", name, data)

    def exception(self, name: str, body: object) -> bytes:
        return _frame("exception", name, dump(body))

    def fields(self, event: bytes) -> tuple[str, bytes]:
        """An exception reads as an event with an `error`, as in the other framings."""
        if not self.is_whole(event) or _checked(event[:-_CHECKSUM_SIZE]) != event:
            return "", _NOT_JSON
        start = _PRELUDE_SIZE + _LENGTHS.unpack_from(event)[1]
        headers, payload = _headers(event[_PRELUDE_SIZE:start]), event[start:-_CHECKSUM_SIZE]
        if headers.get(":message-type", "event") != "event":
            error = {"type": headers.get(":exception-type"), **as_object(load(payload))}
            return "error", dump({"error": error})
        return headers.get(":event-type", ""), payload

    def is_stream(self, body: bytes) -> bool:
        return _length(body) is not None

    def split(self, body: bytes) -> list[bytes]:
        events, start = [], 0
        while start < len(body):
            length = _length(body[start : start + _PRELUDE_SIZE]) or len(body)
            events.append(body[start : start + length])
            start += length
        return events

    def is_whole(self, event: bytes) -> bool:
        return _length(event) == len(event)

    def edited(self, body: bytes, edit: Callable[[bytes], bytes]) -> bytes:
        """Applies an edit that keeps the length to each frame. Valid checksums stay valid."""

        def frame(event: bytes) -> bytes:
            content = event[:-_CHECKSUM_SIZE]
            return _checked(edit(content)) if _checked(content) == event else edit(event)

        return b"".join(map(frame, self.split(body)))


class AwsChunks(AwsFrames):
    """InvokeModel's frames, each of which holds one of the model's own events in base64."""

    def frame(self, data: bytes, name: str = "") -> bytes:
        return super().frame(dump({"bytes": base64.b64encode(data).decode()}), "chunk")

    def fields(self, event: bytes) -> tuple[str, bytes]:
        name, data = super().fields(event)
        if name != "chunk":
            return name, data
        try:
            return "", base64.b64decode(as_text(as_object(load(data)).get("bytes")).encode())
        except binascii.Error:
            return "", _NOT_JSON


def _frame(message_type: str, name: str, payload: bytes) -> bytes:
    named = {
        f":{message_type}-type": name,
        ":content-type": "application/json",
        ":message-type": message_type,
    }
    headers = b"".join(
        bytes([len(key)]) + key.encode() + _STRING + len(value).to_bytes(2) + value.encode()
        for key, value in named.items()
    )
    length = _PRELUDE_SIZE + len(headers) + len(payload) + _CHECKSUM_SIZE
    return _checked(_checked(_LENGTHS.pack(length, len(headers))) + headers + payload)


def _checked(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CHECKSUM_SIZE)


def _length(data: bytes) -> int | None:
    """The length of the frame that `data` begins with, or None if its prelude is not valid."""
    if len(data) < _PRELUDE_SIZE or not data.startswith(_checked(data[: _LENGTHS.size])):
        return None
    length: int = _LENGTHS.unpack_from(data)[0]
    return length if length > _PRELUDE_SIZE else None


def _headers(data: bytes) -> dict[str, str]:
    headers = {}
    while data:
        name, data = data[1 : 1 + data[0]], data[1 + data[0] :]
        if not data.startswith(_STRING):
            break
        end = 3 + int.from_bytes(data[1:3])  # The type takes one byte, and the length two.
        headers[name.decode("latin-1")], data = data[3:end].decode("latin-1"), data[end:]
    return headers
