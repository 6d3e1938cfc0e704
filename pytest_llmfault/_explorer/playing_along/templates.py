"""Replies that fill in a template: tags, lines with labels, or records with delimiters."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from pytest_llmfault._explorer.playing_along.alternatives import (
    TEXT,
    Joined,
    OneOf,
    first_text_of,
    in_turns,
    joined,
    one_of,
    texts_of,
)
from pytest_llmfault._explorer.playing_along.descriptions import quoted_in, value_described
from pytest_llmfault._explorer.playing_along.json_examples import json_form_in
from pytest_llmfault._explorer.playing_along.prompt_text import PromptText

_MOST_TEMPLATES = 6
_MOST_LINES = 40
_LONGEST_LINE = 1000
_BLANK = re.compile(
    r"(?<!<)<\w[^<>\n]{0,200}>"
    r"|\[(?![A-Za-z]?\d+\])\w[^\[\]\n]{0,200}\]"  # but no id, such as [3] or [a17]
    r"|\{\w[^{}\n]{0,80}\}|\.\.\.|…"
)
_LABEL = re.compile(
    r"((?:[-*#]+ |\d\. )?\**([^\W\d]\w{0,30}(?:[ -]\w{1,20}){0,2})\**:\**)(?: +|\Z)(.*)"
)
_DELIMITER = re.compile(r"( ?(?:<\|[^<>\s]{0,12}>|\|+|\t|;;+|::+|#{2,}|->) ?)")
_SIGNAL = re.compile(r"[^\w\s`]\W*+(?:\w++\W*+){0,3}")  # such as "<|END|>" or "## Summary"
_OTHER_SYNTAX = re.compile(r"""\A["'{}]\W*(?:\Z|\w+["']:)|\A\]|\A\[\Z|</""")
_NOTE = re.compile(r" {2,}(?:#|//) ")


class _Line(NamedTuple):
    source: str
    label: str  # Empty if it has none.
    has_blank: bool


class _Template(NamedTuple):
    start: int
    lines: list[_Line]


def template_replies(prompt: PromptText) -> Iterator[str]:
    found = [each for each in (*_runs(prompt.text), *_quoted(prompt)) if _weight(each, prompt)]
    found.sort(key=lambda each: _weight(each, prompt), reverse=True)
    turns = (turn for each in found[:_MOST_TEMPLATES] for turn in _turns(each.lines, prompt))
    return in_turns(islice(texts_of(_filled(turn, prompt)), 10) for turn in turns)


def _weight(template: _Template, prompt: PromptText) -> int:
    """How much there is to say that the reply should look like this."""
    lines = template.lines
    blanks = sum(line.has_blank for line in lines)
    fields = sum(bool(line.label or line.has_blank or _is_record(line.source)) for line in lines)
    is_shown = prompt.is_shown_as_form(template.start)
    is_explanation = all(
        line.source.startswith(("-", "* ")) and not line.has_blank for line in lines
    )
    is_sure = (is_shown and (blanks or fields > 1)) or (blanks > 1 and blanks == fields)
    if not is_sure or is_explanation:
        return 0
    return 4 * is_shown + 2 * min(blanks, 2) + min(len(lines), 4)


def _line(source: str) -> _Line | None:
    """None if the line is prose, or a part of JSON or XML."""
    if len(source) > _LONGEST_LINE or _OTHER_SYNTAX.search(source):
        return None
    if label := _LABEL.match(source):
        return _Line(source, label[2], bool(_BLANK.search(label[3])))
    bare = _NOTE.split(source)[0]
    around = _BLANK.sub("", bare)
    if around != bare and not re.search(r"\w \w+ \w", around):
        return _Line(source, "", True)
    return _Line(source, "", False) if _is_record(bare) or _SIGNAL.fullmatch(bare) else None


def _is_record(source: str) -> bool:
    return (len(_DELIMITER.findall(source)) > 1 and not _SIGNAL.fullmatch(source)) or (
        source.count("|") > 1 and "<|" not in source
    )


def _runs(text: str) -> Iterator[_Template]:
    """Lines in a row that are no prose. After a gap, a run goes on only in its own style."""
    run, position, is_after_gap = _Template(0, []), 0, False
    for source in text.split("\n"):
        line = _line(source.strip()) if source.strip() else None
        if source.strip(" \t"):
            if not line or (
                is_after_gap and _style(line) not in map(_style, run.lines[:_MOST_LINES])
            ):
                yield run
                run = _Template(position, [])
            # A label with no value, such as "Example:", introduces what follows it.
            if line and (run.lines or not source.rstrip().endswith(":")):
                run = run if run.lines else _Template(position, [])
                run.lines.extend(
                    [_Line("", "", False), line] if is_after_gap and run.lines else [line]
                )
        is_after_gap = not source.strip()
        position += len(source) + 1
    yield run


def _style(line: _Line) -> str:
    return "label" if line.label else line.source[:2]


def _quoted(prompt: PromptText) -> Iterator[_Template]:
    """A template within a sentence, as in: End with "Score: <number>"."""
    for sentence in prompt.instructions[:200]:
        after_colon = sentence[0].partition(": ")[2].rstrip(".")
        for text in quoted_in(sentence[0]) or [after_colon]:
            line = _line(text) if text else None
            if line and (line.has_blank or line.label) and text != _BLANK.sub("", text) + "":
                yield _Template(sentence.end() - 1, [line._replace(has_blank=True)])


def _turns(lines: list[_Line], prompt: PromptText) -> Iterator[list[_Line]]:
    """A template may show a whole dialogue. A reply ends at a stop sequence or a repeated label."""
    stops = prompt.request.body.get("stop") or prompt.request.body.get("stop_sequences") or []
    stops = [
        each.strip() for each in ([stops] if isinstance(stops, str) else stops) if each.strip()
    ]
    turn: list[_Line] = []
    for line in lines[:_MOST_LINES]:
        is_stop = line.source.startswith(tuple(stops))
        if is_stop or (line.label and line.label in (each.label for each in turn)):
            if any(each.label for each in turn):
                yield turn
            turn = []
        if not is_stop and (turn or line.source) and not line.source.startswith(("...", "…")):
            turn.append(line)
    if turn:
        yield turn


def _filled(lines: list[_Line], prompt: PromptText) -> Joined:
    filled: list[Any] = []
    choice = ""
    for line in lines:
        if label := _LABEL.match(line.source):
            value = _value_after(label[2], label[3], choice, prompt)
            choice = (
                first_text_of(value) if isinstance(value, OneOf | str) and value != TEXT else ""
            )
            filled.append(Joined((label[1], " ", value)) if label[3] else label[1])
        else:
            filled.append(_record(line.source, prompt))
    return joined("\n", filled)


def _value_after(label: str, text: str, choice: str, prompt: PromptText) -> Any:
    """`choice` is what the line above has chosen, such as a tool, whose arguments may follow."""
    if re.search(r"(?i)\bjson\b|\A\{[\"']", text):
        mention = prompt.text.find(choice) if choice else -1
        described = prompt.text[mention : mention + 3000] if mention >= 0 else ""
        return json_form_in(described, prompt) or json_form_in(text, prompt) or {}
    if _BLANK.search(text) and not re.search(r"\w+ \w+", _BLANK.sub("", text)):
        return _with_blanks_filled(text, prompt, name=label)
    if " " not in text and not re.search(r"[|/]", text) and len(text) > 1:
        return one_of(prompt.with_its_alternatives(text))
    return value_for(text, label, prompt)


def _record(source: str, prompt: PromptText) -> Joined:
    bare, *notes = _NOTE.split(source, maxsplit=1)
    if notes and _BLANK.fullmatch(bare):
        return Joined((json_form_in(notes[0], prompt) or value_for(notes[0], bare[1:-1], prompt),))
    if _BLANK.search(bare) or not _is_record(bare):
        return _with_blanks_filled(bare, prompt)
    # In a sample record, the fields of several words are free, and the others may be labels.
    sentence = re.compile(r"\w[^\"()]* [^\"()]* [^\"()]*[\w.]")
    return Joined(tuple(sentence.sub(TEXT, field, count=1) for field in _DELIMITER.split(bare)))


def _with_blanks_filled(text: str, prompt: PromptText, name: str = "") -> Joined:
    values = [value_for(blank[1:-1], name or blank[1:-1], prompt) for blank in _BLANK.findall(text)]
    first, *others = _BLANK.split(text)
    return Joined((first, *(piece for pair in zip(values, others, strict=True) for piece in pair)))


def value_for(description: str, name: str, prompt: PromptText) -> Any:
    """The value of a field in a text, by its description or by what is said of it elsewhere."""
    value = value_described(description)
    if value in (TEXT, 1) and (named := prompt.value_named(name)) != TEXT:
        value = named
    return value[0] if isinstance(value, list) else TEXT if value == {} else value
