"""Shows the application's values without running its code.

A `__repr__` may raise, or run a query, as that of an ORM's row or query set does. Even `isinstance`
wakes a lazy proxy, through `__class__`. So everything here goes by types and by stored attributes.
"""

import datetime
import decimal
import fractions
import inspect
import pathlib
import re
import sys
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from inspect import getattr_static
from types import FunctionType, NoneType, SimpleNamespace
from typing import Any

from pytest_llmfault._safety.objects import (
    MAX_COMPARED_PARTS,
    MAX_OBJECTS,
    MAX_WRITTEN_DEPTH,
    DirectChildren,
    children_of,
    stored_attributes,
)

# Python refuses to print an integer of over 4,300 digits.
_MAX_INT_BITS = 10_000

# The `__repr__` of these types runs no other code, even for a subclass.
_SIMPLE = (
    *(NoneType, bool, int, float, complex, str, bytes, bytearray, range, re.Pattern),
    *(decimal.Decimal, datetime.timedelta),
)
# The `__repr__` of these types may run code of a subclass, so a subclass is shown by its name.
_EXACT = (
    *(datetime.date, datetime.datetime, datetime.time, fractions.Fraction, uuid.UUID),
    *(pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
)
_BRACKETS = {list: "[]", tuple: "()", set: "{}", frozenset: "{}", deque: "[]"}

_Fields = list[tuple[str, object]] | None


def show(value: object) -> str:
    """What `repr` gives for data, dataclasses and models, and `<Name>` for other objects.

    It never raises, and holds no memory address.
    """
    return _Showing(is_for_people=True).show(value, MAX_WRITTEN_DEPTH)


def fingerprint(value: object) -> str:
    """Text that is equal for equal values. Unlike `show`, it looks inside every kind of object."""
    return _Showing(is_for_people=False).show(value, MAX_WRITTEN_DEPTH)


def message_of(error: BaseException) -> str:
    """`str(error)`, which never raises. It runs the exception's own `__str__`, as Python would."""
    try:
        return _message(error)
    except Exception:
        return ""


def _message(error: BaseException) -> str:
    if type(error).__str__ in (BaseException.__str__, KeyError.__str__):
        args = vars(BaseException)["args"].__get__(error)
        if not all(type(each) is str for each in args):
            return show(args[0] if len(args) == 1 else args)
    return str.__str__(str(error))


def has_default_repr(kind: type) -> bool:
    return getattr_static(kind, "__repr__") is object.__repr__


def name_of(kind: type) -> str:
    """The name of a class, whatever its metaclass does."""
    name: str = type.__dict__["__name__"].__get__(kind)
    return name


class _Showing:
    def __init__(self, *, is_for_people: bool) -> None:
        self._is_for_people = is_for_people
        self._room = MAX_OBJECTS if is_for_people else MAX_COMPARED_PARTS
        self._fields_of = _fields if is_for_people else _contents

    def show(self, value: Any, depth: int) -> str:
        self._room -= 1
        if depth < 0 or self._room < 0:
            return "..."
        with suppress(Exception):  # Another thread may be changing a container.
            author = _author_of_repr(type(value)) if self._is_for_people else None
            if author is None:
                return self._show(value, type(value), depth - 1)
            if author == "pytest_llmfault":
                return repr(value)
        return f"<{name_of(type(value))}>"

    def _show(self, value: Any, kind: Any, depth: int) -> str:
        if issubclass(kind, Enum):
            return f"<{name_of(kind)}.{value._name_}: {self.show(value._value_, depth)}>"
        if issubclass(kind, int) and int.bit_length(value) > _MAX_INT_BITS:
            return f"<{name_of(kind)}>"
        if base := _base(kind, _SIMPLE) or next((each for each in _EXACT if each is kind), None):
            return str(base.__repr__(value))
        if issubclass(kind, type) or kind is FunctionType:
            return str(value.__name__ if kind is FunctionType else name_of(value))
        if issubclass(kind, BaseException):
            message = _message(value)
            return f"{name_of(kind)}({message!r})" if message else f"{name_of(kind)}()"
        children = children_of(value)
        if children.shape == "entries":
            pairs = self._some(children.pairs)
            shown = (f"{self.show(key, depth)}: {self.show(item, depth)}" for key, item in pairs)
            return f"{{{', '.join(shown)}}}"
        if (fields := self._fields_of(value, children)) is not None:
            shown = (f"{name}={self.show(item, depth)}" for name, item in self._some(fields))
            return f"{name_of(kind)}({', '.join(shown)})"
        if base := _base(kind, _BRACKETS):
            items = [self.show(item, depth) for _, item in self._some(children.pairs)]
            if base in (set, frozenset):  # Their order differs between runs.
                return f"{{{', '.join(sorted(items))}}}" if items else "set()"
            opening, closing = tuple(_BRACKETS[base])
            if base is tuple and len(items) == 1:
                closing = ",)"
            return f"{opening}{', '.join(items)}{closing}"
        if has_default_repr(kind):
            return object.__repr__(value).rpartition(" at 0x")[0] + ">"
        return f"<{name_of(kind)}>"

    def _some(self, items: Iterable[Any]) -> Iterator[Any]:
        """The items that there is room for, and one more, which is shown as dots."""
        for item in items:
            yield item
            if self._room < 0:
                return


def _author_of_repr(kind: type) -> str | None:
    """The package that wrote a `__repr__` by hand, which may be there to hide a secret.

    None if the `__repr__` is built in or generated, or belongs to an exception or an enum.
    """
    method = getattr_static(kind, "__repr__")
    if type(method) is not FunctionType or issubclass(kind, BaseException | Enum | type):
        return None
    method = inspect.unwrap(method)
    package: str = method.__globals__.get("__name__", "").partition(".")[0]
    is_generated = method.__code__.co_filename.startswith("<") or package == "pydantic"
    return None if is_generated or package in sys.stdlib_module_names else package


def _base(kind: type, bases: Iterable[type]) -> Any:
    return next((base for base in bases if issubclass(kind, base)), None)


def _fields(value: Any, children: DirectChildren) -> _Fields:
    """The fields that a record's `repr` would show. None if the value is no kind of record."""
    kind = type(value)
    if children.shape == "fields" or kind is SimpleNamespace:
        return list(children.pairs)
    declared = getattr_static(kind, "__dataclass_fields__", None)
    declared = declared or getattr_static(kind, "__pydantic_fields__", None)
    declared = declared or {a.name: a for a in getattr_static(kind, "__attrs_attrs__", ())}
    if not declared:
        return None
    stored = stored_attributes(value)
    return [
        (name, stored[name]) for name, field in declared.items() if field.repr and name in stored
    ]


def _contents(value: Any, children: DirectChildren) -> _Fields:
    """The fields by which two values are compared. None for a collection."""
    if (fields := _fields(value, children)) is not None or children.shape == "items":
        return fields
    stored = list(children.pairs)
    public = [(name, item) for name, item in stored if not name.startswith("_")]
    if public or has_default_repr(type(value)):
        return public
    # An object that is written in C, such as an array, shows nothing. It equals only itself.
    return stored or [("id", id(value))]
