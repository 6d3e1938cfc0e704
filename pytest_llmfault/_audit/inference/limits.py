"""Finds a limit in seconds by trying the numbers that people choose first."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from decimal import Decimal

LONGEST = 3600
_COMMON = (1, 2, 5, 10, 15, 20, 30, 45, 60, 90, 120, 180, 300, 600, 900, 1800, LONGEST)
_MARGIN = 0.01  # A time is tried this many seconds to either side of a suspected limit.
_PRECISION = 5 * _MARGIN
_REFINEMENTS = 5

# Given rising times, this returns the index of the first past the limit, or else their count.
FirstPast = Callable[[Sequence[float]], int]


def find_limit(first_past: FirstPast) -> float | None:
    """Returns the limit, or None if there is none up to `LONGEST`."""
    low: float = 0
    candidates: Sequence[float] = _COMMON
    high = None
    for _ in range(_REFINEMENTS):
        index = first_past([round(candidate + _MARGIN, 6) for candidate in candidates])
        if index == len(candidates):
            break
        low, high = candidates[index - 1] if index else low, candidates[index]
        if high - low <= _PRECISION or first_past([round(high - _MARGIN, 6)]):
            break
        # The next step is the largest power of ten that fits into the interval at least twice.
        step = 10 ** math.floor(math.log10((high - low) / 2))
        first, last = round(low / step) + 1, round(high / step)
        candidates = [round_off(n * step) for n in range(first, last + 1)]
    return high


def bisecting(is_past: Callable[[float], bool]) -> FirstPast:
    """Bisects when each time costs a scenario. The last goes first, as there is often no limit."""
    return lambda times: bisect_left(times, True, key=is_past) if is_past(times[-1]) else len(times)


def round_off(value: float, places: int = 3) -> float:
    """Rounds a number as a person would write it, to an int if it is whole."""
    rounded = round(value, places)
    return int(rounded) if rounded == int(rounded) else rounded


def digits(value: float) -> int:
    """Counts the significant digits of a number."""
    return len(Decimal(str(value)).normalize().as_tuple().digits)
