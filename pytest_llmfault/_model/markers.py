"""Markers in synthetic replies, which show what attempt a call's result came from.

They hold only letters and digits and match in any case, so they outlive most rewriting.
"""

import hashlib
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from pytest_llmfault._model.messages import Request

_STAMP = re.compile(r"sim\d+x[0-9a-f]{5}", re.IGNORECASE)
_MARKER = re.compile(rf"({_STAMP.pattern})p(\d\d)", re.IGNORECASE)
MOST_PARTS = 100  # A marker's part has two digits.


class Marker(NamedTuple):
    stamp: str
    part: int

    def __str__(self) -> str:
        return f"{self.stamp}p{self.part:02}"


def stamp_for(number: int, request: Request, fault_kind: str | None) -> str:
    """The share of a marker that names its attempt.

    The number alone would let a reply cached by an earlier test pass for one of this test's,
    and a process-wide counter would make no two histories alike.
    """
    said = [message.content for message in request.messages]
    digest = zlib.crc32(ascii((said, request.model, fault_kind)).encode())
    return f"sim{number}x{digest & 0xFFFFF:05x}"


def find_markers(text: str) -> list[Marker]:
    return [Marker(stamp.lower(), int(part)) for stamp, part in _MARKER.findall(text)]


def has_marker(text: str) -> bool:
    return _MARKER.search(text) is not None


def has_stamp(text: str) -> bool:
    """Whether the text holds a marker, or the id of a synthetic reply or tool call."""
    return _STAMP.search(text) is not None


def vector_noise(text: str, size: int) -> list[float]:
    """The noise in a text's synthetic embedding. Bytes run to 255, so this centres them."""
    return [byte - 127.5 for byte in hashlib.shake_128(ascii(text).encode()).digest(size)]


def vector_marker(vector: Sequence[float]) -> tuple[bool, ...]:
    """The signs of an embedding's first numbers, which outlive rounding and scaling."""
    return tuple(number > 0 for number in vector)


def without_markers(text: str, replacement: str = "") -> str:
    return _MARKER.sub(replacement, text)
