"""Rebinding the references to a function that were taken before it was patched."""

import contextlib
import functools
import gc
from collections.abc import Iterator, Mapping
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any

from .real import keeps_real_time


def rebind(originals: tuple[object, ...], replacements: Mapping[int, object]) -> None:
    """Put `replacements[id(original)]` wherever one of `originals` is held.

    That covers from-imports, default arguments, attributes, slots, closures and partials.
    """
    holders = gc.get_referrers(*originals)
    rebuilt: dict[int, object] = {}
    tuples = []
    for holder in holders:
        if type(holder) is not tuple:
            _rebind_in(holder, replacements)
        elif holder is not originals:
            tuples.append(holder)
            rebuilt[id(holder)] = tuple(replacements.get(id(item), item) for item in holder)

    # A tuple cannot change, so its own holders get a new one. A class's namespace must be
    # changed through the class, or the interpreter's attribute caches would go stale.
    namespaces = [
        holder for holder in holders if type(holder) is dict and any(_aliases(holder, replacements))
    ]
    for owner in gc.get_referrers(*tuples, *namespaces):
        if issubclass(type(owner), type):
            for name, replacement in _aliases(vars(owner), replacements):
                with contextlib.suppress(TypeError):  # an extension type
                    type.__setattr__(owner, name, replacement)
        elif type(owner) is FunctionType:
            if id(owner.__defaults__) in rebuilt and not keeps_real_time(owner.__module__):
                owner.__defaults__ = rebuilt[id(owner.__defaults__)]  # type: ignore[assignment]
        elif type(owner) is list and owner is not holders and owner is not tuples:
            _rebind_in(owner, rebuilt)
    for namespace in namespaces:
        if not _is_real_time_module(namespace):
            namespace.update(_aliases(namespace, replacements))


def _is_real_time_module(namespace: dict[Any, Any]) -> bool:
    name = namespace.get("__name__")
    return isinstance(name, str) and keeps_real_time(name)


def _aliases(namespace: Mapping[Any, Any], replacements: Mapping[int, object]) -> Iterator[Any]:
    for key, value in list(namespace.items()):
        if id(value) in replacements:
            yield key, replacements[id(value)]


def _rebind_in(holder: Any, replacements: Mapping[int, object]) -> None:
    # Use only `type` and descriptors, because lazy modules and proxies run code whenever one of
    # their attributes is read.
    kind = type(holder)
    if kind is dict:
        return
    if kind is list:
        for index, replacement in _aliases(dict(enumerate(holder)), replacements):
            holder[index] = replacement
    elif kind is CellType:
        holder.cell_contents = replacements.get(id(holder.cell_contents), holder.cell_contents)
    elif kind is staticmethod:
        holder.__init__(replacements.get(id(holder.__func__), holder.__func__))
    elif kind is functools.partial and id(holder.func) in replacements:
        function = replacements[id(holder.func)]
        holder.__setstate__((function, holder.args, holder.keywords, vars(holder)))
    else:
        _rebind_attributes(holder, replacements)


def _rebind_attributes(holder: object, replacements: Mapping[int, object]) -> None:
    with contextlib.suppress(AttributeError):
        attributes = object.__getattribute__(holder, "__dict__")
        if type(attributes) is dict:
            attributes.update(_aliases(attributes, replacements))
    for cls in type(holder).__mro__:
        for slot in list(vars(cls).values()):
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # empty or read-only
                    if id(value := slot.__get__(holder)) in replacements:
                        slot.__set__(holder, replacements[id(value)])
