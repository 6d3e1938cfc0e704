"""Values that fit a JSON schema which is only quoted in the text of a prompt."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pytest_llmfault._explorer.playing_along.alternatives import one_of
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.markers import has_marker
from pytest_llmfault._model.reply_rules import FREE_TEXT
from pytest_llmfault._wire.schemas import example

_ANY_STAMP = "sim0x00000"
_TYPES = ("object", "array", "string", "integer", "number", "boolean")


def form_that_fits(value: Any) -> Any:
    """None unless the value is a schema, or the properties of one."""
    if not isinstance(value, dict):
        return None
    if not (isinstance(value.get("properties"), dict) or (_is_typed(value) and "items" in value)):
        if not all(map(_is_typed, value.values())):
            return None
        value = {"properties": value}
    with suppress(HarnessError):
        return _with_alternatives(example(value, "the prompt", _ANY_STAMP), list(_enums(value)))
    return None


def _is_typed(schema: Any) -> bool:
    return isinstance(schema, dict) and (schema.get("type") in _TYPES or "anyOf" in schema)


def _enums(schema: Any) -> Iterator[list[Any]]:
    if isinstance(schema, dict):
        if isinstance(schema.get("enum"), list):
            yield schema["enum"]
        schema = list(schema.values())
    if isinstance(schema, list):
        for each in schema:
            yield from _enums(each)


def _with_alternatives(value: Any, enums: list[list[Any]]) -> Any:
    if isinstance(value, dict):
        return {key: _with_alternatives(each, enums) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_alternatives(each, enums) for each in value]
    if isinstance(value, bool):
        return one_of((value, not value))
    if isinstance(value, str) and has_marker(value):
        return FREE_TEXT
    return one_of((value, *next((each for each in enums if value in each), ())))
