"""The package's only audit hook. A hook cannot be removed, and each one slows the process."""

import sys
from collections.abc import Callable
from typing import Any

__tracebackhide__ = True

_listeners: dict[str, Callable[..., None]] = {}


def listen(event: str, listener: Callable[..., None]) -> None:
    """From now on `listener` gets the event's arguments. If it raises, so does the operation."""
    if not _listeners:
        sys.addaudithook(_make_hook())
    _listeners[event] = listener


def _make_hook() -> Callable[[str, tuple[Any, ...]], None]:
    # Python goes on calling the hook while it exits, after it has set the globals of modules to
    # None. So the hook reads no global, and by then it no longer calls the listeners, which do.
    listeners, is_finalizing = _listeners, sys.is_finalizing

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in listeners and not is_finalizing():
            listeners[event](*arguments)

    return hook
