"""What a watched tool carries, so that any layer can tell it from a plain function."""

from collections.abc import Callable
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Watch(NamedTuple):
    name: str
    function: Function  # as it was given
    wrapper: Function


def watch_of(function: object) -> Watch | None:
    """How it is watched, if it is. A decorator that uses `functools.wraps` passes this on."""
    watch = getattr(function, "_llmfault_watch", None)
    return watch if isinstance(watch, Watch) else None
