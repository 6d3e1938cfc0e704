"""Finds the second in which an application's behaviour changes."""

from bisect import bisect_left
from collections.abc import Callable

LONGEST = 3600  # No limit is looked for beyond this many seconds.


def find_limit(is_past: Callable[[int], bool]) -> tuple[int, int] | None:
    """Returns the last whole second that is not past the limit, and the first that is.

    Returns None if every time up to `LONGEST` is past it, or if none is.
    """
    if not is_past(LONGEST) or is_past(0):
        return None
    first = bisect_left(range(LONGEST), True, lo=1, key=is_past)
    return first - 1, first


def round_off(seconds: float) -> float:
    """Rounds to the millisecond that specs tolerate, and to an int if that is whole."""
    rounded = round(seconds, 3)
    return int(rounded) if rounded == int(rounded) else rounded
