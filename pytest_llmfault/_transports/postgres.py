"""Tells the guard where PostgreSQL's drivers connect, since they do so from C."""

import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from pytest_llmfault._transports import guard
from pytest_llmfault._transports.patches import before

__tracebackhide__ = True

_USUAL_PORT = "5432"


def install_in_psycopg(generators: ModuleType) -> None:
    def check(conninfo: str, **_: object) -> None:
        psycopg = sys.modules["psycopg"]
        _check(psycopg.conninfo.conninfo_to_dict(conninfo), psycopg.OperationalError)

    # Newer releases start a connection apart from the generator that completes it.
    before(
        generators, "connect_start" if hasattr(generators, "connect_start") else "connect", check
    )


def install_in_psycopg2(psycopg2: ModuleType) -> None:
    def check(dsn: str, **_: object) -> None:
        _check(psycopg2.extensions.parse_dsn(dsn), psycopg2.OperationalError)

    before(psycopg2, "_connect", check)


def _check(options: Mapping[str, Any], failure: type[Exception]) -> None:
    """Checks each of libpq's hosts and ports. An empty host or a folder means a local socket."""
    hosts = options.get("host") or options.get("hostaddr") or os.environ.get("PGHOST", "")
    ports = str(options.get("port") or os.environ.get("PGPORT", "")).split(",")
    for index, host in enumerate(hosts.split(",")):
        port = ports[min(index, len(ports) - 1)] or _USUAL_PORT
        is_local = not host or host.startswith(("/", "@"))
        try:
            if port.isdecimal():
                guard.check_connection("localhost" if is_local else host, int(port))
        except OSError as error:
            raise failure(error.strerror) from None
