"""A simulated response, as a description that every front end plays in the same way."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.messages import Defect, Reply

# complete: a clean end. cut: the peer closes mid-body. reset: a TCP reset. stall: silence.
# refused and unreachable: the connection is turned down, or never answered.
Ending = Literal["complete", "cut", "reset", "stall", "refused", "unreachable"]


@dataclass(frozen=True, slots=True)
class Chunk:
    data: bytes
    delay: float = 0  # the silence before it
    # A client that has read this chunk knows the attempt's outcome, and may hang up. The last chunk
    # of a complete response does so even without this flag.
    settles: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Response:
    status: int | None  # None: `ending` comes in place of the headers
    headers: tuple[tuple[str, str], ...] = ()
    chunks: tuple[Chunk, ...] = ()
    ending: Ending = "complete"
    delay: float = 0  # the silence before the headers
    reply: Reply | None = None  # what the chunks amount to
    intact: Reply | None = None  # the healthy reply, if a fault has cut or edited it
    fault: Fault | None = None  # what is wrong with a response that we did not make
    defect: Defect | None = None  # why the provider refused the request

    @property
    def body(self) -> bytes:
        return b"".join(chunk.data for chunk in self.chunks)


def decoded_headers(headers: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    """The headers without those that describe the body as it was on the wire."""
    stale = ("content-length", "content-encoding", "transfer-encoding")
    return tuple((name, value) for name, value in headers if name.lower() not in stale)
