"""Tells a web application from any other object that can be called."""

import inspect
from typing import Literal

Interface = Literal["ASGI", "WSGI"]


def interface_of(value: object) -> Interface | None:
    """What an object would be as a web application, going by the arguments that it needs."""
    if isinstance(value, type) or not callable(value):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # A built-in has no signature.
        return None
    positional = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    needed = sum(each.default is each.empty for each in positional)
    if needed == 3:
        return "ASGI"
    return "WSGI" if needed == 2 and not inspect.iscoroutinefunction(value) else None
