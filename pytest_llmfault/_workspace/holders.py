"""Finds the open files and SQLite connections that long-lived objects hold."""

import gc
import io
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, ModuleType, TracebackType
from typing import Any, NamedTuple

from pytest_llmfault._workspace.callers import PACKAGE

FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_TEST_TOOLS = (PACKAGE, "_pytest", "pytest", "pluggy", "xdist", "hypothesis", "coverage")


class Found(NamedTuple):
    handles: Sequence[Any] = ()
    owners: Sequence[object] = ()  # the objects that refer to them, as a log's handler does

    def current_files(self) -> list[Any]:
        """What the same owners hold by now. That is far quicker to find than a search is."""
        return [each for each in gc.get_referents(*self.owners) if type(each) in FILE_TYPES]


def held_by_anyone(roots: Iterable[object]) -> Found:
    """The handles that a module or one of `roots` holds, unless only through our histories."""
    return _search([sys.modules, *roots], lambda each: _package_of(type(each)) == PACKAGE)


def held_by_the_application() -> Found:
    """The handles that a module holds, apart from the tests' modules and the test tools."""

    def is_the_tests(each: object) -> bool:
        if type(each) is dict:  # Each function leads to the globals of its module.
            return id(each) in test_globals
        return _package_of(type(each)) in _TEST_TOOLS

    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    test_globals = {id(vars(module)) for module in modules if _belongs_to_the_tests(module)}
    return _search(modules, is_the_tests)


def _belongs_to_the_tests(module: ModuleType) -> bool:
    """pytest imports test modules and conftest.py with a loader of its own."""
    package = str(vars(module).get("__name__")).partition(".")[0]
    loader = type(vars(module).get("__loader__"))
    return package in ("__main__", *_TEST_TOOLS) or _package_of(loader) in _TEST_TOOLS


def _package_of(cls: type) -> str:
    return str(getattr(cls, "__module__", "")).partition(".")[0]


def _search(roots: list[Any], is_dead_end: Callable[[object], bool]) -> Found:
    """A traceback is always a dead end: it keeps an application alive that nobody can call."""
    sqlite = sys.modules.get("sqlite3")
    wanted = (*FILE_TYPES, sqlite.Connection) if sqlite else FILE_TYPES
    handles, owners, seen = list[Any](), list[object](), set[int]()
    parents, children = list[object](), roots
    while children:
        # Strings and numbers are most of the objects, and the collector does not track them.
        by_id = {id(each): each for each in filter(gc.is_tracked, children)}
        fresh = [by_id[key] for key in by_id.keys() - seen]
        seen.update(by_id)
        if found := {id(each): each for each in fresh if issubclass(type(each), wanted)}:
            handles += found.values()
            owners += (p for p in parents if not found.keys().isdisjoint(_ids_in(p)))
        parents = [
            each
            for each in fresh
            if not issubclass(type(each), (*wanted, FrameType, TracebackType))
            and not is_dead_end(each)
        ]
        children = gc.get_referents(*parents)
    return Found(handles, owners)


def _ids_in(parent: object) -> Iterable[int]:
    return map(id, gc.get_referents(parent))
