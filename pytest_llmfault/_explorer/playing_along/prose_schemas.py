"""Values that fit a JSON schema which is only quoted in the text of a prompt."""

import json
from contextlib import suppress
from itertools import islice
from typing import Any

from pytest_llmfault._explorer.playing_along.alternatives import one_of
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.markers import without_markers
from pytest_llmfault._model.reply_rules import FREE_TEXT
from pytest_llmfault._wire.schemas import Choices, example

_MOST_ALTERNATIVES = 8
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
        plainest = _fitting(value, choices := Choices())
        picks = (
            (*[0] * index, pick)
            for index in sorted(choices.named)
            for pick in range(1, choices.options[index])
        )
        others = (_fitting(value, Choices(each)) for each in islice(picks, _MOST_ALTERNATIVES))
        return one_of((plainest, *others))
    return None


def _is_typed(schema: Any) -> bool:
    return isinstance(schema, dict) and (schema.get("type") in _TYPES or "anyOf" in schema)


def _fitting(schema: dict[str, Any], choices: Choices) -> Any:
    value = example(schema, "the prompt", _ANY_STAMP, choices)
    return json.loads(without_markers(json.dumps(value), FREE_TEXT))
