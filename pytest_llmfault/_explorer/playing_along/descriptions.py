"""Reads a few words that describe a value, such as "one of red, green or blue" or "from 1 to 5"."""

import re
from typing import Any

from pytest_llmfault._explorer.playing_along.alternatives import one_of
from pytest_llmfault._model.reply_rules import FREE_TEXT
from pytest_llmfault._wire import strings

QUOTED = re.compile(
    r"""(?<!\w)(?:"([^"\n]{1,120})"|'([^'\n]{1,120})'|`([^`\n]{1,120})`|“([^”\n]{1,120})”)(?!\w)"""
)

_LONGEST = 400  # characters of a description that are read
_MOST_OPTIONS = 12
_LEAD_IN = re.compile(
    r"\b(?:one of|one \w+ of|either|among|from|as|into|with|only|be|is|answer|reply|say)\b|[:(\[<]",
    re.IGNORECASE,
)
_ANNOUNCES = re.compile(
    r"\b(?:one|following|these|options|categories|labels|values|from|among|into)\b", re.IGNORECASE
)
_NO_CHOICE = re.compile(r"""[{}]|["']: ?["']|e\.g\.|such as|for example""")
_NO_OPTIONS = ("more", "less", "fewer", "not", "the", "an", "if", "so", "it", "you")
_LIST_END = re.compile(r"[)\]>?!\n]|[.:](?!\w)|, (?:and nothing|just|with|no other)\b")
_SEPARATOR = re.compile(r",? or |[,;] ?(?:and )?| ?\| ?| ?/ ?")
_OPTION = re.compile(r"[\w+-]+(?: [\w+-]+){0,2}")
_NUMBER = r"(-?\d{1,6}(?:\.\d{1,6})?)"
_RANGE = re.compile(
    rf"(?<![\w.-]){_NUMBER}(?: \([^()]{{1,40}}\))? ?(?:-|\u2013|\.\.|to|and) ?{_NUMBER}(?![\d-])"
    r"(?! (?:\w+ )?(?:words|sentences|paragraphs|lines|characters|items|bullet))"
)
_TYPE = re.compile(
    r"(?:\A\W*(?:[^\W_]++[\W_]++){0,2}?|\b(?:be|as) an? (?:single |valid )?)"
    r"(?:(?P<list>list|array)|(?P<boolean>bool|boolean)|(?P<object>dict|dictionary|object)"
    r"|(?P<number>int|integer|number|numeric|float|score|rating)|(?P<text>str|string))(?:s?\b|_of)",
    re.IGNORECASE,
)
_LITERALS = {"true": True, "false": False, "null": None}


def value_described(description: str) -> Any:
    """Free text, unless the description lists options, gives a range or names another type."""
    description = description[:_LONGEST]
    if date := date_described(description):
        return date
    named = _TYPE.search(description)
    if named and named.lastgroup == "list":
        return [value_described(description[named.end() :])]
    if numbers := numbers_in_range(description):
        return one_of(numbers)
    if options := options_in(description):
        return one_of(map(_as_literal, options))
    kinds = {"boolean": one_of((True, False)), "object": {}, "number": 1}
    return kinds.get(named.lastgroup or "", FREE_TEXT) if named else FREE_TEXT


def date_described(description: str) -> str | None:
    if not (layout := re.search(r"(?i)YYYY-MM-DD(.HH)?", description)):
        return None
    return strings.fitting({"format": "date-time" if layout[1] else "date"}, "", 0)


def numbers_in_range(description: str) -> list[float]:
    """The two ends and the middle. The top comes first, since a high score usually passes."""
    found = _RANGE.search(description[:_LONGEST])
    if not found or float(found[1]) >= float(found[2]):
        return []
    if "." in found[1] + found[2] or (found[1], found[2]) == ("0", "1"):
        low, high = float(found[1]), float(found[2])
        return [_whole_if_written_so(found[2]), _whole_if_written_so(found[1]), (low + high) / 2]
    return [int(found[2]), int(found[1]), (int(found[1]) + int(found[2])) // 2]


def options_in(description: str) -> list[str]:
    """The items of its first list of choices, quoted or not."""
    description = description[:_LONGEST]
    quoted = [text for text in quoted_in(description) if _OPTION.fullmatch(text)]
    if len(quoted) > 1 and not _NO_CHOICE.search(description):
        return quoted[:_MOST_OPTIONS]
    starts = [lead.end() for lead in _LEAD_IN.finditer(description)]
    lists = [_listed(description, start) for start in (0, *starts)]
    # Of "as either red or green", the reading with the most items and the fewest words is right.
    best = max(lists, key=lambda items: (len(items), -len(" ".join(items))))
    return best[:_MOST_OPTIONS]


def quoted_in(text: str) -> list[str]:
    return [found[found.lastindex or 0] for found in QUOTED.finditer(text)]


def _listed(description: str, start: int) -> list[str]:
    """The options that begin at `start`. Commas alone make a list only after "one of" or such."""
    text = _LIST_END.split(description[start:].lstrip(" :([<"), maxsplit=1)[0].strip()
    *others, last = (item.strip(" *") for item in _SEPARATOR.split(text))
    is_announced = _ANNOUNCES.search(description, max(0, start - 60), start)
    if not others or not (is_announced or re.search(r" or |[|/]", text)):
        return []
    longest = max(len(item.split()) for item in others)
    if longest > 1 and not is_announced and "|" not in text:
        return []
    items = [*others, " ".join(last.split()[:longest])]  # The sentence may go on after the last.
    is_prose = any(item in _NO_OPTIONS or not _OPTION.fullmatch(item) for item in items)
    return [] if is_prose else items


def _as_literal(option: str) -> Any:
    return int(option) if option.isdecimal() else _LITERALS.get(option.lower(), option)


def _whole_if_written_so(number: str) -> float:
    return float(number) if "." in number else int(number)
