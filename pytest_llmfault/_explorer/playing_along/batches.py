"""Replies with one item for each item of the input, or with as many as the prompt asks for."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pytest_llmfault._explorer.playing_along.alternatives import (
    Joined,
    OneOf,
    in_turns,
    joined,
    one_of,
    texts_of,
)
from pytest_llmfault._explorer.playing_along.loose_json import Written, loose_json_in
from pytest_llmfault._explorer.playing_along.prompt_text import PromptText
from pytest_llmfault._model.reply_rules import FREE_TEXT
from pytest_llmfault._wire.documents import load

_FOR_EACH = re.compile(
    r"\b(?:each|every|same (?:number|order|ids?|keys|format|structure)|one per|per line|in order"
    r"|numbered|numbering|keep|preserv\w+|these|batch"
    r"|separated|exactly \d+|rank|reorder|mapping|following)\b",
    re.IGNORECASE,
)
_AS_MANY_PARTS = re.compile(
    r"(?:same number of|exactly \d+|each|keep|preserve|these|following)\b"
    r".{0,30}(?:paragraphs?|lines?|segments?)\b",
    re.IGNORECASE,
)
# "3. ", "[3] ", "(3) ", "id=a3: ", "Passage 3: ", "<3>"
_NUMBERED = re.compile(
    r"^(?P<prefix>[\[(<#]?(?:[A-Za-z]{1,12}[ =:]{1,2})?(?P<id>[\w-]{0,20}\d)"
    r"(?:[\])>][:.]?|[.:|\t])[ \t]?)(?!\d| ?\*\*)",
    re.MULTILINE,
)
_DIVIDER = re.compile(r"\n{1,2}[^\w\s`]{2,20}\n{1,2}")  # a line of its own, such as "%%"
_ID_KEY = re.compile(r"(?:\w+_)?(?:id|idx|index|number|key|n|i)", re.IGNORECASE)
_COUNT_WORDS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_COUNT = re.compile(rf"\b([1-9]\d?|{'|'.join(_COUNT_WORDS)}) (?:[\w-]+ ){{0,3}}?\w+s\b")
_LAYOUTS = {
    r"numbered list": ("{n}. ", "\n"),
    r"per line|separated by (?:a )?new ?lines?|(?:new|separate|its own) lines?": ("", "\n"),
    r"comma[- ](?:separated|delimited)|separated by (?:a )?commas?": ("", ", "),
    r"(?:bullet(?:ed)?|markdown) (?:list|points)": ("- ", "\n"),
}


def is_batch(prompt: PromptText) -> bool:
    return bool(_FOR_EACH.search(prompt.text))


def list_replies(prompt: PromptText) -> Iterator[str]:
    return in_turns([_like_the_input(prompt), _laid_out_as_asked(prompt)])


def for_each_input(form: Any, prompt: PromptText) -> Any:
    """The JSON form, with an entry for each item of the input, under that item's id."""
    if isinstance(form, OneOf):
        return one_of(for_each_input(each, prompt) for each in form.values)
    if (
        isinstance(form, dict)
        and form
        and all(re.search(r"\d\Z|\A<|(?:\b|_)id\Z", key) for key in form)
    ):
        ids = [str(each["id"]) for each in _input_items(prompt) if "id" in each]
        return dict.fromkeys(ids, next(iter(form.values()))) or form
    if isinstance(form, dict):
        lists = [key for key, value in form.items() if isinstance(value, list)]
        return (
            form | {lists[0]: for_each_input(form[lists[0]], prompt)} if len(lists) == 1 else form
        )
    inputs = _input_items(prompt) if isinstance(form, list) and form else []
    if not inputs:
        return form
    if not isinstance(form[0], dict):
        return [form[0]] * len(inputs)
    return [form[0] | _ids_for(form[0], given) for given in inputs]


