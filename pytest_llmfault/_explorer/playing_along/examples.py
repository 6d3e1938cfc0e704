"""Candidates for a healthy reply, from what the request itself shows of the form that it wants."""

import re
from collections.abc import Iterator
from itertools import chain, islice

from pytest_llmfault._explorer.playing_along.alternatives import (
    TEXT,
    as_text,
    in_turns,
    without_repeats,
)
from pytest_llmfault._explorer.playing_along.batches import list_replies
from pytest_llmfault._explorer.playing_along.descriptions import numbers_in_range, quoted_in
from pytest_llmfault._explorer.playing_along.json_examples import json_replies
from pytest_llmfault._explorer.playing_along.listings import code_replies, edit_replies
from pytest_llmfault._explorer.playing_along.prompt_text import ASKS, PromptText
from pytest_llmfault._explorer.playing_along.tags import tag_replies
from pytest_llmfault._explorer.playing_along.templates import template_replies
from pytest_llmfault._model.markers import has_marker
from pytest_llmfault._model.messages import Request

_SHORT_ANSWER = re.compile(r"[\w+-]+(?: [\w+-]+){0,2}")
_WORD_TO_SAY = re.compile(
    r"\b(?i:answer|respond|reply|output|return|say|write|print)(?: [a-z]+){0,4}:? ([A-Z][A-Z_]+)\b"
)
_NAMES_OF_FORMS = ("JSON", "YAML", "XML", "CSV", "SQL", "HTML", "ONLY", "MUST", "NOT", "ONE")


def replies_shown_in(request: Request) -> Iterator[str]:
    """The best come first. There are none if the request asks for no form, or gives a schema."""
    prompt = PromptText(request)
    if request.schema or not prompt.text.strip():
        return iter(())
    if request.schema is not None:
        return json_replies(prompt)
    sources = (
        edit_replies,
        json_replies,
        template_replies,
        tag_replies,
        list_replies,
        code_replies,
    )
    longer = (text for text in in_turns(source(prompt) for source in sources) if text != TEXT)
    # A prompt that shows a longer form lists options too, but those are for its fields.
    first = list(islice(longer, 3))
    return without_repeats(chain(first, in_turns([_short_replies(prompt), longer])))


def _short_replies(prompt: PromptText) -> Iterator[str]:
    """A word or a number, which is the whole reply."""
    for options in prompt.option_lists:
        yield from options
    yield from filter(_SHORT_ANSWER.fullmatch, _earlier_answers(prompt))
    for sentence in prompt.instructions:
        if asking := ASKS.search(sentence[0]):
            yield from map(as_text, numbers_in_range(sentence[0]))
            yield from quoted_in(sentence[0][asking.end() :][:80])
            words = _WORD_TO_SAY.findall(sentence[0])
            yield from (word for word in words if word not in _NAMES_OF_FORMS)


def _earlier_answers(prompt: PromptText) -> Iterator[str]:
    """The assistant's turns, and what has followed the label with which the prompt ends."""
    for message in prompt.messages:
        if message.role == "assistant" and not has_marker(message.content):
            yield message.content.strip()
    *lines, last = (line.strip() for line in prompt.text.strip().split("\n"))
    if last.endswith(":"):
        yield from (line.removeprefix(last).strip() for line in lines if line.startswith(last))
