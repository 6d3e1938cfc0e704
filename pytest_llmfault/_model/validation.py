"""Argument checks whose messages name the mistake and the nearest valid value."""

import difflib
import math
from collections.abc import Iterable


def unknown(what: str, name: object, valid: Iterable[str]) -> str:
    """The message for a name that is not among `valid`."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(str(name), choices, n=1):
        return f"Unknown {what} {name!r}. Did you mean {nearest[0]!r}?"
    return f"Unknown {what} {name!r}. Choose from: {', '.join(choices)}."


def check_choice(what: str, name: object, valid: Iterable[str]) -> None:
    choices = list(valid)
    if name not in choices:
        raise ValueError(unknown(what, name, choices))


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name}={value!r} must be a number of seconds.")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name}={value!r} must be a finite number of seconds, 0 or more.")


def check_count(name: str, value: object, *, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name}={value!r} must be a whole number.")
    if value < minimum:
        raise ValueError(f"{name}={value!r} must be {minimum} or more.")
