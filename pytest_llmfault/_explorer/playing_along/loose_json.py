"""Finds JSON as people write it in a prompt: with comments, gaps, and words in place of values."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pytest_llmfault._wire.documents import load

_MOST_DEPTH = 20
_STRING = r""""(?:[^"\\]|\\.){0,2000}+"|'(?:[^'\\\n]|\\.){0,2000}+'"""
_START = re.compile(r"""(?:\[\s*+)?\{\{?\s*+(?:["'/#]|\w++\??:)|\[\s*+(?:\[\s*+)?["']""")
_GAP = re.compile(r"(?:[\s,…]|\.\.\.[^\n\]}\"'{]*+|(?://|#)[^\n]*+|/\*[^*]{0,500}+\*/)*+")
_KEY = re.compile(rf"({_STRING}|[\w$-]++|<[^<>\n]{{1,80}}>)\??\s*+:\s*+", re.DOTALL)
_BRACKETED = r"<[^<>\n]{0,300}+>|\([^()\n]{0,300}+\)|\[[^\[\]\n]{0,300}+\]|\{\w++\}"
_SCALAR = re.compile(rf"(?:{_STRING}|{_BRACKETED}|(?!//| [#\\])[^,\]}}\n\"])++", re.DOTALL)
_COMMENT = re.compile(r"[ \t,]*+(?://|#|\\)([^\n]*)")
_OBJECT = re.compile(r"\{(?!\w+\})(\{(?!\w+\}))?")


@dataclass(frozen=True)
class Written:
    """A value other than an object or an array, as it is written."""

    source: str
    comment: str = ""

    @property
    def string(self) -> str | None:
        """What is between its quotes, if it is one string."""
        return _unquoted(self.source) if re.fullmatch(_STRING, self.source, re.DOTALL) else None


class FoundJson(NamedTuple):
    value: Any  # dicts and lists, with a `Written` at each leaf
    start: int
    end: int


class _NotJson(Exception):
    pass


def loose_json_in(text: str) -> Iterator[FoundJson]:
    position = 0
    while start := _START.search(text, position):
        reader = _LooseReader(text, start.start())
        try:
            value = reader.value(0)
        except _NotJson:
            value = None
        if value:
            yield FoundJson(value, start.start(), reader.position)
        position = max(reader.position, start.start() + 1)


def plain_value(value: Any) -> Any:
    """The value as JSON would give it. What is no literal stays as it is written."""
    if isinstance(value, dict):
        return {key: plain_value(each) for key, each in value.items()}
    if isinstance(value, list):
        return [plain_value(each) for each in value]
    if value.string is not None:
        return value.string
    if value.source in ("null", "None"):
        return None
    literal = load(value.source.lower())
    return literal if isinstance(literal, int | float) else value.source


class _LooseReader:
    def __init__(self, text: str, position: int) -> None:
        self._text, self.position = text, position

    def value(self, depth: int) -> Any:
        if depth > _MOST_DEPTH:
            raise _NotJson
        if opening := self._take(_OBJECT):
            return self._object(depth, closing="}" * len(opening[0]))
        if self._takes("["):
            return self._array(depth)
        written = Written(self._need(_SCALAR)[0].strip())
        comment = self._take(_COMMENT)
        return replace(written, comment=comment[1]) if comment else written

    def _object(self, depth: int, closing: str) -> dict[str, Any]:
        found = {}
        while self._take(_GAP) and not self._takes(closing):
            key = self._need(_KEY)[1]
            found[_unquoted(key) if key[0] in "\"'" else key] = self.value(depth + 1)
        return found

    def _array(self, depth: int) -> list[Any]:
        found = []
        while self._take(_GAP) and not self._takes("]"):
            found.append(self.value(depth + 1))
        return found

    def _takes(self, text: str) -> bool:
        is_next = self._text.startswith(text, self.position)
        if is_next:
            self.position += len(text)
        return is_next

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self.position):
            self.position = found.end()
        return found

    def _need(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if found := self._take(pattern):
            return found
        raise _NotJson


def _unquoted(string: str) -> str:
    return re.sub(r"""\\(["'\\/])""", r"\1", string[1:-1])
