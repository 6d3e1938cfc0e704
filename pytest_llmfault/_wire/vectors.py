"""Synthetic embeddings, which are near enough for retrieval and too far apart for a cache.

A vector has three parts, in separate positions, so the cosine of two vectors is the sum of what
each part adds:

- One part is the same for every text. It keeps unrelated texts at about 0.82, since a scenario's
  prompts have nothing to do with the application's documents, and retrieval must find something.
- One part stands for the text's words, so that texts which share words rank higher.
- One part is noise that depends on the whole text. It keeps any two texts below 0.9, where a
  semantic cache would take them for one, and its first numbers are the vector's marker.
"""

import math
import re
import zlib
from array import array
from collections.abc import Sequence
from functools import lru_cache

from pytest_llmfault._model.markers import vector_noise
from pytest_llmfault._model.values import VECTOR_HEAD
from pytest_llmfault._wire.documents import as_count

_MAX_DIMENSIONS = 16384
_HIGHEST_COSINE = 0.9
_SHARE_OF_WORDS = 0.06
_LARGEST_SHARE_OF_NOISE = 0.6
# Two texts' noise may agree by chance. The highest cosine holds up to this many deviations.
_DEVIATIONS = 5
# The parts take turns, so that a vector which the application cuts short still has all three.
_PERIOD = 8
_COMMON = slice(VECTOR_HEAD, None, _PERIOD)
_WORDS = slice(VECTOR_HEAD + 1, None, _PERIOD // 2)
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[^\W\u2e80-\u9fff]+|\w")
_LONG_WORD = 8


def vector_for(text: str, asked_size: object, usual_size: int) -> list[float]:
    """A unit vector that depends on the text alone."""
    asked = min(as_count(asked_size), _MAX_DIMENSIONS)
    return _vector(text, asked if asked > 0 else usual_size).tolist()


@lru_cache(maxsize=1024)  # Each scenario embeds the same documents again.
def _vector(text: str, size: int) -> "array[float]":
    noise = vector_noise(text, size)
    if size < VECTOR_HEAD + _PERIOD:
        return array("f", _with_share(noise, 1))
    common_size, words_size = len(noise[_COMMON]), len(noise[_WORDS])
    noise[_COMMON], noise[_WORDS] = [0] * common_size, [0] * words_size
    share_of_noise = _share_of_noise(size - common_size - words_size)
    vector = _with_share(noise, share_of_noise)
    vector[_WORDS] = _with_share(_word_counts(text, words_size), _SHARE_OF_WORDS)
    vector[_COMMON] = _with_share(
        vector_noise("", common_size), 1 - share_of_noise - _SHARE_OF_WORDS
    )
    return array("f", vector)


def _share_of_noise(size: int) -> float:
    """Fewer numbers agree more by chance, so a short vector needs a larger share of them."""
    disagreement = 1 - _DEVIATIONS / math.sqrt(size)
    return (1 - _HIGHEST_COSINE) / max(
        disagreement, (1 - _HIGHEST_COSINE) / _LARGEST_SHARE_OF_NOISE
    )


def _word_counts(text: str, size: int) -> list[float]:
    """Hashes each distinct word to a position. Short words are common, so they count less."""
    counts = [0.0] * size
    for word in set(_WORD.findall(text.casefold())):
        counts[zlib.crc32(word.encode()) % size] += min(len(word), _LONG_WORD)
    return counts if any(counts) else vector_noise(text, size)


def _with_share(numbers: Sequence[float], share: float) -> list[float]:
    """Scales the numbers so that their squares add up to `share`."""
    factor = math.sqrt(share) / math.hypot(*numbers)
    return [number * factor for number in numbers]
