"""Forces the draws from `random` to one end, to show the bounds of an application's jitter."""

import random
from typing import Literal

# With "highest floats", whole numbers are as low as can be. With "highest" they are not, although
# they cannot be forced to their end. So a time that differs between the two has no known bound.
Pin = Literal["lowest", "highest", "highest floats"]
ENDS: tuple[Pin, ...] = ("lowest", "highest")

# The Mersenne Twister tempers these words into 1, 2**31 - 1 and 2**32 - 1. A state of zeros would
# never change, and would hang a draw that rejects and tries again.
_LOW, _MIDDLE, _HIGH = 0x102244C9, 0x92CDB9B7, 0x12DD9BB3
# A float takes two words, of which the second hardly matters. A draw of a whole number rejects
# `_HIGH` as out of range, and then takes the second.
_WORDS: dict[Pin, tuple[int, int]] = {
    "lowest": (_LOW, _LOW),
    "highest": (_HIGH, _MIDDLE),
    "highest floats": (_HIGH, _LOW),
}
_DRAWS = 312  # The generator's state holds the words for this many.


def pin_random(pin: Pin) -> None:
    """Setting the state reaches `from random import random` too, which a patch would miss."""
    version, _, _ = random.getstate()
    random.setstate((version, (*_WORDS[pin] * _DRAWS, 0), None))
