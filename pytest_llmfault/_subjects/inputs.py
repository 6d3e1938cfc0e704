"""`{prompt}`, which marks the text that may vary in a subject's input."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

PROMPT = "{prompt}"


def has_prompt(value: object) -> bool:
    """Whether the mark is in this text, or in a text within this data."""
    texts: list[str] = []
    _with_texts(value, texts.append)
    return any(PROMPT in text for text in texts)


def with_prompt(value: Any, prompt: str) -> Any:
    """A copy with the prompt in place of each mark. Other braces are left alone.

    Lists, tuples, sets, dicts, dataclasses and pydantic models are copied. Other objects are not.
    """
    return _with_texts(value, lambda text: text.replace(PROMPT, prompt))


def field_names(kind: type) -> list[str] | None:
    """The fields of a dataclass or of a pydantic model. None for any other class."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(kind.model_fields) if hasattr(kind, "model_fields") else None


def _with_texts(value: Any, change: Callable[[str], object], around: tuple[int, ...] = ()) -> Any:
    """`around` identifies the values that hold this one, which may hold them in turn."""

    def copied(item: object) -> Any:
        return _with_texts(item, change, (*around, id(value)))

    if type(value) is str:
        return change(value)
    if id(value) in around:
        return value
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if type(value) in (set, bytearray):
        return value.copy()
    if (names := field_names(type(value))) is None:
        return value
    fresh = copy.copy(value)
    for name in names:
        if hasattr(value, name):
            object.__setattr__(fresh, name, copied(getattr(value, name)))  # It may be frozen.
    return fresh
