"""Splits text into the pieces that a stream delivers."""

import re

from pytest_llmfault._model.markers import find_markers

_PIECES = 4
# Words stay whole, so that no marker is cut in two.
_WORD = re.compile(r"\W*\w+|\W+")


def pieces(text: str) -> tuple[str, ...]:
    words: list[str] = _WORD.findall(text)
    if len(words) == 1 and not find_markers(text):  # a script without spaces, say
        words = list(text)
    count = min(_PIECES, len(words))
    return tuple(
        "".join(words[len(words) * n // count : len(words) * (n + 1) // count])
        for n in range(count)
    )
