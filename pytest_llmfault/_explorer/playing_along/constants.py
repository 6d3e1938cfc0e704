"""Candidates for a healthy reply, from the constants of the code that reads it."""

from collections.abc import Iterator

from pytest_llmfault._explorer.playing_along.alternatives import in_turns, texts_of
from pytest_llmfault._explorer.playing_along.expectations import json_form, text_forms
from pytest_llmfault._explorer.playing_along.following import expected_of_reply
from pytest_llmfault._model.events import Attempt, Record
from pytest_llmfault._model.reply_rules import FREE_TEXT


def replies_expected_by(record: Record, attempt: Attempt) -> Iterator[str]:
    """The best come first. `record` is a healthy run, with the lines that ran."""
    reply = expected_of_reply(record, attempt)
    # Code that takes JSON out of a fence or a sentence usually accepts it bare too.
    bare = [json_form(each) for each in reply.all_json() if each.parts or each.kind]
    is_json = attempt.request.schema is not None
    forms = bare if is_json else [*bare[:1], *text_forms(reply), *bare[1:]]
    return (
        text for text in in_turns(map(texts_of, forms)) if text.replace(FREE_TEXT, "").strip(" ")
    )