def _ids_for(item: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    ids = {}
    for key, sample in item.items():
        if _ID_KEY.fullmatch(key) and given:
            value = given.get(key, given.get("id", sample))
            ids[key] = str(value) if isinstance(sample, str) and key not in given else value
    return ids


def _input_items(prompt: PromptText) -> list[dict[str, Any]]:
    """What is known of each item in the batch: its fields, or only its id."""
    if not is_batch(prompt):
        return []
    text = _last_input(prompt)
    lists = [items for items in _json_lists(text) if len(items) > 1]
    if lists:
        return [item if isinstance(item, dict) else {} for item in lists[-1]]
    return [
        {"id": load(line["id"]) if line["id"].isdecimal() else line["id"]}
        for line in _numbered(text)
    ]


def _json_lists(text: str) -> Iterator[list[Any]]:
    for found in loose_json_in(text):
        value = load(text[found.start : found.end])
        values = value.values() if isinstance(value, dict) else [value]
        yield from (each for each in values if isinstance(each, list))


def _last_input(prompt: PromptText) -> str:
    return next((each.content for each in reversed(prompt.messages) if each.role == "user"), "")


def _numbered(text: str) -> list[re.Match[str]]:
    """The last run of lines that begin alike, each with an id of its own."""
    runs: list[dict[str, re.Match[str]]] = []
    style = None
    for line in _NUMBERED.finditer(text):
        previous, style = style, line["prefix"].replace(line["id"], "").strip()
        if style != previous or line["id"] in runs[-1]:
            runs.append({})
        runs[-1][line["id"]] = line
    return next((list(run.values()) for run in reversed(runs) if len(run) > 1), [])


def _like_the_input(prompt: PromptText) -> Iterator[str]:
    if not is_batch(prompt):
        return
    text = _last_input(prompt).strip()
    if lines := _numbered(text):
        label = one_of(prompt.option_lists[0]) if prompt.option_lists else FREE_TEXT
        for value in dict.fromkeys((label, FREE_TEXT)):
            items = (Joined((line["prefix"], value)) for line in lines)
            yield from islice(texts_of(joined("\n", items)), 3)
    for found in list(loose_json_in(text))[-1:]:
        if re.search(r"(?i)\bsame\b|\bkeep\b|\bpreserv", prompt.text):
            yield from texts_of(_with_new_text(found.value, ""))
    if not lines and (_AS_MANY_PARTS.search(prompt.text) or _DIVIDER.search(text)):
        yield from _with_as_many_parts(text, prompt)


def _with_new_text(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _with_new_text(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_new_text(each, key) for each in value]
    assert isinstance(value, Written)
    if value.string is None:
        return load(value.source)
    return value.string if _ID_KEY.fullmatch(key) else FREE_TEXT


def _with_as_many_parts(text: str, prompt: PromptText) -> Iterator[str]:
    """The first part of the input may be the instruction, so one part fewer is tried too."""
    divider = _DIVIDER.search(text)
    separator = divider[0] if divider else "\n\n" if "\n\n" in text else "\n"
    parts = [part for part in text.split(separator) if part.strip()]
    counts = [len(parts), len(parts) - 1]
    if _FOR_EACH.search(parts[0] if parts else ""):
        counts.reverse()
    if (stated := _stated_count(prompt)) in counts:
        counts = [stated]
    yield from (separator.join([FREE_TEXT] * count) for count in counts if count > 1)


def _laid_out_as_asked(prompt: PromptText) -> Iterator[str]:
    for words, (prefix, separator) in _LAYOUTS.items():
        if re.search(words, prompt.text, re.IGNORECASE):
            numbers = range(1, (_stated_count(prompt) or 3) + 1)
            yield separator.join(prefix.format(n=number) + FREE_TEXT for number in numbers)


def _stated_count(prompt: PromptText) -> int:
    if not (found := _COUNT.search(prompt.text)):
        return 0
    return int(found[1]) if found[1].isdecimal() else _COUNT_WORDS.index(found[1]) + 2
