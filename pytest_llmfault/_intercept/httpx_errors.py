"""Broken connections as httpx2 and httpx raise them, in both directions."""

from types import ModuleType

from pytest_llmfault._provider import Break

_ERRORS = {
    Break.REFUSED: ("ConnectError", "[Errno 111] Connection refused"),
    Break.RESET: ("ReadError", "[Errno 104] Connection reset by peer"),
    Break.CUT: (
        "RemoteProtocolError",
        "peer closed connection without sending complete message body (incomplete chunked read)",
    ),
    Break.CONNECT_TIMEOUT: ("ConnectTimeout", "timed out"),
    Break.READ_TIMEOUT: ("ReadTimeout", "timed out"),
}
_BREAKS = {name: broke for broke, (name, _) in _ERRORS.items()} | {
    "TimeoutException": Break.READ_TIMEOUT,
    "TransportError": Break.RESET,
}


def error_for(httpx: ModuleType, broke: Break) -> Exception:
    """From the client's own library: anthropic takes the other's timeout for a lost connection."""
    name, message = _ERRORS[broke]
    error: Exception = getattr(httpx, name)(message)
    return error


def break_behind(error: Exception) -> Break | None:
    """By class name, since a respx route raises httpx's errors whichever library is calling."""
    names = (cls.__name__ for cls in type(error).__mro__)
    return next((_BREAKS[name] for name in names if name in _BREAKS), None)
