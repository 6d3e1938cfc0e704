"""One attempt, from request to hang-up, as steps that any front end can carry out.

`head()` and then `body()` yield a number of seconds to wait, bytes to deliver, a `Fetch` to carry
out, or a `Break`, which is the last step.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

from pytest_llmfault import _wire, faults
from pytest_llmfault._model.copying import with_changes
from pytest_llmfault._model.errors import Crashed
from pytest_llmfault._model.events import Attempt, Outcome
from pytest_llmfault._model.faults import Crash, Delay, Fault, has_trait
from pytest_llmfault._model.responses import Ending, Response
from pytest_llmfault._provider.capacity import Admission
from pytest_llmfault._provider.healthy import Break, Fetch, HealthyReplies
from pytest_llmfault._provider.journal import Journal
from pytest_llmfault._provider.recorder import recorder_of

__tracebackhide__ = True

# A wait that nothing else ends lasts this long. It is Linux's default for TCP keep-alive, and
# longer than any SDK's or framework's default timeout.
ENDLESS = 7200


class Exchange:
    response: Response  # It is set once `head` has run to its end.

    def __init__(
        self,
        attempt: Attempt,
        admission: Admission,
        healthy: HealthyReplies,
        journal: Journal,
        *,
        on_error: Callable[[Exception], None],
        on_settled: Callable[[Attempt], None],
    ) -> None:
        self._attempt = attempt
        self._admission = admission
        self._healthy_replies = healthy
        self._journal = journal
        self._on_error = on_error
        self._on_settled = on_settled
        self._request = attempt.request
        self._changes: dict[str, Any] = {}
        self._fetch = Fetch()
        self._settled = False
        self._recorder = recorder_of(journal)
        if self._recorder:
            new_frames = self._recorder.note_request(attempt)
            if new_frames != attempt.new_frames:
                self._write(new_frames=new_frames)

    def head(self) -> Iterator[float | Fetch | Break]:
        admission, (delay, fault) = self._admission, self._opening()
        # The wait comes first, so that a client that gives up has used no reply up.
        if delay and not (yield from self._silence(delay)):
            return
        try:
            response = admission.rejection or (yield from self._respond(fault))
        except Exception as error:
            self._on_error(error)
            raise
        if admission.headers:
            ours = dict(admission.headers)
            others = (pair for pair in response.headers if pair[0].lower() not in ours)
            response = replace(response, headers=(*others, *admission.headers))
        self.response = response
        self._changes.update(reply=response.reply, intact=response.intact, defect=response.defect)
        if response.fault and not fault:
            self._changes["fault"] = response.fault
            if isinstance(response.fault.effect, Crash):
                raise Crashed(f"{response.fault!r} at request {self._attempt.number}")
        if response.delay and not (yield from self._silence(response.delay)):
            return
        if response.status is None:
            yield from self._end(response.ending)
            return
        # Whatever its status, a response holds its connection until the client lets go of it.
        self._changes.update(status=response.status, closed=False)
        if response.status >= 400:
            self._changes["error_body"] = b"".join(chunk.data for chunk in response.chunks)
            self._settle()
        else:
            self._write()

    def _opening(self) -> tuple[float, Fault | None]:
        """The silence before the response is made, and the fault that is left to apply."""
        fault, latency = self._attempt.fault, self._admission.latency
        if fault and isinstance(fault.effect, Delay):
            return fault.effect.seconds, None
        return (0 if fault and not _wire.needs_reply(self._request, fault) else latency), fault

    def body(self) -> Iterator[float | bytes | Break]:
        response = self.response
        last = len(response.chunks) if response.ending == "complete" else None
        for position, chunk in enumerate(response.chunks, 1):
            if chunk.delay:
                self._note_reader()
                if not (yield from self._silence(chunk.delay)):
                    return
            if chunk.settles or position == last:
                self._settle()
            self._journal.unread.add(self._attempt.number)
            yield chunk.data
            self._journal.unread.discard(self._attempt.number)
        if response.ending == "stall":
            self._note_reader()
        yield from self._end(response.ending)

    def _note_reader(self) -> None:
        """One task may open a stream, and leave it to another."""
        self._journal.readers[self._attempt.number] = self._journal.actor()

    def close(self) -> None:
        """The client has let go, whether or not it read everything."""
        if not self._settled and self._attempt.call in self._journal.abandoned_calls:
            self._changes["caller_left"] = True
        if not self._settled and self._attempt.number in self._journal.unread:
            self._changes["had_enough"] = True
        self._settle("cancelled")
        if not self._attempt.closed:
            self._write(closed=True)

    def _respond(self, fault: Fault | None) -> Generator[Fetch, None, Response]:
        if fault is None:
            return (yield from self._healthy(consume=True))
        if isinstance(fault.effect, Crash):
            if fault.effect.after:
                self._changes["reply"] = (yield from self._healthy(consume=False)).reply
            raise Crashed(f"{fault!r} at request {self._attempt.number}")
        healthy = None
        if _wire.needs_reply(self._request, fault):
            healthy = yield from self._healthy(consume=has_trait(fault, "keeps_content"))
        return _wire.apply(self._request, fault, healthy, self._attempt.stamp)

    def _healthy(self, *, consume: bool) -> Generator[Fetch, None, Response]:
        response, source = yield from self._healthy_replies.find(
            self._attempt, self._fetch, consume
        )
        self._changes["source"] = source
        return response

    def _silence(self, seconds: float) -> Generator[float | Break, None, bool]:
        """Waits, and returns False if the request's read timeout came first."""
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
            yield self._fetch.broke or Break(ending)

    def _settle(self, outcome: Outcome | None = None) -> None:
        if self._settled:
            return
        self._settled = True
        if outcome is None:
            fault = self._changes.get("fault", self._attempt.fault)
            outcome = "failed" if fault and fault.severity else "ok"
        if outcome == "failed" and self._request.stream and self._attempt.status == 200:
            self._changes["reader_path"] = self._journal.sources.current_path_with_source()
        with self._journal.lock:
            order = self._journal.next_order()
            self._write(outcome=outcome, ended=self._journal.clock.now, end_order=order)
            self._on_settled(self._attempt)
            if self._recorder:
                self._recorder.note_end(self._attempt)

    def _write(self, **changes: Any) -> None:
        self._attempt = with_changes(self._attempt, self._changes | changes)
        self._changes.clear()
        self._journal.attempts[self._attempt.number - 1] = self._attempt
