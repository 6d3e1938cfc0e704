"""Our one hook for Python's audit events. It cannot be removed, and each hook slows the process."""

import sys
from collections.abc import Callable
from typing import Any

__tracebackhide__ = True

_listeners: dict[str, Callable[..., None]] = {}


def listen(event: str, listener: Callable[..., None]) -> None:
    """From now on `listener` gets the event's arguments. If it raises, so does the operation."""
    if not _listeners:
        sys.addaudithook(_hear)
    _listeners[event] = listener


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _listeners:
        _listeners[event](*arguments)
