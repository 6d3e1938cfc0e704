"""Finds the open files and SQLite connections that long-lived objects hold."""

import gc
import io
import sys
from collections.abc import Callable, Iterable
from types import FrameType, ModuleType, TracebackType
from typing import Any

from pytest_llmfault._workspace.callers import PACKAGE

FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_TEST_TOOLS = (PACKAGE, "_pytest", "pytest", "pluggy", "xdist", "hypothesis", "coverage")


def held_by_anyone(roots: Iterable[object]) -> list[Any]:
    """The handles that a module or one of `roots` holds, unless only through our histories."""
    return _handles([sys.modules, *roots], lambda each: _package_of(type(each)) == PACKAGE)


def held_by_the_application() -> list[Any]:
    """The handles that a module holds, apart from the tests' modules and the test tools."""

    def is_the_tests(each: object) -> bool:
        if type(each) is dict:  # Each function leads to the globals of its module.
            return id(each) in test_globals
        return _package_of(type(each)) in _TEST_TOOLS

    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    test_globals = {id(vars(module)) for module in modules if _belongs_to_the_tests(module)}
    return _handles(modules, is_the_tests)


def _belongs_to_the_tests(module: ModuleType) -> bool:
    """pytest imports test modules and conftest.py with a loader of its own."""
    package = str(vars(module).get("__name__")).partition(".")[0]
    loader = type(vars(module).get("__loader__"))
    return package in ("__main__", *_TEST_TOOLS) or _package_of(loader) in _TEST_TOOLS


def _package_of(cls: type) -> str:
    return str(getattr(cls, "__module__", "")).partition(".")[0]


def _handles(roots: Iterable[object], is_dead_end: Callable[[object], bool]) -> list[Any]:
    """A traceback is always a dead end: it keeps an application alive that nobody can call."""
    sqlite = sys.modules.get("sqlite3")
    wanted = (*FILE_TYPES, sqlite.Connection) if sqlite else FILE_TYPES
    found, seen, level = [], set[int](), list(roots)
    while level:
        # Strings and numbers are most of the objects, and the collector does not track them.
        fresh = {id(each): each for each in filter(gc.is_tracked, level)}
        level = []
        for key in fresh.keys() - seen:
            each = fresh[key]
            if issubclass(type(each), wanted):
                found.append(each)
            elif type(each) not in (FrameType, TracebackType) and not is_dead_end(each):
                level.append(each)
        seen.update(fresh)
        level = gc.get_referents(*level)
    return found
