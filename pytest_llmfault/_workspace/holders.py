"""Finds the open files and SQLite connections that long-lived objects hold."""

import gc
import io
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import FrameType, ModuleType, TracebackType
from typing import Any, NamedTuple

from pytest_llmfault._workspace.callers import PACKAGE

FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_identity = object.__hash__  # Unlike `id`, it raises no audit event, and so is much quicker.
_TEST_TOOLS = (PACKAGE, "_pytest", "pytest", "pluggy", "xdist", "hypothesis", "coverage")


class SearchResult(NamedTuple):
    handles: Sequence[Any] = ()
    owners: Sequence[object] = ()  # the objects that refer to them, as a log's handler does

    def current_files(self) -> list[Any]:
        """The files that the same owners hold now. This is far quicker than a new search."""
        return [held for held in gc.get_referents(*self.owners) if type(held) in FILE_TYPES]


def held_by_anyone(roots: Iterable[object]) -> SearchResult:
    """The handles that a module or one of `roots` holds, except through our own objects."""
    return _search([sys.modules, *roots], avoided_packages=[PACKAGE])


def held_by_the_application() -> SearchResult:
    """The handles that a module holds, apart from the tests' modules and the test tools."""
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    # It is not enough to avoid a module, since each of its functions leads to its globals.
    test_globals = [vars(module) for module in modules if _belongs_to_the_tests(module)]
    return _search(modules, _TEST_TOOLS, test_globals)


def _belongs_to_the_tests(module: ModuleType) -> bool:
    """pytest imports test modules and conftest.py with a loader of its own."""
    package = str(vars(module).get("__name__")).partition(".")[0]
    loader = type(vars(module).get("__loader__"))
    return package in ("__main__", *_TEST_TOOLS) or _package_of(loader) in _TEST_TOOLS


def _package_of(cls: type) -> str:
    return str(getattr(cls, "__module__", "")).partition(".")[0]


def _search(
    roots: list[Any], avoided_packages: Sequence[str], avoided: Iterable[object] = ()
) -> SearchResult:
    """Finds the handles that can be reached from `roots`, by a breadth-first search.

    Frames and tracebacks are never followed: they keep alive an application that nobody can call.
    """
    sqlite = sys.modules.get("sqlite3")
    wanted = (*FILE_TYPES, sqlite.Connection) if sqlite else FILE_TYPES
    handles, owners, seen = list[Any](), list[object](), set(map(_identity, avoided))
    parents, children = list[object](), roots
    while children:
        # Strings and numbers are most of the objects, and the collector does not track them.
        tracked = list(filter(gc.is_tracked, children))
        unique = dict(zip(map(_identity, tracked), tracked, strict=True))
        fresh = [unique[key] for key in unique.keys() - seen]
        seen.update(unique)
        by_type = defaultdict[int, list[object]](list)
        for obj in fresh:
            by_type[_identity(type(obj))].append(obj)
        found, onward = list[object](), list[object]()
        for group in by_type.values():
            cls = type(group[0])
            if issubclass(cls, wanted):
                found += group
            elif cls not in (FrameType, TracebackType) and _package_of(cls) not in avoided_packages:
                onward += group
        handles += found
        owners += _owners_among(parents, set(map(_identity, found)))
        parents, children = onward, gc.get_referents(*onward)
    return SearchResult(handles, owners)


def _owners_among(parents: list[object], handles: set[int]) -> list[object]:
    """The parents that refer to one of the handles.

    This bisects, because few parents are owners, and one `get_referents` call checks many at once.
    """
    if not handles or handles.isdisjoint(map(_identity, gc.get_referents(*parents))):
        return []
    if (half := len(parents) // 2) == 0:
        return parents
    return _owners_among(parents[:half], handles) + _owners_among(parents[half:], handles)
