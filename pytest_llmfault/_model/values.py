"""Reads the application's values, whatever their type, without running the application's code."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property
from inspect import getattr_static
from types import MemberDescriptorType, ModuleType
from typing import Any, NamedTuple
from uuid import UUID

from pytest_llmfault._safety.objects import (
    COLLECTIONS,
    MAX_DEPTH,
    MAX_OBJECTS,
    children_of,
    stored_attributes,
)
from pytest_llmfault._safety.showing import message_of, name_of, show

_LONGEST_FLAG = 200
# A list of this many floats is taken for an embedding, and known by them.
VECTOR_HEAD = 24
_PLAIN = (str, bytes, int, float, type(None), Enum, type, ModuleType)


class Vector(tuple[float, ...]):
    """The first numbers of an embedding."""


class Member(str):
    """The name of an enum's member."""


class ClassName(NamedTuple):
    """Stands among the leaves for the class of an object."""

    module: str
    name: str
    is_exception: bool


class Leaf(NamedTuple):
    path: str  # the names of the fields that lead to it, with dots and without indexes
    value: object


def http_status(value: Any) -> int | None:
    if issubclass(type(value), (*_PLAIN, *COLLECTIONS, dict)):
        return None
    stored = stored_attributes(value)
    if all(_is_plain_attribute(type(value), name, stored) for name in ("status_code", "headers")):
        with suppress(Exception):
            return value.status_code if isinstance(value.status_code, int) else None
    return None


def _is_plain_attribute(kind: type, name: str, stored: Mapping[str, object]) -> bool:
    """Responses use attributes and properties. An ORM's column is a descriptor that may query."""
    declared = type(getattr_static(kind, name, None))
    if getattr_static(declared, "__get__", None):
        return issubclass(declared, property | cached_property | MemberDescriptorType)
    return name in stored or declared is not type(None)


def body_of(response: Any) -> object:
    # A stream may be unread, JSON may be cut off, and a server's response has only `body`.
    with suppress(Exception):
        if "json" in response.headers.get("content-type", ""):
            if not hasattr(response, "json"):
                return json.loads(response.body)
            return response.json() if callable(response.json) else response.json
    with suppress(Exception):
        return response.text
    with suppress(Exception):
        return {"body": response.body}
    return response  # the application's own result, which happens to have a status and headers


def leaves(value: object, *, classes: bool = False) -> Iterator[Leaf]:
    """The plain values inside `value`, in order. With `classes`, each object's class too."""
    stack: list[tuple[str, Any, int]] = [("", value, 0)]
    seen: dict[int, object] = {}
    objects = 0
    while stack:
        path, item, depth = stack.pop()
        kind = type(item)
        if vectors := _as_vectors(item):  # A list and an array of the same numbers are alike.
            yield from (Leaf(path, vector) for vector in vectors)
            continue
        is_notable = kind.__module__ != "builtins" or issubclass(kind, BaseException)
        if classes and is_notable and not issubclass(kind, Enum):
            named = ClassName(kind.__module__, name_of(kind), issubclass(kind, BaseException))
            yield Leaf(f"{path}:class", named)
        if issubclass(kind, Enum):
            yield Leaf(path, Member(item._name_))
        elif issubclass(kind, bytes):
            yield Leaf(path, bytes.decode(item, errors="replace"))
        elif issubclass(kind, str):
            yield Leaf(path, str.__str__(item))
        elif kind is UUID:  # As text it is known for an id, and as a number it would not be.
            yield Leaf(path, str(item))
        elif item is None or issubclass(kind, int | float):
            yield Leaf(path, _plain_number(item))
        elif depth < MAX_DEPTH and id(item) not in seen and objects < MAX_OBJECTS:
            seen[id(item)] = item
            objects += not issubclass(kind, dict | list | tuple)
            with suppress(Exception):  # a mapping or an exception of its own may raise anything
                for name, child in reversed(_visible_children(item)):
                    stack.append((".".join(filter(None, (path, name))), child, depth + 1))


def _plain_number(item: Any) -> object:
    """A subclass of a number, such as NumPy's, becomes the built-in type."""
    if item is None or type(item) is bool:
        return item
    return int.__int__(item) if issubclass(type(item), int) else float.__float__(item)


