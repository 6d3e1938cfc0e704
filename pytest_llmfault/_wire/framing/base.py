"""What the rest of the layer needs from a framing."""

import re
from abc import ABC, abstractmethod

from pytest_llmfault._wire.documents import dump


class Framing(ABC):
    content_type: str

    def event(self, data: object, name: str = "") -> bytes:
        return self.frame(dump(data), name)

    @abstractmethod
    def frame(self, data: bytes, name: str = "") -> bytes:
        """An event that holds `data`, which need not be JSON."""

    @abstractmethod
    def fields(self, event: bytes) -> tuple[str, bytes]:
        """An event's name and data."""

    @abstractmethod
    def is_stream(self, body: bytes) -> bool:
        """Judges by the bytes, because recordings and mocks often have the wrong content type."""

    @abstractmethod
    def split(self, body: bytes) -> list[bytes]:
        """The events, of which the last may be unfinished. Joined, they are `body` again."""

    @abstractmethod
    def is_whole(self, event: bytes) -> bool:
        """Whether an event that `split` gave has its end."""


def split_after(separator: re.Pattern[bytes], body: bytes) -> list[bytes]:
    ends = [match.end() for match in separator.finditer(body)]
    bounds = zip([0, *ends], [*ends, len(body)], strict=True)
    return [body[start:end] for start, end in bounds if start < end]
