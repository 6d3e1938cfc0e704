"""The package's only audit hook. A hook cannot be removed, and each one slows the process."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

__tracebackhide__ = True

_Hook = Callable[[str, tuple[Any, ...]], None]

_listeners: dict[str, Callable[..., None]] = {}
_general: list[_Hook] = []


def listen(event: str, listener: Callable[..., None]) -> None:
    """From now on `listener` gets the event's arguments. If it raises, so does the operation."""
    _add_hook()
    _listeners[event] = listener


@contextmanager
def hearing_every_event(listener: _Hook) -> Iterator[None]:
    """Meanwhile `listener` gets the name and the arguments of each event, before any other does."""
    _add_hook()
    _general.append(listener)
    try:
        yield
    finally:
        _general.remove(listener)


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_make_hook())


def _make_hook() -> _Hook:
    # Python goes on calling the hook while it exits, after it has set the globals of modules to
    # None. So the hook reads no global, and by then it no longer calls the listeners, which do.
    listeners, general, is_finalizing = _listeners, _general, sys.is_finalizing

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if general:
            for listener in general:
                listener(event, arguments)
        if event in listeners and not is_finalizing():
            listeners[event](*arguments)

    return hook
