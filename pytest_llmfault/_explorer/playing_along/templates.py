"""Replies that fill in a template: tags, lines with labels, or records with delimiters."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from pytest_llmfault._explorer.playing_along.alternatives import (
    Joined,
    in_turns,
    joined,
    one_of,
    texts_of,
)
from pytest_llmfault._explorer.playing_along.descriptions import (
    numbers_in_range,
    quoted_in,
    value_described,
)
from pytest_llmfault._explorer.playing_along.json_examples import json_form_in
from pytest_llmfault._explorer.playing_along.listed_tools import HOLDS_ARGUMENTS, NAMES_A_TOOL
from pytest_llmfault._explorer.playing_along.prompt_text import PromptText
from pytest_llmfault._model.reply_rules import FREE_TEXT

_MOST_TEMPLATES = 6
_MOST_LINES = 40
_MOST_SENTENCES = 200
_LONGEST_LINE = 1000
_BLANK = re.compile(
    r"(?<!<)<\w[^<>\n]{0,200}>"
    r"|(?<=\[\[)[a-z][^\[\]\n]{0,80}(?=\]\])"
    r"|(?<!\[)\[(?![A-Za-z]?\d+\])\w[^\[\]\n]{0,200}\]"  # but no id, such as [3] or [a17]
    r"|\$?\{\w[^{}\n]{0,80}\}|\.\.\.|…"
)
_LABEL = re.compile(
    r"((?:[-*#]+ |\d\. )?\**([^\W\d]\w{0,30}(?:[ -]\w{1,20}){0,2})\**:\**)(?: +|\Z)(.*)"
)
_DELIMITER = re.compile(r"( ?(?:<\|[^<>\s]{0,12}>|\|+|\t|;;+|::+|#{2,}|->) ?)")
_SIGNAL = re.compile(r"[^\w\s`]\W*+(?:\w++\W*+){0,3}")  # such as "<|END|>" or "## Summary"
_HEADING = re.compile(r"#+ \w")
_GAPS = ("...", "…")
_SENTENCE = re.compile(r'\w[^"() ]* [^"() ]* [^"()]*')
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
    fields = sum(
        bool(line.label or line.has_blank or _is_record(line.source) or _HEADING.match(line.source))
        for line in lines
    )
    is_shown = prompt.is_shown_as_form(template.start)
    is_explanation = all(
        line.source.startswith(("-", "* ")) and not line.has_blank for line in lines
    )
    is_sure = (is_shown and (blanks or fields > 1)) or (blanks > 1 and blanks == fields)
    has_fixed_text = any(_BLANK.sub("", _NOTE.split(line.source)[0]) for line in lines)
    if not is_sure or is_explanation or not has_fixed_text:
        return 0
    records = sum(_is_record(line.source) for line in lines)
    return 4 * is_shown + 2 * min(blanks + records, 2) + min(len(lines), 4)


def _line(source: str) -> _Line | None:
    """None if the line is prose, or a part of JSON or XML."""
    if len(source) > _LONGEST_LINE or _OTHER_SYNTAX.search(source):
        return None
    if source.startswith(_GAPS):
        return _Line(source, "", False)
    if label := _LABEL.match(source):
        return _Line(source, label[2], bool(_BLANK.search(label[3])))
    bare = _NOTE.split(source)[0]
    around = _BLANK.sub("", bare)
    if around != bare and not re.search(r"\w \w+ \w", around):
        return _Line(source, "", True)
    return _Line(source, "", False) if _is_record(bare) or _SIGNAL.fullmatch(bare) else None


def _is_record(source: str) -> bool:
    fields = _DELIMITER.split(source)[::2]
    return sum(bool(re.search(r"\w", field)) for field in fields) > 2


def _runs(text: str) -> Iterator[_Template]:
    """Lines in a row that are no prose. After a gap, a run goes on only in its own style."""
    lines: list[_Line] = []
    start = 0
    for found in re.finditer(r"^(\n*+)(.*)", text, re.MULTILINE):
        gap, source = found[1], found[2].strip()
        line = _line(source)
        if not line or (gap and _style(line) not in map(_style, lines[:_MOST_LINES])):
            yield _Template(start, lines)
            lines = []
        if line and lines:
            lines += [_Line("", "", False), line] if gap else [line]
        elif line and not source.endswith(":"):  # "Example:" only introduces what follows it.
            start, lines = found.start(2), [line]
    yield _Template(start, lines)


def _style(line: _Line) -> str:
    return "label" if line.label else line.source[:2]


def _quoted(prompt: PromptText) -> Iterator[_Template]:
    """The lines of a template within a sentence, as in: End with "Score: <number>"."""
    for sentence in prompt.instructions[:_MOST_SENTENCES]:
        quoted = quoted_in(sentence[0]) or [sentence[0].partition(": ")[2].rstrip(".")]
        texts = (f"{text.strip()} ..." if text.strip().endswith(":") else text for text in quoted)
        lines = [line for line in map(_line, texts) if line]
        if lines := [line for line in lines if line.has_blank or _is_record(line.source)]:
            yield _Template(sentence.end() - 1, [line._replace(has_blank=True) for line in lines])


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
        if not is_stop and (turn or line.source) and not line.source.startswith(_GAPS):
            turn.append(line)
    if turn:
        yield turn


def _filled(lines: list[_Line], prompt: PromptText) -> Any:
    """If a line names a tool, there is one form for each tool that the prompt lists."""
    labels = [line.label for line in lines]
    naming = next(filter(NAMES_A_TOOL.fullmatch, labels), None)
    holding = next(filter(HOLDS_ARGUMENTS.fullmatch, labels), None)
    form = [_filled_line(line.source, prompt) for line in lines]
    if not naming or not prompt.tools:
        return joined("\n", form)
    calls = []
    for tool, arguments in prompt.tools.items():
        given = {naming: tool} | (
            {holding: arguments} if holding and arguments != FREE_TEXT else {}
        )
        filled = zip(labels, form, strict=True)
        calls.append(
            joined(
                "\n",
                (
                    Joined((label, ": ", given[label])) if label in given else line
                    for label, line in filled
                ),
            )
        )
    return one_of((*calls, joined("\n", form)))


def _filled_line(source: str, prompt: PromptText) -> Any:
    if not (label := _LABEL.match(source)):
        line = _record(source, prompt)
        return Joined((line, "\n", FREE_TEXT)) if _HEADING.match(source) else line
    return Joined((label[1], " ", _value_after(label[2], label[3], prompt))) if label[3] else source


def _value_after(label: str, text: str, prompt: PromptText) -> Any:
    if re.search(r"(?i)\bjson\b|\A\{[\"']", text):
        return json_form_in(text, prompt) or {}
    if _BLANK.search(text) and not re.search(r"\w \w", _BLANK.sub("", text)):
        return _with_blanks_filled(text, prompt, name=label)
    if re.fullmatch(r"[^\s|/]{2,}|\d", text) and not numbers_in_range(text):  # a sample
        return one_of(prompt.with_its_alternatives(text))
    return value_for(text, label, prompt)


def _record(source: str, prompt: PromptText) -> Any:
    bare, *notes = _NOTE.split(source, maxsplit=1)
    if notes and _BLANK.fullmatch(bare):
        return json_form_in(notes[0], prompt) or value_for(notes[0], bare[1:-1], prompt)
    return _with_blanks_filled(bare, prompt) if _BLANK.search(bare) else with_free_fields(bare)


def with_free_fields(line: str) -> str:
    """In a sample record, the fields of three words or more are free. Others may be labels."""
    if len(line) > _LONGEST_LINE or not _is_record(line):
        return line
    return "".join(_SENTENCE.sub(FREE_TEXT, field, count=1) for field in _DELIMITER.split(line))


def _with_blanks_filled(text: str, prompt: PromptText, name: str = "") -> Joined:
    blanks = [blank.strip("$<>[]{}") for blank in _BLANK.findall(text)]
    values = [value_for(blank, name or blank, prompt) for blank in blanks]
    first, *others = _BLANK.split(text)
    return Joined((first, *chain.from_iterable(zip(values, others, strict=True))))


def value_for(description: str, name: str, prompt: PromptText) -> Any:
    """The value of a field in a text, by its description or by what is said of it elsewhere."""
    value = value_described(description)
    if value in (FREE_TEXT, 1) and (named := prompt.value_named(name)) != FREE_TEXT:
        value = named
    return value[0] if isinstance(value, list) else FREE_TEXT if value == {} else value
