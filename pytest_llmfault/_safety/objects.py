"""Looks inside the application's objects without running its code.

Whatever reads, copies, compares or shows a value finds its parts here, within these limits.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from inspect import getattr_static
from itertools import islice
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, Literal, NamedTuple

# These keep a reader out of a client or a framework that a value refers to, and end a value that
# contains itself.
MAX_DEPTH = 6
MAX_OBJECTS = 2000
# Two values may differ anywhere, so the text that is written of a value goes further. Each number
# and each string counts as a part.
MAX_WRITTEN_DEPTH = 8
MAX_COMPARED_PARTS = 50_000
COLLECTIONS = (list, tuple, set, frozenset, deque)


class DirectChildren(NamedTuple):
    """What a value holds directly."""

    # "entries" are a mapping's, by key. "items" are a collection's, and have "" for a name.
    # "fields" are a named tuple's. "attributes" are any other object's, private ones included.
    shape: Literal["entries", "items", "fields", "attributes"]
    pairs: Iterable[tuple[Any, Any]]


def children_of(value: Any) -> DirectChildren:
    """This may raise anything, as when another thread is changing a container."""
    kind = type(value)
    if issubclass(kind, dict):
        return DirectChildren("entries", dict.items(value))
    if issubclass(kind, tuple) and (names := getattr_static(kind, "_fields", None)):
        return DirectChildren("fields", zip(names, tuple.__iter__(value), strict=True))
    for base in COLLECTIONS:
        if issubclass(kind, base):
            return DirectChildren("items", (("", item) for item in base.__iter__(value)))
    if issubclass(kind, type | ModuleType):
        return DirectChildren("attributes", ())
    # A mapping that is written in Python may fetch its items, so it is read as an object.
    if issubclass(kind, Mapping) and type(getattr_static(kind, "__getitem__")) is not FunctionType:
        return DirectChildren("entries", islice(value.items(), MAX_OBJECTS))
    return DirectChildren("attributes", stored_attributes(value).items())


def stored_attributes(value: object) -> dict[str, object]:
    """The attributes that an object holds already. A property might fetch others."""
    stored: dict[str, object] = {}
    bases = type.mro(type(value))
    # A lazy proxy may define `__dict__` as a property.
    if not any(type(vars(base).get("__dict__")) is property for base in bases):
        with suppress(AttributeError):  # The object has only slots.
            stored |= object.__getattribute__(value, "__dict__")
    for base in bases:
        if "__slots__" not in vars(base):
            continue
        for name, slot in vars(base).items():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):  # The slot is empty.
                    stored[name] = slot.__get__(value)
    return stored
