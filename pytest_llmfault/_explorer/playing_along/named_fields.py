"""Fields that a prompt only names, as in "CSV with the columns name and price"."""

import re
from collections.abc import Iterator
from itertools import islice

from pytest_llmfault._explorer.playing_along.alternatives import (
    Joined,
    in_turns,
    joined,
    one_of,
    texts_of,
)
from pytest_llmfault._explorer.playing_along.descriptions import quoted_in
from pytest_llmfault._explorer.playing_along.prompt_text import PromptText
from pytest_llmfault._model.reply_rules import FREE_TEXT

_KEYS = re.compile(
    r"\b(?:keys?|fields?|propert(?:y|ies)|attributes?|columns|headers?)\b", re.IGNORECASE
)
_KEY_IN_BULLET = re.compile(r"""\s*(?:[-*•]|\d+\.)? *["'`*]*(\w+)["'`*]*(?:$|:| [-\u2013(])""")


def csv_and_yaml_replies(prompt: PromptText) -> Iterator[str]:
    forms = []
    if columns := keys_in_prose("csv", prompt):
        values = (prompt.value_named(column) for column in columns)
        # A number also passes for a text, so it fits a column whose type is not given.
        row = (one_of((FREE_TEXT, 1)) if value == FREE_TEXT else value for value in values)
        forms.append(Joined((",".join(columns), "\n", joined(",", row))))
    if keys := keys_in_prose("yaml", prompt):
        forms.append(joined("\n", (Joined((key, ": ", prompt.value_named(key))) for key in keys)))
    return in_turns(map(texts_of, forms))


def keys_in_prose(language: str, prompt: PromptText) -> list[str]:
    """As in "a JSON object with the keys name and age", or in the lines below such words."""
    for mention in islice(re.finditer(rf"(?i)\b{language}\b[^\n]{{0,300}}", prompt.text), 20):
        announced = _KEYS.search(mention[0])
        sentence = re.split(r"\.(?: |\Z)", mention[0][announced.end() if announced else 0 :])[0]
        if "{" in mention[0] or not (announced or " with " in sentence):
            continue
        without_asides = re.sub(r"\([^()]*\)", "", sentence if announced else mention[0])
        keys = quoted_in(without_asides) or quoted_in(mention[0])
        if announced and not keys:
            keys = [key.strip(" :") for key in re.split(r",? and |, ?", without_asides)]
        if keys := [key for key in keys if key.isidentifier()] or _keys_below(mention, prompt):
            return keys
    return []


def _keys_below(mention: re.Match[str], prompt: PromptText) -> list[str]:
    keys = []
    for line in prompt.text[mention.end() : mention.end() + 3000].strip().split("\n"):
        if not (bullet := _KEY_IN_BULLET.match(line)):
            break
        keys.append(bullet[1])
    return keys
