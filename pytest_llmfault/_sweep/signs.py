"""Finds the flags by which an application may tell of trouble, outside the result itself.

`response.text()` returns plain text, while `response` keeps the reason why that text ended.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

from pytest_llmfault._model.values import Leaf
from pytest_llmfault._safety.showing import stored_attributes
from pytest_llmfault._sweep.stacks import OwnCode

_MOST_VALUES = 3000
_LONGEST_FLAG = 200


def signs_in(values: Iterable[object], own: OwnCode) -> frozenset[Leaf]:
    """The booleans, members and short strings in the application's objects, private ones too."""
    waiting = deque((str(index), value) for index, value in enumerate(values))
    found, seen = set(), set()
    for _ in range(_MOST_VALUES):
        if not waiting:
            break
        path, value = waiting.popleft()
        kind = type(value)
        if kind is bool or (type(value) is str and 0 < len(value) <= _LONGEST_FLAG):
            found.add(Leaf(path, value))
        elif issubclass(kind, Enum | BaseException):
            found.add(Leaf(path, f"{kind.__name__} {getattr(value, '_name_', '')}"))
        elif id(value) not in seen:
            seen.add(id(value))
            waiting += ((f"{path}.{name}", child) for name, child in _children(value, own))
    return frozenset(found)


def _children(value: Any, own: OwnCode) -> Iterator[tuple[str, object]]:
    kind = type(value)
    if issubclass(kind, dict):
        yield from ((key if type(key) is str else "", item) for key, item in [*dict.items(value)])
    elif kind in (list, tuple):
        yield from (("", item) for item in value[-_MOST_VALUES:])
    elif not issubclass(kind, type):
        # A library's object, such as a client, changes in ways that tell the caller nothing.
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        if file and own.is_application(file):
            yield from stored_attributes(value).items()
