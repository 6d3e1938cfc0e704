"""Tells the servers that the application has started from the others on this machine."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress

Address = int | str  # a TCP port, or the path of a Unix socket
_TCP_LISTEN, _UNIX_LISTEN = "0A", "00010000"  # as the tables in /proc/net write these states


class LocalServers:
    """Create this before the application runs, so that it sees which servers came first."""

    def __init__(self) -> None:
        self._earlier = set(_listening_on_this_machine())
        self._started: set[Address] = set()

    def is_the_programs(self, address: Address) -> bool:
        """Whether this process listens there, or another process that began to after the start."""
        if sys.platform == "win32":
            # Windows does not tell us, and there asyncio itself connects to a local port.
            return True
        if address in self._started or address in _listening_in_this_process():
            return True
        if address not in self._earlier and address in _listening_on_this_machine():
            self._started.add(address)
        return address in self._started

    def has_started_any(self) -> bool:
        """Whether anything listens now that did not at the start. Always False outside Linux."""
        return not self._earlier.issuperset(_listening_on_this_machine())


def unix_sockets() -> list[str]:
    """The paths at which any process listens. Empty outside Linux."""
    addresses = _listening_on_this_machine()
    return [each for each in addresses if isinstance(each, str) and os.path.isabs(each)]


def _listening_on_this_machine() -> Iterator[Address]:
    """The addresses at which any process listens. Empty outside Linux."""
    for row in (*_table("tcp"), *_table("tcp6")):
        if row[3] == _TCP_LISTEN:
            yield int(row[1].rpartition(":")[2], 16)
    for row in _table("unix"):
        if row[3] == _UNIX_LISTEN and len(row) > 7:
            yield f"\0{row[7][1:]}" if row[7].startswith("@") else row[7]


def _table(name: str) -> list[list[str]]:
    with suppress(OSError), open(f"/proc/net/{name}", "rb") as table:
        rows = [os.fsdecode(line).rstrip("\n").split(maxsplit=7) for line in table]
        return [row for row in rows[1:] if len(row) > 3]
    return []


def _listening_in_this_process() -> Iterator[Address]:
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if (address := _listening_address(descriptor)) is not None:
                yield address


def _listening_address(descriptor: int) -> Address | None:
    # With a default timeout set, a new socket object would make the descriptor non-blocking.
    is_blocking = os.get_blocking(descriptor)
    borrowed = socket.socket(fileno=descriptor)
    try:
        with suppress(OSError):
            borrowed.getpeername()
            return None
        name = borrowed.getsockname() if borrowed.type == socket.SOCK_STREAM else None
        return name[1] if isinstance(name, tuple) else name and os.fsdecode(name)
    finally:
        os.set_blocking(borrowed.detach(), is_blocking)
