"""Candidates for a healthy reply, from what the request itself shows of the form that it wants."""

from collections.abc import Iterator
from itertools import chain, islice

from pytest_llmfault._explorer.playing_along.alternatives import (
    in_turns,
    without_repeats,
)
from pytest_llmfault._explorer.playing_along.batches import list_replies
from pytest_llmfault._explorer.playing_along.json_examples import json_replies
from pytest_llmfault._explorer.playing_along.listings import code_replies, edit_replies
from pytest_llmfault._explorer.playing_along.named_fields import csv_and_yaml_replies
from pytest_llmfault._explorer.playing_along.prompt_text import PromptText
from pytest_llmfault._explorer.playing_along.short_answers import completions, short_replies
from pytest_llmfault._explorer.playing_along.tags import tag_replies
from pytest_llmfault._explorer.playing_along.templates import template_replies
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.reply_rules import FREE_TEXT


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
        completions,
        csv_and_yaml_replies,
        list_replies,
        code_replies,
    )
    longer = (text for text in in_turns(source(prompt) for source in sources) if text != FREE_TEXT)
    # A prompt that shows a longer form lists options too, but those are for its fields.
    first = list(islice(longer, 3))
    return without_repeats(chain(first, in_turns([short_replies(prompt), longer])))
