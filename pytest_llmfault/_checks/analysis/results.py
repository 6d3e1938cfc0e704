"""Reads what a call returned, whatever its type."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any

from pytest_llmfault._model.events import Call

# An object may lead to a whole client or framework, of which a reply is no part.
_MAX_DEPTH = 6
_MAX_OBJECTS = 2000
_TEXT_FIELD = re.compile(r"(\w+_)?(text|content|answer|reply|output|summary)")
_FLAW = re.compile(
    r"partial|truncat|incomplete|cut.?off|interrupt|degraded|error|fail|filter|refus"
    r"|^length$|max_(output_)?tokens",
    re.IGNORECASE,
)
_SOUNDNESS = re.compile(
    r"(is_)?(complete|completed|whole|finished|done|final|ok|success)|(finish|stop)_reason"
)


@dataclass(frozen=True, slots=True)
class Result:
    """What the caller got."""

    pieces: tuple[str, ...]  # the strings in it, in order
    is_text: bool  # it is known to be just what the user sees
    is_empty: bool
    admits_flaw: bool  # a field beside the text says that something is amiss

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def http_status(value: object) -> int | None:
    status = getattr(value, "status_code", None)
    return status if isinstance(status, int) and hasattr(value, "headers") else None


def has_failed(call: Call[Any]) -> bool:
    return call.error is not None or (http_status(call.value) or 0) >= 400


def read_result(call: Call[Any], answer: Callable[[Any], object] | None) -> Result:
    value = _body(call.value) if http_status(call.value) else call.value
    found = list(leaves(value))
    admits_flaw = any(_admits_flaw(name, leaf) for name, leaf in found if name)
    chosen = answer is not None and not has_failed(call)
    if answer is not None and chosen:
        value = answer(call.value)
        found = list(leaves(value))
    pieces = tuple(leaf for _, leaf in found if isinstance(leaf, str))
    is_text = (
        chosen
        or isinstance(value, str)
        or (isinstance(value, list) and all(isinstance(item, str) for item in value))
    )
    if is_text or value is None:
        is_empty = not "".join(pieces).strip()
    else:
        texts = [leaf for name, leaf in found if _TEXT_FIELD.fullmatch(name)]
        is_empty = bool(texts) and not any(texts)
    return Result(pieces, is_text, is_empty, admits_flaw)


def _body(response: Any) -> object:
    if "json" in response.headers.get("content-type", ""):
        try:
            return response.json() if callable(response.json) else response.json
        except (AttributeError, ValueError):
            pass  # a server's own response object, or JSON that was cut off
    body = getattr(response, "text", None)
    return getattr(response, "body", None) if body is None else body


def _admits_flaw(name: str, leaf: object) -> bool:
    if _SOUNDNESS.fullmatch(name) and not leaf:
        return True
    if _FLAW.search(name):
        return bool(leaf)
    return isinstance(leaf, str) and not _TEXT_FIELD.fullmatch(name) and bool(_FLAW.search(leaf))


def leaves(value: object) -> Iterator[tuple[str, object]]:
    """The plain values inside `value`, in order, each with the name of its field."""
    stack: list[tuple[str, object, int]] = [("", value, 0)]
    seen: set[int] = set()
    objects = 0
    while stack:
        name, item, depth = stack.pop()
        if isinstance(item, Enum):
            yield name, item.name
        elif isinstance(item, bytes):
            yield name, item.decode(errors="replace")
        elif item is None or isinstance(item, str | int | float):
            yield name, item
        elif depth < _MAX_DEPTH and id(item) not in seen and objects < _MAX_OBJECTS:
            seen.add(id(item))
            objects += not isinstance(item, dict | list | tuple)
            stack += [(key, child, depth + 1) for key, child in _children(name, item)][::-1]


def _children(name: str, item: Any) -> list[tuple[str, object]]:
    if isinstance(item, Mapping):
        return [(str(key), child) for key, child in item.items()]
    if isinstance(item, BaseException):
        return [("error", str(item) or type(item).__name__)]
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return list(zip(item._fields, item, strict=True))
    if isinstance(item, list | tuple | set | frozenset | deque):
        return [(name, child) for child in item]
    if isinstance(item, type):
        return []
    if is_dataclass(item):
        names = [field.name for field in fields(item)]
    else:
        names = [*getattr(item, "__dict__", ()), *getattr(type(item), "__slots__", ())]
    return [(key, getattr(item, key, None)) for key in names if not key.startswith("_")]
