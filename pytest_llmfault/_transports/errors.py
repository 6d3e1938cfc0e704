"""Translates between a `Break` and the exception that each HTTP library raises for it."""

import errno
from types import ModuleType
from typing import Any

from pytest_llmfault._provider import Break

_HTTPX_ERRORS = {
    Break.REFUSED: ("ConnectError", "[Errno 111] Connection refused"),
    Break.RESET: ("ReadError", "[Errno 104] Connection reset by peer"),
    Break.CUT: (
        "RemoteProtocolError",
        "peer closed connection without sending complete message body (incomplete chunked read)",
    ),
    Break.CONNECT_TIMEOUT: ("ConnectTimeout", "timed out"),
    Break.READ_TIMEOUT: ("ReadTimeout", "timed out"),
}
_BREAKS = {name: broke for broke, (name, _) in _HTTPX_ERRORS.items()} | {
    "TimeoutException": Break.READ_TIMEOUT,
    "TransportError": Break.RESET,
    "ClientConnectorError": Break.REFUSED,
    "ConnectionTimeoutError": Break.CONNECT_TIMEOUT,
    "ServerTimeoutError": Break.READ_TIMEOUT,
    "ServerDisconnectedError": Break.CUT,
    "ClientPayloadError": Break.CUT,
    "ClientConnectionError": Break.RESET,
    "NewConnectionError": Break.REFUSED,
    "ConnectTimeoutError": Break.CONNECT_TIMEOUT,
    "ReadTimeoutError": Break.READ_TIMEOUT,
    "ProtocolError": Break.CUT,
    "ConnectionResetError": Break.RESET,
}


def httpx_error(httpx: ModuleType, broke: Break) -> Exception:
    """The error of the client's own library, httpx or httpx2.

    That matters, because anthropic takes the other library's timeout for a lost connection.
    """
    name, message = _HTTPX_ERRORS[broke]
    error: Exception = getattr(httpx, name)(message)
    return error


def aiohttp_error(broke: Break, request: Any, *, mid_body: bool) -> Exception:
    import aiohttp

    if broke is Break.REFUSED:
        refusal = ConnectionRefusedError(errno.ECONNREFUSED, "Connect call failed")
        return aiohttp.ClientConnectorError(request.connection_key, refusal)
    if broke is Break.CONNECT_TIMEOUT:
        return aiohttp.ConnectionTimeoutError(f"Connection timeout to host {request.url}")
    if broke is Break.READ_TIMEOUT:
        return aiohttp.SocketTimeoutError("Timeout on reading data from socket")
    if mid_body:
        return aiohttp.ClientPayloadError("Response payload is not completed")
    if broke is Break.RESET:
        return aiohttp.ClientOSError(errno.ECONNRESET, "Connection reset by peer")
    return aiohttp.ServerDisconnectedError()


def break_behind(error: Exception) -> Break | None:
    """The `Break` that an exception stands for, if any.

    This goes by class name, since a respx route raises httpx's errors whichever library calls it.
    """
    names = (cls.__name__ for cls in type(error).__mro__)
    return next((_BREAKS[name] for name in names if name in _BREAKS), None)
