"""One client's HTTP/1.1 connection. Every blocking call here ends when the server stops."""

import selectors
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from http.client import responses as reasons
from typing import Self

import h11

from pytest_llmfault._clock import real_monotonic

MAX_BODY = 64 * 2**20  # twice what Anthropic accepts
_MAX_HEAD = 64 * 2**10
_BLOCK = 64 * 2**10
_LINGER = 2.0
_LONGEST_SELECT = 86_400  # the system call's timeout overflows after a few weeks
_FRAMING = ("content-length", "transfer-encoding")
_NO_BODY = (204, 304)


class HungUp(Exception):
    """The client has closed the connection."""


class Stopped(Exception):
    """The server is shutting down."""


class RequestError(Exception):
    """The server's own answer to a request that the simulated provider cannot take."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def too_large() -> RequestError:
    return RequestError(413, f"The request's body is over the limit of {MAX_BODY // 2**20} MiB.")


@dataclass(frozen=True)
class Incoming:
    method: str
    target: str
    headers: dict[str, str]  # by names in lower case
    body: bytes


class Connection:
    """A client's connection. `stop` is a socket that becomes readable when the server stops."""

    def __init__(self, client: socket.socket, stop: socket.socket) -> None:
        self._socket = client
        self._stop = stop
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_HEAD)
        self._selector = selectors.DefaultSelector()
        self._selector.register(client, selectors.EVENT_READ)
        self._selector.register(stop, selectors.EVENT_READ)
        self._unsent: list[bytes] = []
        self._read_ahead = 0
        self._is_head = self._has_body = False
        client.setblocking(False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._selector.close()
        self._socket.close()

    def receive(self) -> Incoming:
        """The next whole request."""
        if self._http.our_state is h11.DONE:
            self._http.start_next_cycle()
        self._read_ahead, self._is_head = 0, False
        head = self._next_event()
        if not isinstance(head, h11.Request):
            raise HungUp
        self._is_head = head.method == b"HEAD"
        headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        if int(headers.get("content-length", 0)) > MAX_BODY:
            raise too_large()
        if self._http.they_are_waiting_for_100_continue:
            self._queue(h11.InformationalResponse(status_code=100, headers=[], reason="Continue"))
            self.flush()
        body = bytearray()
        while isinstance(event := self._next_event(), h11.Data):
            body += event.data
            if len(body) > MAX_BODY:
                raise too_large()
        return Incoming(head.method.decode(), head.target.decode(), headers, bytes(body))

    def begin(self, status: int, headers: Iterable[tuple[str, str]], length: int | None) -> None:
        """Queues a response's head. Without a `length`, its body is sent in chunks."""
        fields = [(name, str(value)) for name, value in headers if name.lower() not in _FRAMING]
        if length is not None and status not in _NO_BODY:
            fields.append(("content-length", str(length)))
        if self._http.their_state not in (h11.DONE, h11.MUST_CLOSE):
            fields.append(("connection", "close"))
        self._has_body = status not in _NO_BODY and not self._is_head
        encoded = [(name.encode(), value.encode()) for name, value in fields]
        self._queue(
            h11.Response(status_code=status, headers=encoded, reason=reasons.get(status, ""))
        )

    def write(self, data: bytes) -> None:
        if data and self._has_body:  # an empty chunk would end the body
            self._queue(h11.Data(data))

    def end(self) -> None:
        self._queue(h11.EndOfMessage())

    def flush(self) -> None:
        data = memoryview(b"".join(self._unsent))
        self._unsent.clear()
        while data and self._select(selectors.EVENT_WRITE, None):
            try:
                data = data[self._socket.send(data) :]
            except OSError:
                raise HungUp from None

    @property
    def is_reusable(self) -> bool:
        return self._http.our_state is h11.DONE and self._http.their_state is h11.DONE

    def wait(self, seconds: float) -> None:
        """Stays silent, and raises `HungUp` as soon as the client leaves."""
        deadline = real_monotonic() + seconds
        while (left := deadline - real_monotonic()) > 0:
            if self._select(selectors.EVENT_READ, min(left, _LONGEST_SELECT)):
                data = self._read()  # a pipelined request, if anything
                self._read_ahead += len(data)
                if not data or self._read_ahead > MAX_BODY:
                    raise HungUp
                self._http.receive_data(data)

    def reset(self) -> None:
        """Makes the close a TCP reset."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def linger(self) -> None:
        """Shuts down our side, and reads until the client closes.

        Closing with unread input would send a TCP reset, and the client could lose the response.
        """
        deadline = real_monotonic() + _LINGER
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        while (left := deadline - real_monotonic()) > 0:
            if self._select(selectors.EVENT_READ, left) and not self._read():
                return

    def _queue(self, event: h11.Event) -> None:
        self._unsent.append(self._http.send(event) or b"")

    def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._select(selectors.EVENT_READ, None)
                self._http.receive_data(self._read())
        except h11.RemoteProtocolError as error:
            # What h11 quotes of the request may be a key.
            cause = str(error).partition("bytearray(")[0].rstrip(": ")
            raise RequestError(
                error.error_status_hint, f"The request is not plain HTTP/1.1: {cause}."
            ) from None
        return event

    def _read(self) -> bytes:
        try:
            return self._socket.recv(_BLOCK)
        except OSError:
            return b""

    def _select(self, event: int, timeout: float | None) -> bool:
        self._selector.modify(self._socket, event)
        ready = [key.fileobj for key, _ in self._selector.select(timeout)]
        if self._stop in ready:
            # If the client hung up just before the server stopped, report the hang-up.
            has_left = event == selectors.EVENT_READ and self._socket in ready and not self._read()
            raise HungUp if has_left else Stopped
        return bool(ready)
