"""Brings a fork's changes to the provider back to the process that made the fork."""

import io
import itertools
import pickle
import random
from collections import deque
from collections.abc import Iterable
from typing import Any

from pytest_llmfault._safety.objects import stored_attributes

_PACKAGE = __name__.partition(".")[0]
# Objects of these packages hold a run's state: its history, its faults, its replies and its limits.
_WITH_STATE = tuple(
    f"{_PACKAGE}.{name}" for name in ("_provider", "_wire", "_cassette", "_audit.keys")
)
_COPIED = (str, bytes, int, float, type(None), itertools.count, random.Random)
_COLLECTIONS = (list, set, deque)

# Objects beside the provider that take note of what the application does.
kept_for_the_process: list[object] = []


class SharedState:
    """The objects that can be reached from some roots, noted just before a fork is made.

    Both processes then know each object by the same id. So the fork can send the contents of those
    that may have changed, and need only name the others, such as locks and the user's functions.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._known: dict[int, object] = {}
        self._changeable: list[Any] = []
        waiting = list(roots)
        while waiting:
            item = waiting.pop()
            if isinstance(item, _COPIED) or id(item) in self._known:
                continue
            self._known[id(item)] = item
            if (contents := _contents_of(item)) is not None:
                self._changeable.append(item)
                waiting += contents
                if isinstance(contents, dict):
                    waiting += contents.values()

    def dump(self) -> bytes:
        """Call this in the fork."""
        known = self._known

        class Pickler(pickle.Pickler):
            def persistent_id(self, item: object) -> int | None:
                return id(item) if id(item) in known else None

            def reducer_override(self, item: object) -> Any:
                if type(item) is itertools.count:  # From Python 3.14 it cannot be pickled.
                    return itertools.count, (next(item),)
                return NotImplemented

        file = io.BytesIO()
        Pickler(file, pickle.HIGHEST_PROTOCOL).dump(list(map(_contents_of, self._changeable)))
        return file.getvalue()

    def load(self, dumped: bytes) -> None:
        """Call this in the parent. It changes each object in place."""
        known = self._known

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, identity: int) -> object:
                return known[identity]

        all_contents = Unpickler(io.BytesIO(dumped)).load()
        for item, contents in zip(self._changeable, all_contents, strict=True):
            _replace_contents(item, contents)


def _contents_of(item: Any) -> list[object] | dict[object, object] | None:
    """None for an object that cannot change, or whose changes stay in the fork."""
    kind = type(item)
    if issubclass(kind, dict):
        return dict(item)
    if issubclass(kind, _COLLECTIONS):
        return list(item)
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    if is_frozen or issubclass(kind, tuple) or not kind.__module__.startswith(_WITH_STATE):
        return None
    return dict(stored_attributes(item).items())


def _replace_contents(item: Any, contents: Any) -> None:
    if isinstance(item, dict | set):
        item.clear()
        item.update(contents)
    elif isinstance(item, list | deque):
        item.clear()
        item.extend(contents)
    else:
        for name, value in contents.items():
            setattr(item, name, value)
