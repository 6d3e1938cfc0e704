"""Loads the `random` module's dice, so that two runs show the very ends of a random wait."""

import random
from typing import Literal

End = Literal["lowest", "highest"]

# Words that the Mersenne Twister tempers into 1 and into 2**32 - 1. A state of zeros would never
# change, and would hang a draw that rejects and tries again.
_WORDS: dict[End, int] = {"lowest": 0x102244C9, "highest": 0x12DD9BB3}
_STATE_SIZE = 624


def load(end: End) -> None:
    """Makes the next 312 draws as low or as high as can be.

    Setting the state reaches `from random import random` too, which a patch would miss.
    """
    version, _, _ = random.getstate()
    random.setstate((version, (*[_WORDS[end]] * _STATE_SIZE, 0), None))
