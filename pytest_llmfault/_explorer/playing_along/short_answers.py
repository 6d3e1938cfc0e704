"""Replies that a prompt gives word for word: options, quoted words and answers to its examples."""

import re
from collections.abc import Iterator
from itertools import takewhile

from pytest_llmfault._explorer.playing_along.alternatives import as_text
from pytest_llmfault._explorer.playing_along.descriptions import (
    date_described,
    numbers_in_range,
    quoted_in,
)
from pytest_llmfault._explorer.playing_along.prompt_text import ASKS, PromptText
from pytest_llmfault._explorer.playing_along.templates import with_free_fields
from pytest_llmfault._model.markers import has_marker

_MOST_LINES = 20  # of an example's answer
_SHORT_ANSWER = re.compile(r"[\w+-]+(?: [\w+-]+){0,2}")
_SAY = "answer|respond|reply|output|return|say|write|print"
_WORD_TO_SAY = re.compile(rf"\b(?i:{_SAY})(?: [a-z]+){{0,4}}:? ([A-Z][A-Z_]+|[YN])\b")
_BEFORE_A_QUOTE = re.compile(rf"""(?i)\b(?:{_SAY}|format)\b[^"'`“]{{0,30}}(?=["'`“])""")
_RULE = re.compile(r"\W{3,}|")  # a line across the page, or an empty one
_NO_ANSWERS = ("JSON", "YAML", "XML", "CSV", "SQL", "HTML", "ONLY", "MUST", "NOT", "ONE")
_SAMPLE_VALUE = re.compile(r"(?i)(?:examples?|e\.g\.)[:,]? (\S{0,40}\d[^\s,]{0,40}\w)")


def short_replies(prompt: PromptText) -> Iterator[str]:
    """A word or a number, which is the whole reply."""
    for options in prompt.option_lists:
        yield from options
    turns = (each.content.strip() for each in prompt.messages if each.role == "assistant")
    yield from (turn for turn in turns if _SHORT_ANSWER.fullmatch(turn) and not has_marker(turn))
    for sentence in prompt.instructions:
        if ASKS.search(sentence[0]):
            if date := date_described(sentence[0]):
                yield date
            yield from map(as_text, numbers_in_range(sentence[0]))
            if lead_in := _BEFORE_A_QUOTE.search(sentence[0]):
                yield from quoted_in(sentence[0][lead_in.end() :])
            yield from (
                word for word in _WORD_TO_SAY.findall(sentence[0]) if word not in _NO_ANSWERS
            )
    if prompt.instructions:
        yield from _SAMPLE_VALUE.findall(prompt.text)


def completions(prompt: PromptText) -> Iterator[str]:
    """A prompt that ends with a label, such as "Mood:", has answered it in its examples."""
    *lines, label = (line.strip() for line in prompt.text.strip().split("\n"))
    if not label.endswith(":"):
        return
    # The next example begins with the label that stands above this one.
    next_example = lines[-1].partition(":")[0] + ":" if lines else ""

    def is_answer(line: str) -> bool:
        return not _RULE.fullmatch(line) and not line.startswith((next_example, label))

    for index, line in enumerate(lines):
        if line.startswith(label):
            below = takewhile(is_answer, lines[index + 1 : index + _MOST_LINES])
            answer = line.removeprefix(label).strip() or "\n".join(map(with_free_fields, below))
            yield answer
            # A number may refer to an item of the example, and this input has a first item too.
            yield re.sub(r"\d+", "1", answer)
