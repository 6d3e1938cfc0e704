"""The hosts beyond this machine that an application really connects to."""

import errno
import ipaddress
import socket
from collections.abc import Sequence
from fnmatch import fnmatchcase


class OutsideHosts:
    """`allowed` holds names or globs. None allows every host."""

    def __init__(self, allowed: Sequence[str] | None) -> None:
        self._allowed = allowed
        self.reached: dict[str, None] = {}
        self.refused: dict[str, None] = {}

    def admit(self, hostname: str) -> None:
        """Notes a connection. One that is not allowed fails as it would without a network."""
        name = hostname.lower().strip("[]").rstrip(".")
        if is_local(name):
            return
        if self._allowed is None or any(fnmatchcase(name, glob) for glob in self._allowed):
            self.reached[name] = None
            return
        self.refused[name] = None
        raise OSError(errno.ENETUNREACH, f"Refused, without --allow-host {name}")


def is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name in ("", socket.gethostname().lower()) or name.rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
