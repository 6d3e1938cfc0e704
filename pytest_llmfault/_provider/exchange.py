"""One attempt, from request to hang-up, as steps that any front end can carry out.

`head()` and then `body()` yield a number of seconds to wait, bytes to deliver, `FETCH` (call
`supply` before going on) or a `Break`, which is the last step.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import TYPE_CHECKING, Any, Final, Literal

from pytest_llmfault import _wire, faults
from pytest_llmfault._model.errors import Crashed, HarnessError
from pytest_llmfault._model.events import Attempt, Outcome, Source
from pytest_llmfault._model.faults import Crash, Delay, Fault
from pytest_llmfault._model.responses import Ending, Response
from pytest_llmfault._provider.capacity import Admission
from pytest_llmfault._provider.detours import identity
from pytest_llmfault._provider.replies import as_reply

if TYPE_CHECKING:
    from pytest_llmfault._provider.provider import Provider

__tracebackhide__ = True

FETCH: Final = "fetch"
# How long a wait lasts that nothing else ends: Linux's default for TCP keep-alive, and longer
# than any SDK's or framework's default timeout.
ENDLESS = 7200

Headers = Sequence[tuple[str, str]]


class Break(Enum):
    """How a connection fails, as the client sees it."""

    REFUSED = "refused"
    RESET = "reset"
    CUT = "cut"
    CONNECT_TIMEOUT = "connect timeout"
    READ_TIMEOUT = "read timeout"


_FAULT_OF = {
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
    request_headers: Headers
    request_body: bytes
    status: int | None = None
    headers: Headers = ()
    body: bytes = b""  # decompressed
    broke: Break | None = None  # in place of the headers, or after the body


class Exchange:
    response: Response  # once `head` has run to its end

    def __init__(
        self,
        provider: "Provider",
        attempt: Attempt,
        admission: Admission,
        fault_ends_at: float | None,
    ) -> None:
        self._provider = provider
        self._attempt = attempt
        self._admission = admission
        self._fault_ends_at = fault_ends_at
        self._request = attempt.request
        self._changes: dict[str, Any] = {}
        self._fetched: Fetched | None = None
        self._miss: str | None = None
        self._settled = False

    @property
    def may_go_live(self) -> bool:
        """Whether a fetch that no mock answers should use the real transport."""
        cassette = self._provider.cassette
        if cassette is not None and cassette.records:
            return True
        return self._provider.upstream == "live" and (cassette is None or self._is_detour())

    def supply(self, fetched: Fetched | None, *, miss: str | None = None) -> None:
        """Answers a `FETCH`. `miss` says why the test's own cassette had nothing."""
        self._fetched, self._miss = fetched, miss

    def head(self) -> Iterator[float | Literal["fetch"] | Break]:
        fault, admission = self._attempt.fault, self._admission
        delay = admission.latency
        if fault and isinstance(fault.effect, Delay):
            delay, fault = fault.effect.seconds, None
        elif fault and not _wire.needs_reply(self._request, fault):
            delay = 0
        # Before the reply is chosen, so that a client that gives up has used none up.
        if delay and not (yield from self._silence(delay)):
            return
        try:
            response = admission.refusal or (yield from self._respond(fault))
        except Exception as error:
            self._provider.note_error(error)
            raise
        if admission.headers:
            ours = dict(admission.headers)
            others = (pair for pair in response.headers if pair[0].lower() not in ours)
            response = replace(response, headers=(*others, *admission.headers))
        self.response = response
        self._changes.update(reply=response.reply, intact=response.intact)
        if response.fault and not fault:
            self._changes["fault"] = response.fault
        if response.delay and not (yield from self._silence(response.delay)):
            return
        if response.status is None:
            yield from self._end(response.ending)
            return
        self._changes["status"] = response.status
        if response.status >= 400:
            self._settle()
        elif self._request.stream:
            self._write(closed=False)

    def body(self) -> Iterator[float | bytes | Break]:
        response = self.response
        last = len(response.chunks) if response.ending == "complete" else None
        for position, chunk in enumerate(response.chunks, 1):
            if chunk.delay and not (yield from self._silence(chunk.delay)):
                return
            if chunk.settles or position == last:
                self._settle()
            yield chunk.data
        yield from self._end(response.ending)

    def close(self) -> None:
        """The client has let go, whether or not it read everything."""
        self._settle("cancelled")
        if not self._attempt.closed:
            self._write(closed=True)

    def _respond(self, fault: Fault | None) -> Generator[Literal["fetch"], None, Response]:
        if fault is None:
            return (yield from self._healthy(consume=True))
        if isinstance(fault.effect, Crash):
            if fault.effect.after:
                self._changes["reply"] = (yield from self._healthy(consume=False)).reply
            raise Crashed(f"{fault!r} at request {self._attempt.number}")
        healthy = None
        if _wire.needs_reply(self._request, fault):
            # Drift leaves the content whole, so the application goes on and does not ask again.
            healthy = yield from self._healthy(consume=fault.kind == "model_drift")
        return _wire.apply(self._request, fault, healthy, self._attempt.stamp)

    def _healthy(self, *, consume: bool) -> Generator[Literal["fetch"], None, Response]:
        provider = self._provider
        found = self._given(consume) or self._recorded(consume)
        if found is None and provider.upstream != "synthetic":
            yield FETCH
            found = self._from_upstream(consume)
        response, source = found or self._made_up()
        self._changes["source"] = source
        if consume and found:
            with provider.lock:
                provider.detours.resume(self._request)
        return response

    def _given(self, consume: bool) -> tuple[Response, Source] | None:
        request = self._request
        with self._provider.lock:
            given = self._provider.replies.take(request, consume=consume)
        if given is None:
            return None
        if rejection := _wire.rejection(request):
            return rejection, "reply"
        reply = as_reply(given(request) if callable(given) else given)
        return _wire.render(request, reply, self._attempt.stamp), "reply"

    def _recorded(self, consume: bool) -> tuple[Response, Source] | None:
        provider = self._provider
        if provider.cassette and (played := provider.cassette.play(self._request, consume=consume)):
            return played, "cassette"
        if not provider.held:
            return None
        key = identity(self._request)
        return provider.held.pop(key, None) if consume else provider.held.get(key)

    def _from_upstream(self, consume: bool) -> tuple[Response, Source] | None:
        fetched, provider, request = self._fetched, self._provider, self._request
        if fetched is None:
            return None
        response = _adopt(self._attempt, fetched)
        if provider.cassette and provider.cassette.records and fetched.broke is None:
            assert fetched.status is not None
            provider.cassette.add(
                request,
                url=fetched.url,
                request_headers=fetched.request_headers,
                request_body=fetched.request_body,
                status=fetched.status,
                headers=fetched.headers,
                body=fetched.body,
                consume=consume,
            )
        elif not consume:
            provider.held[identity(request)] = response, fetched.source
        return response, fetched.source

    def _made_up(self) -> tuple[Response, Source]:
        request, stamp, cassette = self._request, self._attempt.stamp, self._provider.cassette
        source: Source = "synthetic"
        if cassette or self._miss:
            if not self._is_detour():
                raise HarnessError(cassette.explain_miss(request) if cassette else self._miss)
            source = "off-cassette"
        rejection = _wire.rejection(request)
        return rejection or _wire.render(request, _wire.synthesize(request, stamp), stamp), source

    def _is_detour(self) -> bool:
        with self._provider.lock:
            return self._provider.detours.explains(self._request, self._attempt.call)

    def _silence(self, seconds: float) -> Generator[float | Break, None, bool]:
        """Waits. False if the request's read timeout came first."""
        timeout = self._attempt.timeouts.read
        if timeout is not None and timeout <= seconds:
            if self._attempt.fault is None:
                self._changes.setdefault("fault", faults.latency(seconds))
            yield from self._time_out(timeout, Break.READ_TIMEOUT)
            return False
        yield seconds
        return True

    def _time_out(self, timeout: float | None, error: Break) -> Iterator[float | Break]:
        yield ENDLESS if timeout is None else timeout
        self._changes["endless" if timeout is None else "timed_out"] = True
        self._settle("failed")
        yield Break.RESET if timeout is None else error

    def _end(self, ending: Ending) -> Iterator[float | Break]:
        timeouts = self._attempt.timeouts
        if ending == "stall":
            yield from self._time_out(timeouts.read, Break.READ_TIMEOUT)
        elif ending == "unreachable":
            yield from self._time_out(timeouts.connect, Break.CONNECT_TIMEOUT)
        elif ending == "complete":
            self._settle()
        else:
            self._settle("failed")
            yield (self._fetched and self._fetched.broke) or Break(ending)

    def _settle(self, outcome: Outcome | None = None) -> None:
        if self._settled:
            return
        self._settled = True
        if outcome is None:
            fault = self._changes.get("fault", self._attempt.fault)
            outcome = "failed" if fault and fault.severity else "ok"
        provider = self._provider
        with provider.lock:
            order = provider.journal.next_order()
            self._write(outcome=outcome, ended=provider.clock.now, end_order=order)
            provider.watch_for_runaway(self._attempt, self._fault_ends_at)

    def _write(self, **changes: Any) -> None:
        self._attempt = replace(self._attempt, **{**self._changes, **changes})
        self._changes.clear()
        self._provider.journal.attempts[self._attempt.number - 1] = self._attempt


def _adopt(attempt: Attempt, fetched: Fetched) -> Response:
    if fetched.status is None:
        assert fetched.broke is not None
        return Response(status=None, ending="reset", fault=_FAULT_OF[fetched.broke])
    response = _wire.adopt(attempt.request, fetched.status, fetched.headers, fetched.body)
    if fetched.broke is None:
        return response
    stalled = fetched.broke is Break.READ_TIMEOUT
    return replace(
        response, ending="cut", fault=faults.stream_stall() if stalled else faults.stream_cut()
    )
