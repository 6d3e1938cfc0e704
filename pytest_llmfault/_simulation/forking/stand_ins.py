"""What stands in the parent for a class that only a fork had, or for an object that cannot move.

A stand-in has the name, the fields and the text of the original, and none of its methods.
"""

import collections
import enum
from contextlib import suppress
from functools import cache
from typing import Any

from pytest_llmfault._safety.showing import stored_attributes

_CONTAINERS = (dict, list, tuple, set, frozenset, str, bytes, int, float)


class Opaque:
    def __init__(self, shown: str) -> None:
        self._shown = shown

    def __repr__(self) -> str:
        return self._shown


class _StandIn:
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{type(self).__name__!r} object has no field {name!r}. Under isolate=True a result"
            " keeps its methods only if its class was defined, or imported, before verify() began."
        )


def shown(value: object) -> str:
    if type(value).__repr__ is not object.__repr__:
        with suppress(Exception):
            return repr(value)[:1000]
    return type(value).__name__


def wording(value: object) -> dict[str, str]:
    texts = {"_llmfault_repr": shown(value), "_llmfault_str": shown(value)}
    if type(value).__str__ is not object.__str__:
        with suppress(Exception):
            texts["_llmfault_str"] = str(value)
    return texts


def reduce_opaque(value: object) -> Any:
    return Opaque, (shown(value),)


def reduce_class(cls: type) -> Any:
    name = cls.__module__, cls.__qualname__
    base = next((base for base in _CONTAINERS if issubclass(cls, base)), object)
    if issubclass(cls, enum.Enum):
        values = ((each.name, each.value) for each in cls.__members__.values())
        members = tuple((k, v if type(v) in (str, int) else repr(v)) for k, v in values)
        return _enum, (*name, base, members)
    if issubclass(cls, BaseException):
        bases = tuple(each for each in cls.__bases__ if issubclass(each, BaseException))
        return _class, (*name, bases, ())
    return _class, (*name, (base,), tuple(getattr(cls, "_fields", ())) if base is tuple else ())


def reduce_instance(value: Any) -> Any:
    cls = type(value)
    if isinstance(value, enum.Enum):
        return getattr, (cls, value.name)
    base = next((base for base in _CONTAINERS if issubclass(cls, base)), None)
    content = (str.__str__(value) if base is str else base(value),) if base else ()
    state = stored_attributes(value) | wording(value)
    return _instance, (cls, base, *content), state, None, None, _fill


@cache
def _enum(module: str, name: str, base: type, members: tuple[tuple[str, object], ...]) -> object:
    mixin = None if base is object else base
    return enum.Enum(name.rpartition(".")[2], members, module=module, qualname=name, type=mixin)


@cache
def _class(module: str, name: str, bases: tuple[type, ...], fields: tuple[str, ...]) -> type:
    if fields:
        bases = (collections.namedtuple("Fields", fields),)
    if not issubclass(bases[0], BaseException):
        bases = (_StandIn, *bases)
    body = {
        "__module__": module,
        "__qualname__": name,
        "__repr__": lambda self: self._llmfault_repr,
        "__str__": lambda self: self._llmfault_str,
    }
    return type(name.rpartition(".")[2], bases, body)


def _instance(cls: type, base: Any, *content: object) -> object:
    value = (base or object).__new__(cls, *content)
    if base in (dict, list, set):
        base.__init__(value, *content)
    return value


def _fill(value: object, state: dict[str, object]) -> None:
    vars(value).update(state)
