"""JSON that anyone may have written: a field of the wrong type reads as an absent one."""

import json
from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]

JSON_TYPE = ("content-type", "application/json")

_encode = json.JSONEncoder(separators=(",", ":")).encode


def dump(document: object) -> bytes:
    return _encode(document).encode()


def load(source: bytes | str) -> Any:
    """The value, or None if `source` is not JSON."""
    try:
        return json.loads(source)
    except (ValueError, RecursionError):
        return None


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int:
    return value if isinstance(value, int) else 0


def read_arguments(value: object) -> Json | str:
    """A tool call's arguments as an object, or as their text if they are not one."""
    if not isinstance(value, str):
        return as_object(value)
    parsed = load(value or "{}")
    return parsed if isinstance(parsed, dict) else value


def write_arguments(arguments: Mapping[str, Any] | str) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(dict(arguments))
