"""Replies in the XML-like tags that a prompt shows or names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pytest_llmfault._explorer.playing_along.alternatives import Joined, joined, one_of, texts_of
from pytest_llmfault._explorer.playing_along.batches import is_batch
from pytest_llmfault._explorer.playing_along.json_examples import json_form_in
from pytest_llmfault._explorer.playing_along.prompt_text import ASKS, PromptText
from pytest_llmfault._explorer.playing_along.templates import value_for
from pytest_llmfault._model.reply_rules import FREE_TEXT

_MOST_DEPTH = 8
_MOST_TAGS = 12
_MOST_ELEMENTS = 500
_LONGEST_SAMPLE = 400
_TAG = re.compile(r"""<(/?)([A-Za-z][\w-]{0,40})((?: [\w-]{1,40}=["'][^"'<>]{0,80}["']){0,6})>""")
_NAMED_AS_TAG = re.compile(
    r"\W{0,3}(?:(?:and |or )?</?[\w-]+>\W{0,3}){0,5}(?:XML )?(?:tag|block|element)"
)


@dataclass
class _Element:
    opening: re.Match[str]
    content: str | None = None  # None if the tag is never closed.
    end: int = 0
    children: list["_Element"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.opening[2]


def tag_replies(prompt: PromptText) -> Iterator[str]:
    everything = _elements(prompt.text)
    # Tags that differ in their attributes, such as an id, mark the items of a batch.
    items = [each for each in everything if each.opening[3] and each.content and not each.children]
    if len(items) > 1 and is_batch(prompt):
        yield "\n".join(f"{each.opening[0]}{FREE_TEXT}</{each.name}>" for each in items)
    elements = list(_wanted(everything, prompt))
    # A tag that is only named takes its content from an example of it, if there is one.
    by_name: dict[str, _Element] = {}
    for element in elements:
        if element.name not in by_name or not by_name[element.name].content:
            by_name[element.name] = element
    inner = {child.name for element in by_name.values() for child in element.children}
    outermost = [each for name, each in by_name.items() if name not in inner][:_MOST_TAGS]
    if outermost:
        yield from texts_of(joined("\n", (_filled(each, prompt) for each in outermost)))
    if len(outermost) > 1:  # The tags may be alternatives, such as a search or an answer.
        yield from (next(texts_of(_filled(each, prompt))) for each in reversed(outermost))


def _elements(text: str) -> list[_Element]:
    """A closing tag takes what has been found since its opening tag for its children."""
    found: list[_Element] = []
    open_at: dict[str, int] = {}
    for tag in _TAG.finditer(text):
        if not tag[1]:
            open_at[tag[2]] = len(found)
            found.append(_Element(tag))
            continue
        index = open_at.pop(tag[2], len(found))
        if index < len(found) and found[index].name == tag[2] and found[index].content is None:
            element = found[index]
            element.content = text[element.opening.end() : tag.start()].strip()
            element.children, element.end = found[index + 1 :], tag.end()
            del found[index + 1 :]
    return found


def _wanted(elements: list[_Element], prompt: PromptText, depth: int = 0) -> Iterator[_Element]:
    """Tags also set off the parts of a prompt, and the reply's tags may be shown within those."""
    last_end = 0  # of the last element that was wanted
    for element in elements[:_MOST_ELEMENTS]:
        start = element.opening.start()
        if _NAMED_AS_TAG.match(prompt.text, element.opening.end()):
            if ASKS.search(prompt.introduction(start)):
                yield _Element(element.opening)
        elif element.content is None:
            continue
        elif _is_section(element):
            if depth < _MOST_DEPTH:
                yield from _wanted(element.children, prompt, depth + 1)
        elif (last_end and prompt.text[last_end:start].isspace()) or _is_asked_for(element, prompt):
            last_end = element.end
            yield element


def _is_asked_for(element: _Element, prompt: PromptText) -> bool:
    start = element.opening.start()
    is_blank = re.fullmatch(r"\.\.\.|…|\[.*\]|", element.content or "")
    is_in_sentence = ASKS.search(prompt.text[max(0, start - 200) : start].rpartition("\n")[2])
    return bool(is_blank or is_in_sentence or prompt.is_shown_as_form(start))


def _is_section(element: _Element) -> bool:
    """Whether it holds instructions or a document, and is no part of a reply."""
    in_children = sum(max(0, each.end - each.opening.start()) for each in element.children)
    is_long = len(element.content or "") - in_children > _LONGEST_SAMPLE
    return is_long or bool(re.search(r"(?i)example|instruction|format", element.name))


def _filled(element: _Element, prompt: PromptText, depth: int = 0) -> Joined:
    children = [each for each in element.children if each.content is not None][:_MOST_TAGS]
    content = element.content or ""
    inside: Any
    if children and depth < _MOST_DEPTH:
        inside = joined("\n", ("", *(_filled(each, prompt, depth + 1) for each in children), ""))
    elif re.fullmatch(r"\w+", content) and len(words := prompt.with_its_alternatives(content)) > 1:
        inside = one_of(words)
    elif content.isdecimal():
        inside = content
    else:
        sentence = prompt.introduction(element.opening.start()).rpartition(". ")[2]
        description = content.strip(".…[]") or re.split(r"</?\w+>|\n", sentence)[-1]
        inside = json_form_in(content, prompt) or value_for(description, element.name, prompt)
    return Joined((element.opening[0], inside, f"</{element.name}>"))
