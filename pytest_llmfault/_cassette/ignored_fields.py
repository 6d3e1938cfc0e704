"""`ignore_fields`: the parts of a request that change from run to run."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_MASK = "<ignored>"


@dataclass(frozen=True)
class IgnoredFields:
    paths: tuple[tuple[str, ...], ...] = ()
    patterns: tuple[re.Pattern[str], ...] = ()

    @classmethod
    def parse(cls, fields: Sequence[str | re.Pattern[str]]) -> "IgnoredFields":
        entries = [fields] if isinstance(fields, str | re.Pattern) else list(fields)
        for entry in entries:
            _check(entry)
        return cls(
            tuple(tuple(entry.split(".")) for entry in entries if isinstance(entry, str)),
            tuple(entry for entry in entries if isinstance(entry, re.Pattern)),
        )

    def __bool__(self) -> bool:
        return bool(self.paths or self.patterns)

    def strip(self, body: Mapping[str, Any]) -> Mapping[str, Any]:
        """The body without the named fields, and with the patterns' text masked."""
        for path in self.paths:
            body = _without(body, path)
        return map_strings(body, self._masked) if self.patterns else body

    def unused(self, body: Mapping[str, Any]) -> list[str]:
        """The paths that name nothing in this body."""
        return [".".join(path) for path in self.paths if _without(body, path) == body]

    def _masked(self, name: str, text: str) -> str:
        for pattern in self.patterns:
            text = pattern.sub(_MASK, text)
        return text


def map_strings(value: Any, change: Callable[[str, str], object], name: str = "") -> Any:
    """A copy of a JSON value in which each string is replaced by `change(field_name, string)`."""
    if isinstance(value, Mapping):
        return {key: map_strings(item, change, key) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change, name) for item in value]
    return change(name, value) if isinstance(value, str) else value


def _check(entry: object) -> None:
    if isinstance(entry, re.Pattern) and isinstance(entry.pattern, str):
        return
    advice = "a path such as 'messages.0.content', or re.compile(...) for text within a field"
    if not isinstance(entry, str):
        raise TypeError(f"ignore_fields has {entry!r}. Each entry must be {advice}.")
    if not all(re.fullmatch(r"\*|[\w$@:/-]+", step) for step in entry.split(".")):
        raise ValueError(f"ignore_fields has {entry!r}. Each entry must be {advice}.")


def _without(value: Any, path: tuple[str, ...]) -> Any:
    step, rest = path[0], path[1:]
    if isinstance(value, Mapping):
        return {
            key: _without(item, rest) if step in ("*", key) else item
            for key, item in value.items()
            if rest or step not in ("*", key)
        }
    if isinstance(value, list):
        # An ignored item is replaced by an empty one, so that the indexes in other paths stay
        # right.
        return [
            (_without(item, rest) if rest else type(item)())
            if step in ("*", str(index), str(index - len(value)))
            else item
            for index, item in enumerate(value)
        ]
    return value
