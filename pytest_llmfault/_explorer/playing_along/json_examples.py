"""Replies in JSON, from the examples, the schemas and the lists of keys in a prompt."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pytest_llmfault._explorer.playing_along.alternatives import (
    OneOf,
    first_text_of,
    in_turns,
    one_of,
    texts_of,
)
from pytest_llmfault._explorer.playing_along.batches import for_each_input
from pytest_llmfault._explorer.playing_along.descriptions import value_described
from pytest_llmfault._explorer.playing_along.listed_tools import HOLDS_ARGUMENTS, NAMES_A_TOOL
from pytest_llmfault._explorer.playing_along.loose_json import (
    FoundJson,
    Written,
    loose_json_in,
    plain_value,
)
from pytest_llmfault._explorer.playing_along.named_fields import keys_in_prose
from pytest_llmfault._explorer.playing_along.prompt_text import PromptText
from pytest_llmfault._explorer.playing_along.prose_schemas import form_that_fits
from pytest_llmfault._model.markers import has_marker
from pytest_llmfault._model.reply_rules import FREE_TEXT

_MOST_READ = 2000
_MOST_EXAMPLES = 30
_MOST_ITEMS = 5
_LONGEST_LIST_OF_OPTIONS = 80  # A longer string is a sentence, which may well hold an "or".
_LABEL = re.compile(r"\S+|[A-Z]\w* [A-Z]\w*")

_BLANK = re.compile(
    r"\A[<\[{]|YYYY-|\.\.\.|…|\||\A(?:str|string|int|integer|float|number|bool|boolean|)\Z"
)
_OUTPUT = re.compile(r"output|respon|reply|answer|return|result", re.IGNORECASE)
_NO_OUTPUT = re.compile(r"input|args|not |wrong|incorrect|invalid", re.IGNORECASE)


def json_replies(prompt: PromptText) -> Iterator[str]:
    found = [
        each for each in islice(loose_json_in(prompt.text), _MOST_READ) if _weight(each, prompt)
    ]
    # Of two that weigh the same, the later is more often the output, and the earlier the input.
    found.sort(key=lambda each: (_weight(each, prompt), each.start), reverse=True)
    by_shape: dict[str, list[Iterator[str]]] = {}
    for each in found[:_MOST_EXAMPLES]:
        by_shape.setdefault(_shape(each.value), []).append(_replies_like(each, prompt))
    sources = [in_turns(alike) for alike in by_shape.values()]
    if keys := keys_in_prose("json", prompt):
        sources.append(_replies_with({key: prompt.value_named(key) for key in keys}, prompt))
    if not sources and re.search(r"(?i)\bjson (?:array|list)\b", prompt.text):
        sources.append(texts_of(for_each_input([FREE_TEXT], prompt)))
    if not sources and re.search(r"(?i)\bjson\b.{0,40}\b(?:map|keyed)", prompt.text):
        value = one_of(prompt.option_lists[0]) if prompt.option_lists else FREE_TEXT
        sources.append(texts_of(for_each_input({"id": value}, prompt)))
    return in_turns(sources)


def json_form_in(text: str, prompt: PromptText) -> Any:
    """The form of the first example or schema in a part of the prompt, or None."""
    found = next(loose_json_in(text), None)
    if found is None:
        return None
    return form_that_fits(plain_value(found.value)) or _form(found.value, "", prompt, True)


def _weight(found: FoundJson, prompt: PromptText) -> int:
    """How many signs there are that the reply should look like this. 0 if it is only data."""
    leaves = list(_leaves(found.value))
    has_blank = any(map(_is_blank, leaves))
    is_shown = prompt.is_shown_as_form(found.start)
    is_list_of_words = isinstance(found.value, list) and isinstance(found.value[0], Written)
    is_instruction = prompt.role_at(found.start) == "system" and prompt.asks_for_json
    is_subscript = re.match(r"[\w)\]]", prompt.text[found.start - 1 : found.start])
    if is_subscript or not (is_shown or has_blank or is_instruction or prompt.request.schema == {}):
        return 0
    line = prompt.introduction(found.start).rpartition("\n")[2]
    is_output = bool(_OUTPUT.search(line))
    is_input = bool(_NO_OUTPUT.search(line)) and not is_output
    return 1 + sum(
        (is_shown, has_blank, is_output, not is_input, not is_list_of_words, bool(leaves))
    )


def _replies_like(found: FoundJson, prompt: PromptText) -> Iterator[str]:
    is_fenced = re.search(r"```\w*\s*\Z", prompt.text[max(0, found.start - 40) : found.start])
    if fitting := form_that_fits(plain_value(found.value)):
        is_of_a_tool = first_text_of(fitting) in map(first_text_of, prompt.tools.values())
        return iter(()) if is_of_a_tool else _replies_with(fitting, prompt)
    # A single word may be a label that must stay, or a sample of free text.
    kept, freed = (_form(found.value, "", prompt, keeps_words) for keeps_words in (True, False))
    forms = (kept, freed) if FREE_TEXT in first_text_of(kept) else (freed, kept)
    return in_turns(_replies_with(form, prompt, is_fenced=bool(is_fenced)) for form in forms)


def _replies_with(form: Any, prompt: PromptText, *, is_fenced: bool = False) -> Iterator[str]:
    """A fence that the example has may be needed or only be decoration, so both are tried."""
    for nth, text in enumerate(texts_of(for_each_input(_calling_tools(form, prompt), prompt))):
        fenced = f"```json\n{text}\n```"
        if prompt.request.schema is not None:
            yield text
        elif is_fenced:
            yield from (fenced, text) if nth == 0 else (fenced,)
        else:
            yield from (text, fenced) if nth == 0 and "```json" in prompt.text else (text,)


def _calling_tools(form: Any, prompt: PromptText) -> Any:
    """If an object names a tool, it names each that the prompt lists, with that one's arguments."""
    if not prompt.tools or not isinstance(form, dict | list):
        return form
    if isinstance(form, list):
        return [_calling_tools(each, prompt) for each in form]
    naming = next(filter(NAMES_A_TOOL.fullmatch, form), None)
    if naming is None:
        return {key: _calling_tools(each, prompt) for key, each in form.items()}
    holding = next(filter(HOLDS_ARGUMENTS.fullmatch, form), None)
    calls = [
        form | {naming: tool} | ({holding: arguments} if holding and arguments != FREE_TEXT else {})
        for tool, arguments in prompt.tools.items()
    ]
    return one_of((calls[0], form, *calls[1:]))  # The example itself may be the one that ends.