def _as_vectors(item: Any) -> list[Vector]:
    """A long list of floats, or each row of an array of floats."""
    if type(item) in (list, tuple):
        head = item[:VECTOR_HEAD]
        is_vector = len(head) == VECTOR_HEAD and all(type(number) is float for number in head)
        return [Vector(head)] if is_vector else []
    if issubclass(type(item), (*_PLAIN, dict)):
        return []
    with suppress(TypeError, ValueError, NotImplementedError, BufferError):
        array = memoryview(item)  # as NumPy's arrays and the standard library's allow
        if array.shape and array.format[-1] in "fd":
            numbers = memoryview(array.tobytes()).cast(array.format[-1])  # type: ignore[call-overload]
            width = array.shape[-1]
            rows = (numbers[start : start + width] for start in range(0, len(numbers), width))
            return [Vector(row[:VECTOR_HEAD]) for row in rows]
    return []


def _visible_children(item: Any) -> list[tuple[str, object]]:
    """What a caller is meant to read of a value, by name."""
    if issubclass(type(item), BaseException):
        return [("error", message_of(item) or name_of(type(item)))]
    shape, pairs = children_of(item)
    if shape != "attributes":
        return [(_name(key), child) for key, child in pairs]
    if issubclass(type(item), Mapping):  # Its entries are somewhere among its attributes.
        return [("", child) for _, child in pairs]
    return [(name, child) for name, child in pairs if not name.startswith("_")]


def _name(key: Any) -> str:
    if issubclass(type(key), str):
        return str.__str__(key)
    return key._name_ or "" if issubclass(type(key), Enum) else show(key)


def flags_in(values: Iterable[object], is_own: Callable[[type], bool]) -> frozenset[Leaf]:
    """The booleans, members and short strings by which an application may tell of trouble.

    `response.text()` returns plain text, while `response` keeps the reason why that text ended.
    Private attributes count, in the classes that are `is_own`. A library's object, such as a
    client, changes in ways that tell the caller nothing.
    """
    # The nearest come first, so that a large store of data does not hide a flag beside it.
    waiting = deque((str(index), value) for index, value in enumerate(values))
    found, seen = set(), set()
    for _ in range(MAX_OBJECTS):
        if not waiting:
            break
        path, value = waiting.popleft()
        kind = type(value)
        if kind is bool or (type(value) is str and 0 < len(value) <= _LONGEST_FLAG):
            found.add(Leaf(path, value))
        elif issubclass(kind, Enum | BaseException):
            found.add(Leaf(path, f"{name_of(kind)} {getattr(value, '_name_', '')}"))
        elif id(value) not in seen and (issubclass(kind, (dict, *COLLECTIONS)) or is_own(kind)):
            seen.add(id(value))
            with suppress(Exception):
                latest = deque(children_of(value).pairs, maxlen=MAX_OBJECTS)
                for key, child in latest:
                    waiting.append((f"{path}.{key if type(key) is str else ''}", child))
    return frozenset(found)


def copy_of(item: Any, depth: int, made: dict[int, Any]) -> Any:
    """Copies what `leaves` would read. `deepcopy` would run the object's code, and copy clients."""
    kind = type(item)
    if issubclass(kind, _PLAIN) or depth >= MAX_DEPTH or len(made) >= MAX_OBJECTS:
        return item
    if id(item) in made:
        return made[id(item)]
    made[id(item)] = item
    with suppress(Exception):  # a class that is written in C has no empty instance to fill
        pairs = children_of(item).pairs
        if issubclass(kind, dict):
            made[id(item)] = {key: copy_of(child, depth + 1, made) for key, child in pairs}
        elif kind in COLLECTIONS:
            copies = (copy_of(child, depth + 1, made) for _, child in pairs)
            made[id(item)] = kind(item if _as_vectors(item) else copies)
        elif not hasattr(kind, "__del__"):  # a copy's finalizer would close what they share
            twin, namespaces = object.__new__(kind), list(map(vars, type.mro(kind)))
            for name, child in pairs:
                kept = child if name.startswith("_") else copy_of(child, depth + 1, made)
                if _is_slot(name, namespaces):
                    object.__setattr__(twin, name, kept)
                else:
                    object.__getattribute__(twin, "__dict__")[name] = kept
            made[id(item)] = twin
    return made[id(item)]


def _is_slot(name: str, namespaces: Iterable[Mapping[str, object]]) -> bool:
    """`getattr_static` tells the same, but would be most of what a copy costs."""
    for namespace in namespaces:
        if name in namespace:
            return type(namespace[name]) is MemberDescriptorType
    return False
