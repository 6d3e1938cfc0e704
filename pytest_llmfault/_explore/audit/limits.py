"""Finds a limit in seconds by trying the numbers that people choose first."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from decimal import Decimal

LONGEST = 3600
_COMMON = (1, 2, 5, 10, 15, 20, 30, 45, 60, 90, 120, 180, 300, 600, 900, 1800, LONGEST)
_MARGIN = 0.01
_REFINEMENTS = 5

# Given rising times, the index of the first that is past the limit, or their count if none is.
FirstPast = Callable[[Sequence[float]], int]


def find_limit(first_past: FirstPast) -> float | None:
    """None if there is no limit up to `LONGEST`."""
    low: float = 0
    rungs: Sequence[float] = _COMMON
    high = None
    for _ in range(_REFINEMENTS):
        index = first_past([round(rung + _MARGIN, 6) for rung in rungs])
        if index == len(rungs):
            break
        low, high = rungs[index - 1] if index else low, rungs[index]
        if high - low <= 5 * _MARGIN or first_past([round(high - _MARGIN, 6)]):
            break
        step = 10 ** math.floor(math.log10((high - low) / 2))
        rungs = [tidy(n * step) for n in range(round(low / step) + 1, round(high / step) + 1)]
    return high


def bisecting(is_past: Callable[[float], bool]) -> FirstPast:
    """For a limit that takes a scenario for each time tried. Most often there is none."""
    return lambda times: bisect_left(times, True, key=is_past) if is_past(times[-1]) else len(times)


def tidy(value: float, places: int = 3) -> float:
    """Rounded, and an int if it is whole, as a person would write it."""
    rounded = round(value, places)
    return int(rounded) if rounded == int(rounded) else rounded


def digits(value: float) -> int:
    """How many significant digits it has."""
    return len(Decimal(str(value)).normalize().as_tuple().digits)
