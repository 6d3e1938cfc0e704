"""Keeps the test process off the network, beneath anything that the product patches."""

import functools
import ipaddress
import sys

_LOCAL_NAMES = {None, "", "localhost", "0.0.0.0"}


def _is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        return host in _LOCAL_NAMES or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _refuse_outside(event, args):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if not _is_loopback(host):
        raise OSError(f"the test suite is offline, and {host!r} is not loopback")


@functools.cache  # A hook cannot be removed, and each one slows the whole process.
def block_network():
    """Refuse name resolution and connections beyond loopback, for the life of the process."""
    sys.addaudithook(_refuse_outside)