def _form(value: Any, key: str, prompt: PromptText, keeps_words: bool) -> Any:
    if isinstance(value, dict):
        return {name: _form(each, name, prompt, keeps_words) for name, each in value.items()}
    if isinstance(value, list):
        items = [_form(each, key, prompt, keeps_words) for each in value[:_MOST_ITEMS]]
        return items if items or keeps_words else [FREE_TEXT]
    explained = value_described(value.comment) if value.comment else prompt.value_named(key)
    if isinstance(explained, list):  # The example shows whether this is the list or an item.
        explained = explained[0]
    if not _is_blank(value):
        return _like_the_sample(plain_value(value), explained, prompt, keeps_words)
    text = plain_value(value)
    described = json_form_in(text[1:], prompt) or value_described(text)
    is_vague = described == FREE_TEXT or (described == 1 and isinstance(explained, OneOf))
    return explained if is_vague else described


def _like_the_sample(sample: Any, explained: Any, prompt: PromptText, keeps_words: bool) -> Any:
    """`explained` is what the prompt says of this field elsewhere."""
    options = explained.values if isinstance(explained, OneOf) else ()
    if isinstance(sample, bool):
        return one_of((sample, not sample))
    if isinstance(sample, int | float):
        return one_of((sample, *(each for each in options if type(each) in (int, float))))
    if sample is None:
        return None if keeps_words else FREE_TEXT
    if has_marker(sample):
        return FREE_TEXT
    words = [sample, *options] if sample in options else prompt.with_its_alternatives(sample)
    if len(words) > 1 and (keeps_words or sample in options):
        return one_of(words)
    if keeps_words and _LABEL.fullmatch(sample):
        return sample
    if " " not in sample:
        return FREE_TEXT if re.fullmatch(r"[^\W\d][\w-]*", sample) else sample
    described = value_described(sample)
    if isinstance(described, OneOf) and len(sample) <= _LONGEST_LIST_OF_OPTIONS:
        return described
    return explained if options else FREE_TEXT


def _is_blank(leaf: Written) -> bool:
    """Whether it describes a value, and is none itself."""
    value = plain_value(leaf)
    return isinstance(value, str) and (leaf.string is None or bool(_BLANK.search(value)))


def _leaves(value: Any) -> Iterator[Written]:
    if isinstance(value, Written):
        yield value
    else:
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)


def _shape(value: Any) -> str:
    """Equal for two examples of one form."""
    if isinstance(value, list):
        return f"[{_shape(value[0])}]"
    return repr(sorted(value)) if isinstance(value, dict) else ""
