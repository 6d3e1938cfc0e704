"""Changed copies of frozen data, where `dataclasses.replace` is too slow.

An attempt has thirty fields, and is written anew at each stage of its request. `replace` checks
each field and then calls `__init__`, which took a fifth of all that a simulated request costs.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class _Slots(NamedTuple):
    get_all: Callable[[Any], tuple[Any, ...]]
    setters: dict[str, Callable[[Any, Any], None]]  # by name, in the same order


def with_changes(original: T, changes: Mapping[str, Any]) -> T:
    """`original` is of a dataclass with slots, several fields and no `__post_init__`."""
    kind: Any = type(original)
    get_all, setters = _slots_of(kind)
    copy: T = object.__new__(kind)
    for set_field, value in zip(setters.values(), get_all(original), strict=True):
        set_field(copy, value)
    for name, value in changes.items():
        setters[name](copy, value)
    return copy


@cache
def _slots_of(kind: Any) -> _Slots:
    names = [field.name for field in fields(kind)]
    return _Slots(attrgetter(*names), {name: getattr(kind, name).__set__ for name in names})
