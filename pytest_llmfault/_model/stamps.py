"""Stamps: the values in a request that a client may make anew for each try.

A stamp looks like a time or a UUID. This is all that is known of noise where no two healthy runs
show more. Its looks do not prove that it is noise, since a customer's id may be a UUID or have ten
digits, and an appointment has a time.
"""

import re
from collections.abc import Sequence

STAMP = re.compile(
    r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"  # a UUID
    r"|(?:\d{4}-\d\d-\d\d[T +])?\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"  # a time of day
    r"|\b[12]\d{9}(?:(?:\d{3}){1,3}|\.\d+)?\b"  # seconds since 1970, or their thousandths and so on
)
# A second healthy run starts this many seconds later, so that a time in any format differs.
SECOND_RUN_DELAY = 61.25
_TIME_OF_DAY = re.compile(r"(\d\d?):(\d\d)(?::([\d.]+))?$")
_SINCE_1970 = re.compile(r"(\d{10})\.?(\d{0,18})")
_DAY = 86400


def differ_only_by_the_clock(earlier: Sequence[str], later: Sequence[str], elapsed: float) -> bool:
    """Whether each stamp is unchanged, or is a time that has moved on by `elapsed` seconds."""
    if len(earlier) != len(later):
        return False
    return all(a == b or has_ticked(a, b, elapsed) for a, b in zip(earlier, later, strict=True))


def has_ticked(earlier: str, later: str, elapsed: float) -> bool:
    """Whether both stamps are times, of which the later has moved on by `elapsed` seconds."""
    if (first := _TIME_OF_DAY.search(earlier)) and (then := _TIME_OF_DAY.search(later)):
        moved = (_seconds_since_midnight(then) - _seconds_since_midnight(first)) % _DAY
        precision = 1 if then[3] else 60
    elif (first := _SINCE_1970.fullmatch(earlier)) and (then := _SINCE_1970.fullmatch(later)):
        moved = float(f"{then[1]}.{then[2]}") - float(f"{first[1]}.{first[2]}")
        precision = 1
    else:
        return False
    return moved > 0 and abs(moved - elapsed) < precision


def _seconds_since_midnight(time: re.Match[str]) -> float:
    return int(time[1]) * 3600 + int(time[2]) * 60 + float(time[3] or 0)
