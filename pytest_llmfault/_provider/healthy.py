"""The healthy reply to a request, from the first source that has one.

The sources are the test's `reply`, its cassette, its own mock or the real provider, and last a
synthetic reply.
"""

import threading
from collections.abc import Callable, Coroutine, Generator, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal

from pytest_llmfault import _wire, faults
from pytest_llmfault._model.errors import HarnessError, Inapplicable
from pytest_llmfault._model.events import Attempt, Source
from pytest_llmfault._model.faults import Crash, Delay, Fault, has_trait
from pytest_llmfault._model.responses import Response
from pytest_llmfault._provider.off_cassette import OffCassette, identity
from pytest_llmfault._provider.replies import Replies, as_reply

if TYPE_CHECKING:
    from pytest_llmfault._cassette import Cassette

__tracebackhide__ = True

_HeaderList = Sequence[tuple[str, str]]
_SourcedResponse = tuple[Response, Source]


class Break(Enum):
    """How a connection fails, as the client sees it."""

    REFUSED = "refused"
    RESET = "reset"
    CUT = "cut"
    CONNECT_TIMEOUT = "connect timeout"
    READ_TIMEOUT = "read timeout"


FAULT_OF = {
    Break.REFUSED: faults.connect_error(),
    Break.RESET: faults.connection_reset(),
    Break.CUT: faults.connection_reset(),
    Break.CONNECT_TIMEOUT: faults.connect_timeout(),
    Break.READ_TIMEOUT: faults.hang(),
}


@dataclass(frozen=True, kw_only=True)
class Fetched:
    """What the test's own mock or the real provider answered, with the request as it was sent."""

    source: Literal["mock", "live"]
    url: str
    request_headers: _HeaderList
    request_body: bytes
    status: int | None = None
    headers: _HeaderList = ()
    body: bytes = b""  # Already decompressed.
    # How the connection failed, either in place of the headers or after the body.
    broke: Break | None = None


@dataclass(frozen=True)
class Miss:
    """The test's own vcrpy cassette has no such request."""

    error: Exception


@dataclass
class Fetch:
    """Asks the transport for the answer of the test's own mock, or else of a `live` provider."""

    live: bool = False
    # If this is given, the transport sends nothing, and runs this coroutine instead.
    work: Callable[[], Coroutine[Any, Any, None]] | None = None
    result: Fetched | Miss | None = None  # The transport sets it before the exchange goes on.

    @property
    def broke(self) -> Break | None:
        return self.result.broke if isinstance(self.result, Fetched) else None


