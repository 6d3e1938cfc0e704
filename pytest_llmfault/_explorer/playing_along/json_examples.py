"""Replies in JSON, from the examples, the schemas and the lists of keys in a prompt."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from pytest_llmfault._explorer.playing_along.alternatives import (
    TEXT,
    first_text_of,
    in_turns,
    one_of,
    texts_of,
)
from pytest_llmfault._explorer.playing_along.batches import for_each_input
from pytest_llmfault._explorer.playing_along.descriptions import quoted_in, value_described
from pytest_llmfault._explorer.playing_along.loose_json import FoundJson, Written, loose_json_in
from pytest_llmfault._explorer.playing_along.prompt_text import PromptText
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.markers import find_markers, has_marker
from pytest_llmfault._wire.documents import load
from pytest_llmfault._wire.schemas import example

_MOST_EXAMPLES = 30
_ANY_STAMP = "sim0x00000"
_BLANK = re.compile(
    r"\A[<\[{]|\.\.\.|…|\||\A(?:str|string|int|integer|float|number|bool|boolean|)\Z"
)
_KEYS = re.compile(r"\b(?:keys?|fields?|propert(?:y|ies)|attributes?)\b", re.IGNORECASE)
_KEY_IN_BULLET = re.compile(r"""\s*(?:[-*•]|\d+\.)? *["'`*]*(\w+)["'`*]*(?:$|:| [-\u2013(])""")


def json_replies(prompt: PromptText) -> Iterator[str]:
    found = [each for each in loose_json_in(prompt.text) if _weight(each, prompt)]
    # Of two that weigh the same, the later is more often the output, and the earlier the input.
    found.sort(key=lambda each: (_weight(each, prompt), each.start), reverse=True)
    by_shape: dict[str, list[Iterator[str]]] = {}
    for each in found[:_MOST_EXAMPLES]:
        by_shape.setdefault(_shape(each.value), []).append(_replies_like(each, prompt))
    sources = [in_turns(alike) for alike in by_shape.values()]
    if keys := _keys_in_prose(prompt):
        sources.append(_replies_with({key: prompt.value_named(key) for key in keys}, prompt))
    if not sources and re.search(r"(?i)\bjson (?:array|list)\b", prompt.text):
        sources.append(texts_of(for_each_input([TEXT], prompt)))
    return in_turns(sources)


def json_form_in(text: str, prompt: PromptText) -> Any:
    """The form of the first example or schema in a part of the prompt, or None."""
    for found in loose_json_in(text):
        return _from_schema(text[found.start : found.end]) or _form(found.value, "", prompt, True)
    return None


def _weight(found: FoundJson, prompt: PromptText) -> int:
    """How many signs there are that the reply should look like this."""
    line = prompt.introduction(found.start).rpartition("\n")[2]
    has_blank = any(_is_blank(leaf) for leaf in _leaves(found.value))
    is_shown = prompt.is_shown_as_form(found.start)
    is_list_of_words = isinstance(found.value, list) and isinstance(found.value[0], Written)
    is_in_code = re.match(r"[\w)\]]", prompt.text[found.start - 1 : found.start])
    is_instruction = prompt.role_at(found.start) == "system" and not is_list_of_words
    if is_in_code or not (is_shown or has_blank or is_instruction or prompt.request.schema == {}):
        return 0
    is_output = re.search(r"(?i)output|respon|reply|answer|return|result", line)
    is_input = re.search(r"(?i)input|not |wrong|incorrect|invalid", line) and not is_output
    is_filled = any(True for _ in _leaves(found.value))
    signs = (is_shown, has_blank, is_output, not is_input, not is_list_of_words, is_filled)
    return 1 + sum(map(bool, signs))


def _replies_like(found: FoundJson, prompt: PromptText) -> Iterator[str]:
    is_fenced = re.search(r"```\w*\s*\Z", prompt.text[max(0, found.start - 40) : found.start])
    if fitting := _from_schema(prompt.text[found.start : found.end]):
        return _replies_with(fitting, prompt)
    # A single word may be a label that must stay, or a sample of free text.
    kept, freed = (_form(found.value, "", prompt, keeps_words) for keeps_words in (True, False))
    forms = (kept, freed) if TEXT in first_text_of(kept) else (freed, kept)
    return in_turns(_replies_with(form, prompt, is_fenced=bool(is_fenced)) for form in forms)


def _replies_with(form: Any, prompt: PromptText, *, is_fenced: bool = False) -> Iterator[str]:
    """A fence that the example has may be needed or only be decoration, so both are tried."""
    for nth, text in enumerate(texts_of(for_each_input(form, prompt))):
        fenced = f"```json\n{text}\n```"
        if prompt.request.schema is not None:
            yield text
        elif is_fenced:
            yield from (fenced, text) if nth == 0 else (fenced,)
        else:
            yield from (text, fenced) if nth == 0 and "```json" in prompt.text else (text,)


def _form(value: Any, key: str, prompt: PromptText, keeps_words: bool) -> Any:
    if isinstance(value, dict):
        return {name: _form(each, name, prompt, keeps_words) for name, each in value.items()}
    if isinstance(value, list):
        items = [_form(each, key, prompt, keeps_words) for each in value[:5]]
        return items if items or keeps_words else [TEXT]
    form = _leaf_form(value, key, prompt, keeps_words)
    is_item = isinstance(form, list) and value.string is not None and not _is_blank(value)
    return TEXT if is_item else form


def _leaf_form(leaf: Written, key: str, prompt: PromptText, keeps_words: bool) -> Any:
    literal = load(leaf.source.lower())
    if isinstance(literal, bool):
        return one_of((literal, not literal))
    if leaf.source in ("null", "None"):
        return None if keeps_words else TEXT
    explained = value_described(leaf.comment) if leaf.comment else prompt.value_named(key)
    if isinstance(explained, list):
        explained = explained[0]
    others = getattr(explained, "values", ()) if not isinstance(explained, dict) else ()
    if isinstance(literal, int | float):
        return one_of((literal, *(each for each in others if type(each) in (int, float))))
    text = leaf.source if leaf.string is None else leaf.string
    if has_marker(text):
        return TEXT
    if _is_blank(leaf):
        described = value_described(text)
        return explained if described == TEXT or (described == 1 and others) else described
    words = [text, *others] if text in others else prompt.with_its_alternatives(text)
    if len(words) > 1:
        return one_of(words)
    if " " in text:
        described = value_described(text)
        is_choice = hasattr(described, "values") and len(text) < 80
        return described if is_choice else explained if others else TEXT
    return TEXT if not keeps_words and re.fullmatch(r"[^\W\d][\w-]*", text) else text


def _is_blank(leaf: Written) -> bool:
    """Whether it describes a value, and is none itself."""
    if leaf.string is not None:
        return bool(_BLANK.search(leaf.string))
    return load(leaf.source.lower()) is None and leaf.source not in ("null", "None")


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


def _from_schema(source: str) -> Any:
    """A form that fits, if the source is a JSON schema."""
    schema = load(source) or load(source.replace("{{", "{").replace("}}", "}"))
    if not isinstance(schema, dict) or not {"properties", "items", "$ref"} & schema.keys():
        return None
    if "properties" not in schema and "type" not in schema and "$ref" not in schema:
        return None
    with suppress(HarnessError):
        return _with_alternatives(example(schema, "the prompt", _ANY_STAMP), list(_enums(schema)))
    return None


def _enums(schema: Any) -> Iterator[list[Any]]:
    if isinstance(schema, dict):
        if isinstance(schema.get("enum"), list):
            yield schema["enum"]
        schema = list(schema.values())
    if isinstance(schema, list):
        for each in schema:
            yield from _enums(each)


def _with_alternatives(value: Any, enums: list[list[Any]]) -> Any:
    if isinstance(value, dict):
        return {key: _with_alternatives(each, enums) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_alternatives(each, enums) for each in value]
    if isinstance(value, bool):
        return one_of((value, not value))
    if isinstance(value, str) and find_markers(value):
        return TEXT
    return one_of((value, *next((each for each in enums if value in each), ())))


def _keys_in_prose(prompt: PromptText) -> list[str]:
    """As in "a JSON object with the keys name and age", or in the lines below such words."""
    for mention in islice(re.finditer(r"(?i)\bjson\b[^\n]{0,300}", prompt.text), 20):
        announced = _KEYS.search(mention[0])
        sentence = re.split(r"\.(?: |\Z)", mention[0][announced.end() if announced else 0 :])[0]
        if "{" in mention[0] or not (announced or " with " in sentence):
            continue
        without_asides = re.sub(r"\([^()]*\)", "", sentence if announced else mention[0])
        keys = quoted_in(without_asides) or quoted_in(mention[0])
        if announced and not keys:
            keys = re.split(r",? and |, ?", without_asides.strip(" :"))
            keys = [key.strip() for key in keys]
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
