"""What an application reaches outside the simulation: other hosts, local servers and programs."""

import errno
import ipaddress
import re
import socket
from collections.abc import Sequence
from fnmatch import fnmatchcase

from pytest_llmfault._model.code import Raised
from pytest_llmfault._provider.local_servers import Address, LocalServers

REFUSAL = "pytest-llmfault refused a connection to "


class Confinement:
    """What an application may reach. Each of `hosts` is a name or a glob, or a socket's path."""

    def __init__(self, hosts: Sequence[str], allows_subprocess: bool, *, is_audit: bool) -> None:
        self.hosts = tuple(hosts)
        self.allows_subprocess = allows_subprocess
        self.is_audit = is_audit  # A refused subprocess fails a test, and is a note in an audit.
        self.local_servers = LocalServers()

    def allows(self, name: str, port: object) -> bool:
        """With no port, as when a name is looked up, a pattern's own port does not matter."""
        for pattern in self.hosts:
            host, colon, wanted = pattern.lower().rpartition(":")
            if not colon or (":" in host and not host.endswith("]")):  # as in an IPv6 address
                host, wanted = pattern.lower(), "*"
            host = host.strip("[]")
            is_named = fnmatchcase(name, host) or (is_local(name) and is_local(host))
            if is_named and (
                not isinstance(port, int) or not port or fnmatchcase(str(port), wanted)
            ):
                return True
        return False


def reaches_no_host(confinement: Confinement | None) -> bool:
    """Whether every server that the application has not started itself is out of its reach."""
    return confinement is not None and not confinement.hosts


class Outside:
    """Allows or refuses, and records, what one run reaches outside the simulation.

    Without a confinement the only restriction is that a repeated run may not reach the internet.
    """

    def __init__(self, confinement: Confinement | None) -> None:
        self.confinement = confinement
        self.is_repeated = False  # It is one of an explorer's hundreds of runs.
        self.reached: dict[str, None] = {}
        self.refused: dict[str, None] = {}
        self.unknown: dict[str, None] = {}  # names that could not be resolved
        # Programs that it started, or tried to, while confined.
        self.programs: dict[str, None] = {}
        # Programs refused in a repeated run that is not confined.
        self.refused_programs: set[str] = set()
        # The variables for which an audit made up a key when the application looked for one.
        self.given_keys: dict[str, None] = {}
        self.missed_keys: dict[str, bool] = {}  # the others, and whether the user's code looked

    def admit(self, hostname: str, port: object, address: str = "") -> None:
        """Notes a connection to another machine. If refused, it fails as if with no network."""
        name = hostname.lower().strip("[]").rstrip(".")
        if is_local(name):
            return
        if self.confinement:
            is_allowed = self.confinement.allows(name, port)
        else:
            # A private address is assumed to be the tests' own, such as a database in a container.
            is_allowed = not (self.is_repeated and is_public(address))
        if is_allowed:
            self.reached[name] = None
            return
        self.reached.pop(name, None)  # Its name may have been looked up first.
        self.refused[name] = None
        raise OSError(errno.ENETUNREACH, REFUSAL + name)

    def note_unknown(self, hostname: str) -> None:
        name = hostname.lower().rstrip(".")
        self.reached.pop(name, None)
        self.unknown[name] = None

    def admit_local(self, address: Address) -> None:
        """Notes a connection to this machine. If not allowed, it fails as if nothing listened."""
        if (confinement := self.confinement) is None:
            return
        if isinstance(address, int):
            name, is_allowed = f"localhost:{address}", confinement.allows("localhost", address)
        else:
            name = address.replace("\0", "@")
            is_allowed = any(
                host == "localhost" or fnmatchcase(name, host) for host in confinement.hosts
            )
        if is_allowed or confinement.local_servers.is_the_programs(address):
            # An earlier refusal may have come while it waited for its own server to start.
            self.refused.pop(name, None)
            return
        self.refused[name] = None
        raise ConnectionRefusedError(errno.ECONNREFUSED, REFUSAL + name)


def refused_host(error: Raised) -> str | None:
    """The host whose refusal has led to the exception, if one has."""
    text = f"{error.message} {(error.deepest or error).message}"
    found = re.search(rf"{REFUSAL}([^\s'\")\]]+)", text)
    return found[1] if found else None


def is_public(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_global
    except ValueError:
        return False


def is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name in ("", socket.gethostname().lower()) or name.rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified
