"""Tells whether the objects that the application's modules hold have changed.

A function has no factory that would reset its cache, its breaker or its history. So its scenarios
may share a process only for as long as they leave all of that exactly as it was.
"""

import abc
import asyncio
import contextvars
import functools
import gc
import io
import logging
import operator
import os
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from pytest_llmfault._model.owners import Owners

_MOST_OBJECTS = 20_000  # Looking at more would take longer than a fork.
_VALUES = frozenset({str, bytes, int, float, bool, type(None)})
# These change as they are used, in ways that no call depends on.
_INERT: tuple[type, ...] = (
    ModuleType,
    CodeType,
    logging.Logger,
    asyncio.Runner,
    type(vars(abc.ABC)["_abc_impl"]),
)
_INERT_OWNERS = ("sdk", "ours")
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedReader)  # A workspace restores these.
# Python cannot see how far an iterator has got, or what a database holds.
_OPAQUE = (Iterator, sqlite3.Connection)
_SHOWN_BY_REPR = (type(threading.Lock()), bytearray)

_PartsOf = Callable[[Any], Sequence[object]]


class ModuleState:
    """The state as it is when this is created. `roots` adds objects that no module may hold."""

    def __init__(self, owners: Owners, roots: Iterable[object]) -> None:
        self._owners = owners
        self._ways: dict[type, _PartsOf] = {}
        self._environment = dict(os.environ)
        self._module_count = len(sys.modules)
        self._modules = self._users_modules()
        self._parts: dict[int, tuple[object, _PartsOf, Sequence[object]]] = {}
        for module in self._modules:
            self._parts[id(module)] = module, _attributes, _attributes(module)
        self._is_known = self._read([*roots, *(p for *_, ps in self._parts.values() for p in ps)])

    def may_have_changed(self) -> bool:
        if not self._is_known or self._environment != dict(os.environ):
            return True
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            if self._modules != self._users_modules():
                return True
        return not all(_are_same(parts, way(whole)) for whole, way, parts in self._parts.values())

    def _users_modules(self) -> list[ModuleType]:
        return [module for module in list(sys.modules.values()) if self._is_the_users(module)]

    def _is_the_users(self, module: object) -> bool:
        return self._owners.of(_file_of(module)).is_the_users

    def _read(self, waiting: list[object]) -> bool:
        """Notes the parts of all that can be reached. False if some state cannot be followed."""
        while waiting:
            whole = waiting.pop()
            kind = type(whole)
            if kind in _VALUES or id(whole) in self._parts:
                continue
            is_opaque = issubclass(kind, _OPAQUE) and not issubclass(kind, _FILES)
            if is_opaque or len(self._parts) == _MOST_OBJECTS:
                return False
            if kind not in self._ways:
                self._ways[kind] = self._way_into(kind)
            parts = self._ways[kind](whole)
            if self._ways[kind] is not _nothing:
                self._parts[id(whole)] = whole, self._ways[kind], parts
                waiting += parts
        return True

    def _way_into(self, kind: type) -> _PartsOf:
        role = self._owners.of(_file_of(sys.modules.get(kind.__module__))).role
        if issubclass(kind, type):
            return self._parts_of_class
        if issubclass(kind, (*_INERT, *_FILES)) or role in _INERT_OWNERS:
            return _nothing
        if issubclass(kind, _SHOWN_BY_REPR):
            return lambda whole: [repr(whole)]
        if issubclass(kind, dict):  # The collector leaves out keys that are strings.
            return lambda whole: [*dict.keys(whole), *gc.get_referents(whole)]
        if role == "library" and (computed := _cached_properties(kind)):
            return lambda whole: [v for name, v in vars(whole).items() if name not in computed]
        special: dict[type, _PartsOf] = {
            FunctionType: self._parts_of_function,
            type(functools.cache(len)): self._parts_of_cache,
            BuiltinFunctionType: lambda method: [method.__self__],
            contextvars.ContextVar: lambda variable: [variable.get(None)],
        }
        return special.get(kind, gc.get_referents)

    def _parts_of_class(self, kind: type) -> Sequence[object]:
        return _attributes(kind) if self._is_the_users(sys.modules.get(kind.__module__)) else ()

    def _parts_of_cache(self, cached: Any) -> Sequence[object]:
        """Python's own modules, such as `typing`, cache only what they could work out again."""
        is_pythons = str(cached.__module__).partition(".")[0] in sys.stdlib_module_names
        return () if is_pythons else gc.get_referents(cached)

    def _parts_of_function(self, function: FunctionType) -> Sequence[object]:
        parts = [function.__closure__, function.__defaults__, function.__kwdefaults__]
        # On a library's wrapper the attributes only report, as tenacity's `statistics` do.
        if self._owners.of(function.__code__.co_filename).is_the_users:
            parts.append(vars(function))
        return parts


def _cached_properties(kind: type) -> set[str]:
    """A library works these out from the object's other attributes, when they are first used."""
    attributes = (pair for base in kind.__mro__ for pair in vars(base).items())
    return {name for name, value in attributes if type(value) is functools.cached_property}


def _nothing(whole: object) -> Sequence[object]:
    return ()


def _file_of(module: object) -> str:
    return (vars(module).get("__file__") or "") if issubclass(type(module), ModuleType) else ""


def _attributes(owner: ModuleType | type) -> Sequence[object]:
    """Python and libraries keep their own caches under names with double underscores."""
    return [
        value
        for name, value in vars(owner).items()
        if not (name.startswith("__") and name.endswith("__")) or type(value) is FunctionType
    ]


def _are_same(before: Sequence[object], now: Sequence[object]) -> bool:
    if len(before) != len(now):
        return False
    return all(map(operator.is_, before, now)) or all(
        one is other or (type(one) is type(other) and type(one) in _VALUES and one == other)
        for one, other in zip(before, now, strict=True)
    )
