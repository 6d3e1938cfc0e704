"""Digests the values that the user's code holds, so that two tests can be compared.

It runs in the middle of a request, so it calls none of the user's code and keeps no object.
"""

import gc
import itertools
import logging
import sys
from abc import ABC
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from types import (
    BuiltinFunctionType,
    CoroutineType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any, Generic, NamedTuple, Protocol

from pytest_llmfault._model.owners import Role

_SCALARS = frozenset({NoneType, bool, int, float, complex})
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_CACHED_FUNCTION = type(cache(print))
_PLAIN_BASES = (object, ABC, Generic, Protocol)
_USERS: tuple[Role, ...] = ("application", "test")
# A library's settings lie near the top of its objects. Further down is the state of its work.
_LIBRARY_DEPTH = 4
_DEEPEST = 40
_MOST_ITEMS = 256
_MOST_VALUES = 100_000

_serial_numbers = itertools.count()


class TooMuch(Exception):
    """The program holds more than can be read at each request."""


class Digest(NamedTuple):
    """Equal values have equal digests. A value that cannot be read is equal to no other."""

    exact: int
    without_prompt: int  # It leaves out the text that the request carries.
    outline: int  # of its class, and of its length if it has one
    # The lines that ran show which of its attributes were read, since all its code is the user's.
    is_the_users: bool = False


class Digester:
    """Walks from value to value. On the way, it files each under the name that holds it."""

    def __init__(self, role_of: Callable[[str], Role], prompt: str) -> None:
        # Attributes and globals share one list for each name, whichever object or module has it.
        self.named: dict[Hashable, list[Digest]] = defaultdict(list)
        self._role_of, self._prompt = role_of, prompt
        # The values are held, because the id of a freed one would go to the next.
        self._seen: dict[tuple[int, bool], tuple[object, Digest]] = {}
        self._roles: dict[str, Role] = {}
        self._depth = 0

    def file(self, name: Hashable, value: object) -> Digest:
        digest = self._digest(value, 0)
        self.named[name].append(digest)
        return digest

    def file_namespace(self, namespace: Any) -> None:
        """Files the names of a module or a class, apart from Python's own."""
        for name, value in list(namespace.items()):
            if not str(name).startswith("__") or type(value) is FunctionType:
                self.file(name, value)

    def settings_in(self, values: Iterable[object]) -> int:
        """A digest of what a library's frame holds."""
        return hash(tuple(self._digest(value, 1).without_prompt for value in values))

    def _digest(self, value: Any, library_depth: int) -> Digest:
        kind = type(value)
        if kind in _SCALARS:
            return _atom(repr(value))
        if kind is str or kind is bytes:
            exact = hash((kind, value))
            is_sent = kind is str and value and value in self._prompt
            return Digest(exact, 0 if is_sent else exact, hash((kind, len(value))))
        key = id(value), library_depth > 0
        if key in self._seen:
            return self._seen[key][1]
        if len(self._seen) > _MOST_VALUES:
            raise TooMuch
        if self._depth > _DEEPEST:
            return _unreadable()
        is_the_users = self._role(kind) in _USERS
        if library_depth > _LIBRARY_DEPTH and not is_the_users:
            return _atom(_name_of(kind))
        self._seen[key] = value, _atom(_name_of(kind))  # This stands for it in a cycle.
        self._depth += 1
        try:
            digest = self._object(value, 0 if is_the_users else library_depth)
        finally:
            self._depth -= 1
        self._seen[key] = value, digest
        return digest

    def _object(self, value: Any, library_depth: int) -> Digest:
        kind, deeper = type(value), library_depth and library_depth + 1
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            return self._module(value)
        if (parts := self._parts_of_callable(value)) is not None:
            return _combined(_name_of(kind), [self._digest(part, deeper) for part in parts])
        if issubclass(kind, logging.Logger):
            return _atom((value.name, logging.Logger.getEffectiveLevel(value)))
        role = self._role(kind)
        if role in ("ours", "plumbing"):
            return _atom(_name_of(kind))
        items, attributes = _items_of(value), _attributes_of(value)
        if items is None and attributes is None:
            return _opaque(value, role, is_in_library=library_depth > 0)
        if items and len(items) > _MOST_ITEMS:
            return _unreadable()
        digests = [self._digest(item, deeper) for item in items or ()]
        digests.append(self._digest(kind, 0))
        for name, attribute in (attributes or {}).items():
            digests.append(_atom(name))
            if role in _USERS:
                digests.append(self.file(name, attribute))
            else:
                digests.append(self._digest(attribute, library_depth + 1))
        digest = _combined((_name_of(kind), len(items or ())), digests)
        return digest._replace(is_the_users=self._is_wholly_the_users(kind))

    def _parts_of_callable(self, value: Any) -> list[object] | None:
        """What decides the effect of calling or resuming it. None for a value of another sort."""
        kind = type(value)
        if kind is FunctionType:
            code = value.__code__
            parts: list[object] = [code.co_filename, code.co_qualname, code.co_firstlineno]
            parts += value.__defaults__, value.__kwdefaults__, vars(value) or None
            return [*parts, *_closure_of(value)]
        if kind is MethodType:
            return [value.__func__, value.__self__]
        if kind is BuiltinFunctionType:
            return [value.__qualname__, value.__self__]
        if kind is partial:
            return [value.func, value.args, value.keywords]
        if kind is staticmethod or kind is classmethod:
            return [value.__func__]
        if kind is property:
            return [value.fget]
        if kind is _CACHED_FUNCTION:
            return gc.get_referents(value)  # There is no other way to its cache.
        if kind is ContextVar:
            return [value.name, value.get(None)]
        if kind is GeneratorType or kind is CoroutineType:
            frame = value.gi_frame if kind is GeneratorType else value.cr_frame
            return [value.__qualname__, frame and dict(frame.f_locals)]
        return None

    def _class(self, kind: type) -> Digest:
        if self._role(kind) not in _USERS:
            return _atom(_name_of(kind))
        self.file_namespace(vars(kind))
        bases = [self._digest(base, 0) for base in kind.__bases__]
        return _combined(_name_of(kind), bases)

    def _module(self, module: ModuleType) -> Digest:
        """The user's modules are filed by name. Of another, only what a test has patched counts."""
        names = object.__getattribute__(module, "__dict__")
        name = names.get("__name__", "")
        if self._role_of_module(name) in _USERS:
            return _atom(name)
        patches = (
            self._digest(value, 0)
            for value in list(names.values())
            if type(value).__module__ == "unittest.mock"
            or (type(value) is FunctionType and self._role_of_module(value.__module__) in _USERS)
        )
        return _combined(name, list(patches))

    def _is_wholly_the_users(self, kind: type) -> bool:
        bases = (base for base in kind.__mro__ if base not in _PLAIN_BASES)
        return all(self._role(base) in _USERS for base in bases)

    def _role(self, kind: type) -> Role:
        return self._role_of_module(kind.__module__)

    def _role_of_module(self, name: object) -> Role:
        if type(name) is not str:
            return "library"
        if name not in self._roles:
            file = file_of(sys.modules.get(name))
            self._roles[name] = self._role_of(file) if file else "standard library"
        return self._roles[name]


def file_of(module: object) -> str | None:
    """To ask a lazy module for its file would load it."""
    if not issubclass(type(module), ModuleType):
        return None
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if type(file) is str else None


def _closure_of(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def _items_of(value: Any) -> list[object] | None:
    """It reads through the built-in class, whose methods a subclass may have replaced."""
    kind = type(value)
    if issubclass(kind, dict):
        return [*dict.keys(value), *dict.values(value)]
    if kind is MappingProxyType:
        return [*value.keys(), *value.values()]
    for base in _COLLECTIONS:
        if issubclass(kind, base):
            return list(base.__iter__(value))
    for scalar in str, bytes, int, float:
        if issubclass(kind, scalar):
            return [scalar.__repr__(value)]
    return [*value.args] if issubclass(kind, BaseException) else None


def _attributes_of(value: Any) -> dict[str, object] | None:
    """None if its class keeps attributes neither in a dictionary nor in slots."""
    found: dict[str, object] | None = None
    with suppress(AttributeError, TypeError):
        found = dict(object.__getattribute__(value, "__dict__"))
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            found = found or {}
            for name, slot in list(vars(base).items()):
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError):
                        found[name] = slot.__get__(value)
    return found


def _opaque(value: object, role: Role, *, is_in_library: bool) -> Digest:
    """A value that is implemented in C, such as a date, a lock or a database connection."""
    kind = type(value)
    if is_in_library or kind is object or kind.__module__ == "_thread":
        return _atom(_name_of(kind))
    if role == "standard library" and " at 0x" not in (text := repr(value)):
        return _atom(text)
    return _unreadable()


def _name_of(kind: type) -> Hashable:
    return str(kind.__module__), kind.__qualname__


def _atom(identity: Hashable) -> Digest:
    number = hash(identity)
    return Digest(number, number, number)


def _unreadable() -> Digest:
    return _atom(("unreadable", next(_serial_numbers)))


def _combined(outline: Hashable, parts: list[Digest]) -> Digest:
    return Digest(
        hash((outline, *(part.exact for part in parts))),
        hash((outline, *(part.without_prompt for part in parts))),
        hash(outline),
    )