class HealthyReplies:
    def __init__(
        self,
        cassette: "Cassette | None",
        upstream: str,
        validator: _wire.Validator,
        lock: threading.RLock,
    ) -> None:
        self.given = Replies()
        self.off_cassette = OffCassette()
        self._cassette = cassette
        self._upstream = upstream
        self._validator = validator
        self._lock = lock
        # A reply from upstream that a fault then damaged is kept for the retry.
        self._held: dict[Hashable, _SourcedResponse] = {}

    def find(
        self, attempt: Attempt, fetch: Fetch, consume: bool
    ) -> Generator[Fetch, None, _SourcedResponse]:
        """Without `consume`, the same reply is left for the retry."""
        found = self._given(attempt, consume) or self._recorded(attempt, consume)
        miss = None
        if found is None and self._upstream != "synthetic":
            fetch.live = self._may_go_live(attempt)
            yield fetch
            if isinstance(fetch.result, Fetched):
                found = self._keep(attempt, fetch.result, consume)
            elif fetch.result:
                miss = f"The test's vcrpy cassette has no such request.\n{fetch.result.error}"
        if consume and found:
            with self._lock:
                self.off_cassette.resume(attempt.request)
        return found or self._synthetic(attempt, miss)

    def _may_go_live(self, attempt: Attempt) -> bool:
        if self._cassette is not None and self._cassette.records:
            return True
        return self._upstream == "live" and (self._cassette is None or self._is_explained(attempt))

    def _given(self, attempt: Attempt, consume: bool) -> _SourcedResponse | None:
        request = attempt.request
        with self._lock:
            given = self.given.take(attempt, consume=consume)
        if given is None:
            return None
        if rejection := self._validator.rejection(request, via_server=attempt.via_server):
            return rejection, "reply"
        content = given(request) if callable(given) else given
        if isinstance(content, Fault):
            return _faulted(attempt, content), "reply"
        reply = as_reply(content)
        is_marked = attempt.stamp in reply.text  # It can be traced as a synthetic reply is.
        return _wire.render(request, reply, attempt.stamp), "synthetic" if is_marked else "reply"

    def _recorded(self, attempt: Attempt, consume: bool) -> _SourcedResponse | None:
        if self._cassette and (played := self._cassette.play(attempt.request, consume=consume)):
            return played, "cassette"
        if not self._held:
            return None
        key = identity(attempt.request)
        return self._held.pop(key, None) if consume else self._held.get(key)

    def _keep(self, attempt: Attempt, fetched: Fetched, consume: bool) -> _SourcedResponse:
        found = _adopt(attempt, fetched), fetched.source
        if self._cassette and self._cassette.records and fetched.broke is None:
            assert fetched.status is not None
            self._cassette.add(
                attempt.request,
                url=fetched.url,
                request_headers=fetched.request_headers,
                request_body=fetched.request_body,
                status=fetched.status,
                headers=fetched.headers,
                body=fetched.body,
                consume=consume,
            )
        elif not consume:
            self._held[identity(attempt.request)] = found
        return found

    def _synthetic(self, attempt: Attempt, miss: str | None) -> _SourcedResponse:
        request, stamp, cassette = attempt.request, attempt.stamp, self._cassette
        source: Source = "synthetic"
        if cassette or miss:
            if not self._is_explained(attempt):
                raise HarnessError(cassette.explain_miss(request) if cassette else miss)
            source = "off-cassette"
        rejection = self._validator.rejection(request, via_server=attempt.via_server)
        return rejection or _wire.render(request, _wire.synthesize(request, stamp), stamp), source

    def _is_explained(self, attempt: Attempt) -> bool:
        with self._lock:
            return self.off_cassette.explains(attempt.request, attempt.call)


def _faulted(attempt: Attempt, fault: Fault) -> Response:
    """The response to a fault that a reply function returned. A scripted fault overrules it."""
    request, stamp = attempt.request, attempt.stamp
    reason = (
        "it is a fault of tools"
        if not fault.hits_requests
        else _wire.why_inapplicable(request, fault)
    )
    if reason:
        raise Inapplicable(f"A reply function returned {fault!r}, which cannot apply: {reason}.")
    is_overruled = attempt.fault and not isinstance(attempt.fault.effect, Delay)
    if is_overruled or has_trait(fault, "passes") or isinstance(fault.effect, Delay | Crash):
        response = _wire.render(request, _wire.synthesize(request, stamp), stamp)
    else:
        response = _wire.apply(request, fault, None, stamp)
    if is_overruled or has_trait(fault, "passes"):
        return response
    delay = fault.effect.seconds if isinstance(fault.effect, Delay) else 0
    return replace(response, fault=fault, delay=delay)


def _adopt(attempt: Attempt, fetched: Fetched) -> Response:
    if fetched.status is None:
        assert fetched.broke is not None
        return Response(status=None, ending="reset", fault=FAULT_OF[fetched.broke])
    response = _wire.adopt(attempt.request, fetched.status, fetched.headers, fetched.body)
    if fetched.broke is None:
        return response
    stalled = fetched.broke is Break.READ_TIMEOUT
    return replace(
        response, ending="cut", fault=faults.stream_stall() if stalled else faults.stream_cut()
    )
