"""What code expects of a reply or of a part of one, and the replies that meet that."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_llmfault._explorer.playing_along.alternatives import (
    Joined,
    first_text_of,
    joined,
    one_of,
)
from pytest_llmfault._model.reply_rules import FREE_TEXT
from pytest_llmfault._wire import strings

EACH = None  # The key of the part that stands for every item.

_MOST_DEPTH = 8
_MOST_PARTS = 20
_SAMPLE_MARKER = "sim1x0a0a0p01"

Key = str | int | None
# How a text is taken apart: as JSON, at a separator, or by a regular expression.
Method = Literal["json", "split", "pattern"]


@dataclass(eq=False)
class Expected:
    """A text, or what has been made of one. It is filled in as the code is read."""

    method: Method | None = None  # by which it was made. A text has none.
    argument: str = ""  # the separator or the pattern
    kind: type | None = None
    values: list[Any] = field(default_factory=list)  # that it is compared with
    prefixes: list[str] = field(default_factory=list)  # that it is searched for
    suffixes: list[str] = field(default_factory=list)
    may_be_parsed: bool = False  # by a library, before the application gets it
    is_limited: bool = False  # to its `values`, by a declared type
    is_tested: bool = False  # for truth
    length: "Expected | None" = None
    parts: dict[Key, "Expected"] = field(default_factory=dict)
    readings: dict[tuple[Method, str], "Expected"] = field(default_factory=dict)

    def part(self, key: Key) -> "Expected":
        """The parts of JSON are JSON. Those of a split or of a match are texts."""
        return self.parts.setdefault(key, Expected("json" if self.method == "json" else None))

    def read_by(self, method: Method, argument: str = "") -> "Expected":
        return self.readings.setdefault((method, argument), Expected(method, argument))

    def limit_to(self, values: list[Any]) -> None:
        self.values += values
        self.is_limited = True

    def all_json(self) -> Iterator["Expected"]:
        for inner in (*self.readings.values(), *self.parts.values()):
            yield from [inner] if inner.method == "json" else inner.all_json()


def text_forms(text: Expected, depth: int = 0) -> list[Any]:
    """Forms of the text that meet one expectation or more, the best first."""
    if depth > _MOST_DEPTH:
        return []
    parsed: list[Any] = []
    picked: list[Any] = []
    for reading in text.readings.values():
        if reading.method == "json":
            parsed.append(Joined((json_form(reading, depth + 1),)))
        elif reading.method == "split":
            picked += _split_forms(reading, depth + 1)
        elif found := _matching_forms(reading, depth + 1):
            picked.append(one_of(found))
    is_number = text.kind in (int, float)
    values = text.values or ([1, 0] if is_number else [])
    bodies = [*parsed, *_together(picked), *picked]
    body = next(iter([*parsed, *picked]), values[0] if is_number else FREE_TEXT)
    # Code that looks for one or two signs is cleaning the text, or finding its brackets.
    prefixes = [each for each in dict.fromkeys(text.prefixes) if len(each) > 2 or each[0].isalnum()]
    marked = [_after(prefix, body, text) for prefix in prefixes]
    marked += _together(marked) + [Joined((body, " ", suffix)) for suffix in text.suffixes]
    if any(_split_within(prefix, text) for prefix in text.prefixes):
        return [*marked, *bodies, *values]
    return [*bodies, *values, *marked]


def _together(forms: list[Any]) -> list[Any]:
    """Code may look for each of several fields in the same text."""
    return [joined("\n", forms)] if len(forms) > 1 else []


def json_form(value: Expected, depth: int = 0) -> Any:
    if depth > _MOST_DEPTH:
        return None
    fields = {key: part for key, part in value.parts.items() if isinstance(key, str)}
    if fields or value.kind is dict:
        fields = fields or {FREE_TEXT: value.part(EACH)}
        return {key: json_form(part, depth + 1) for key, part in fields.items()}
    if value.kind is list or (value.parts and value.kind is None):
        return [json_form(part, depth + 1) for part in _items(value, least=1)]
    if value.kind is bool or any(isinstance(each, bool) for each in value.values):
        return one_of((True, False))
    forms = text_forms(value, depth + 1)
    if value.kind in (int, float) or any(type(each) in (int, float) for each in forms):
        return one_of(forms)
    if len(forms) < 2 and not value.is_limited:
        forms.append(FREE_TEXT)
    return one_of([*forms, False] if value.is_tested and value.kind is None else forms)


def _items(sequence: Expected, least: int) -> list[Expected]:
    """A part for each position that the code reads or counts."""
    read = {key: part for key, part in sequence.parts.items() if isinstance(key, int)}
    sizes = [least, _counted(sequence), *(key + 1 if key >= 0 else -key for key in read)]
    size = min(max(sizes), _MOST_PARTS)
    each = sequence.parts.get(EACH) or Expected()
    return [read.get(index) or read.get(index - size) or each for index in range(size)]


def _counted(sequence: Expected) -> int:
    """The first length that it is compared with, or 0."""
    lengths = sequence.length.values if sequence.length else []
    return next((each for each in lengths if isinstance(each, int) and each <= _MOST_PARTS), 0)


def _after(prefix: str, body: Any, text: Expected) -> Joined:
    if split := _split_within(prefix, text):  # The prefix takes the place of the first part.
        rest = (_best(part, _MOST_DEPTH - 3) for part in _items(split, least=2)[1:])
        return Joined((prefix, joined(split.argument, rest)))
    return Joined((prefix, "" if prefix[-1:].isspace() else " ", body))


def _split_within(prefix: str, text: Expected) -> Expected | None:
    splits = (each for each in text.readings.values() if each.method == "split")
    return next(
        (each for each in splits if each.argument.strip() and each.argument in prefix), None
    )


def _best(text: Expected, depth: int) -> Any:
    return one_of(text_forms(text, depth) or [FREE_TEXT])


def _split_forms(split: Expected, depth: int) -> list[Any]:
    if not split.parts and split.argument == " ":  # The code only counts words.
        return []
    if list(split.parts) == [EACH] and not _counted(split):
        # Each item meets one expectation, as when code looks at the first word of each line.
        forms = text_forms(split.parts[EACH], depth)
        items = [form for form in forms if split.argument not in first_text_of(form)]
        return [joined(split.argument, items[:_MOST_PARTS] or [FREE_TEXT] * 3)]
    return [joined(split.argument, (_best(part, depth) for part in _items(split, least=2)))]


def _matching_forms(match: Expected, depth: int) -> list[Any]:
    """Texts that the pattern matches, with what is expected of each group in its place."""
    samples = (strings.fitting({"pattern": match.argument}, "", nth) for nth in range(4))
    forms: dict[str, Any] = {}
    for sample in filter(None, samples):
        form = _with_groups_filled(re.compile(match.argument), sample, match, depth)
        # Samples that differ only in their digits or their spaces are one form.
        forms.setdefault(re.sub(r"[\s\d]", "", first_text_of(form)), form)
    return list(forms.values())


def _with_groups_filled(pattern: re.Pattern[str], sample: str, match: Expected, depth: int) -> Any:
    found = pattern.search(re.sub(r"[\t\r\v\f]", " ", sample)) or pattern.search(sample)
    assert found
    text, names = found.string, {number: name for name, number in pattern.groupindex.items()}
    pieces: list[Any] = []
    end = 0
    for number in range(1, pattern.groups + 1) or [0]:
        if found.start(number) < end:  # It lies within another group, or took no part.
            continue
        group = match.parts.get(number) or match.parts.get(names.get(number, "")) or Expected()
        expected = [form for form in text_forms(group, depth) if _fits(form, found, number)]
        plain = next((form for form in (FREE_TEXT, 1) if _fits(form, found, number)), found[number])
        pieces += (text[end : found.start(number)], one_of(expected or [plain]))
        end = found.end(number)
    return Joined((*pieces, text[end:]))


def _fits(form: Any, found: re.Match[str], group: int) -> bool:
    """Whether the pattern still matches with this in place of a group."""
    inside = first_text_of(form).replace(FREE_TEXT, _SAMPLE_MARKER)
    changed = found.re.search(
        found.string[: found.start(group)] + inside + found.string[found.end(group) :]
    )
    return changed is not None and inside in (changed[group] or "")
