"""`{prompt}`, which marks the text that may vary in a subject's input."""

from collections.abc import Callable
from typing import Any

PROMPT = "{prompt}"


def has_prompt(value: object) -> bool:
    """Whether the mark is in this text, or in any text within its lists, tuples and dicts."""
    texts: list[str] = []
    _with_texts(value, texts.append)
    return any(PROMPT in text for text in texts)


def with_prompt(value: Any, prompt: str) -> Any:
    """A copy with the prompt in place of each mark. Other braces are left alone."""
    return _with_texts(value, lambda text: text.replace(PROMPT, prompt))


def _with_texts(value: Any, change: Callable[[str], object]) -> Any:
    if type(value) is str:
        return change(value)
    if type(value) is dict:
        return {key: _with_texts(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_texts(item, change) for item in value)
    return value
