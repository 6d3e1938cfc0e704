"""Plays exchanges on real connections."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from pytest_llmfault import _wire
from pytest_llmfault._clock import Aborted, real_monotonic
from pytest_llmfault._model.errors import Crashed, HarnessError
from pytest_llmfault._model.keys import key_digest
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.responses import Chunk, Response
from pytest_llmfault._provider import Break, Exchange, Fetch, Provider
from pytest_llmfault._transports.server import reading
from pytest_llmfault._transports.server.connection import (
    Connection,
    HungUp,
    Incoming,
    RequestError,
    Stopped,
)
from pytest_llmfault._transports.server.environment import caller_behind

# A client starts its timer before we start ours, so its timeout may seem this much early.
_HEAD_START = 0.1

CRASH_ADVICE = "A crash cannot cross a socket: inject faults.hang(), and kill the process."


class _KeyHolder:
    """Identifies the client that uses one key.

    A connection cannot identify a client, since a retry may come on any connection.
    """


class Handler:
    def __init__(self, provider: Provider, host: str) -> None:
        self._provider = provider
        self._host = host
        self._callers: defaultdict[str, _KeyHolder] = defaultdict(_KeyHolder)
        self._aborted: str | None = None

    def serve(self, connection: Connection) -> None:
        """Answers requests for as long as the connection lasts."""
        with suppress(HungUp, Stopped):
            while True:
                try:
                    broke = self._answer(connection, connection.receive())
                except RequestError as error:
                    broke = None
                    _send(connection, _error_response(error))
                connection.flush()
                if broke in (Break.REFUSED, Break.RESET):
                    return connection.reset()
                if broke in (Break.CONNECT_TIMEOUT, Break.READ_TIMEOUT):
                    connection.wait(math.inf)  # The client's own timer must end it.
                if not connection.is_reusable:
                    return connection.linger()

    def _answer(self, connection: Connection, incoming: Incoming) -> Break | None:
        try:
            asked = reading.read(incoming, self._host, self._provider)
            if isinstance(asked, Response):
                _send(connection, asked)
                return None
            exchange = self._open(asked, incoming)
            return self._play(connection, exchange, reading.timeouts(incoming).read)
        except (HungUp, Stopped, RequestError):
            raise
        except BaseException as error:  # A reply function may call `pytest.fail`.
            if isinstance(error, Crashed):
                error = HarnessError(f"Stopped at {error}. {CRASH_ADVICE}")
            # Nobody sees what this thread raises. The harness raises it again, in the test.
            self._provider.note_error(error)
            raise RequestError(400, str(error) or repr(error)) from None

    def _open(self, request: Request, incoming: Incoming) -> Exchange:
        with self._provider.lock:
            # After an abort, do not ask the provider again. It would take this server thread for
            # the runaway application's, and park it.
            if self._aborted is None:
                try:
                    return self._provider.open(
                        request,
                        timeouts=reading.timeouts(incoming),
                        sdk_retry=_wire.sdk_retry(incoming.headers),
                        key_digest=key_digest(incoming.headers),
                        sender=self._callers[caller_behind(incoming.headers)],
                    )
                except Aborted as aborted:
                    self._aborted = str(aborted)
            raise RequestError(400, self._aborted)

    def _play(
        self, connection: Connection, exchange: Exchange, timeout: float | None
    ) -> Break | None:
        """Plays an exchange, but leaves its last bytes for the caller to flush.

        That way the history is complete by the time that the client has the whole response.
        """
        try:
            broke = _follow(connection, self._steps(connection, exchange), timeout)
        except Stopped:
            raise  # The client is still waiting, so the attempt stays pending.
        except BaseException:
            exchange.close()
            raise
        exchange.close()
        return broke

    def _steps(self, connection: Connection, exchange: Exchange) -> Iterator[float | bytes | Break]:
        for step in exchange.head():
            if not isinstance(step, Fetch):
                yield step
            elif step.live:
                self._provider.refuse(
                    "The server reaches no provider, so it can neither record nor go live. "
                    "Record the cassette with a client in the test's own process."
                )
        _begin(connection, exchange.response)
        yield from exchange.body()


def _follow(
    connection: Connection, steps: Iterator[float | bytes | Break], timeout: float | None
) -> Break | None:
    for step in steps:
        if isinstance(step, Break):
            return step
        if isinstance(step, bytes):
            connection.write(step)
        else:
            _wait(connection, step, is_timeout=step == timeout)
    connection.end()
    return None


def _wait(connection: Connection, seconds: float, *, is_timeout: bool) -> None:
    due = real_monotonic() + seconds
    try:
        connection.flush()
        connection.wait(seconds)
    except HungUp:
        if not is_timeout or due - real_monotonic() > min(_HEAD_START, seconds / 2):
            raise


def _begin(connection: Connection, response: Response) -> None:
    assert response.status is not None
    chunks = response.chunks
    at_once = response.ending == "complete" and len(chunks) == 1 and not chunks[0].delay
    connection.begin(response.status, response.headers, len(chunks[0].data) if at_once else None)


def _send(connection: Connection, response: Response) -> None:
    _begin(connection, response)
    connection.write(response.body)
    connection.end()


def _error_response(cause: RequestError) -> Response:
    """Every SDK shows the message of an error in this shape."""
    error = {"type": "llmfault_error", "message": f"llmfault: {cause}"}
    body = json.dumps({"type": "error", "error": error}).encode()
    headers = ("content-type", "application/json"), ("x-should-retry", "false")
    return Response(status=cause.status, headers=headers, chunks=(Chunk(body),))
