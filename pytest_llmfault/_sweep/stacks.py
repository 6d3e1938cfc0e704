"""Tells a test's own lines from the application's, by watching the stacks that send requests."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import CodeType
from typing import Literal

from pytest_llmfault._model.code import Site
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._transports.upstream import Upstream

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# These methods end an iteration by raising, which is no leak.
ITERATION = ("__next__", "__anext__")

Role = Literal["library", "test", "helper", "application"]


class OwnCode:
    """The function of a test and those of its fixtures, with all that is defined inside them."""

    def __init__(
        self, name: str, functions: Iterable[Callable[..., object]], module: Path, root: Path
    ) -> None:
        self.name = name
        self.library_files: set[str] = set()  # Those that `role_of` has met.
        self._application_files: set[str] = set()
        self._test_files: set[str] = set()
        self.is_application = Sources(str(root)).source_of
        outer = (getattr(inspect.unwrap(function), "__code__", None) for function in functions)
        self.codes = {
            inner
            for code in outer
            if code and self.is_application(code.co_filename)
            for inner in _with_nested(code)
        }
        self.module = module
        self.root = root

    def holds(self, site: Site | None) -> bool:
        return site is not None and any(
            (code.co_filename, code.co_name) == (site.file, site.function) for code in self.codes
        )

    def role_of(self, code: CodeType) -> Role:
        """A function among the test files is the test's if it asserts, and otherwise a helper."""
        file = code.co_filename
        if file in self._application_files:
            return "application"
        if file in self._test_files:
            return "test" if code in self.codes or "@pytest_ar" in code.co_names else "helper"
        if file.startswith("<") or not self.is_application(file):
            self.library_files.add(file)
            return "library"
        (self._test_files if self._is_test_file(file) else self._application_files).add(file)
        return self.role_of(code)

    def _is_test_file(self, name: str) -> bool:
        file = Path(name)
        folders = file.relative_to(self.root).parts if file.is_relative_to(self.root) else ()
        return (
            file == self.module
            or file.name == "conftest.py"
            or not {"test", "tests"}.isdisjoint(folders)
        )


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


class Stacks:
    """What the stacks of one run's requests showed."""

    def __init__(self, own: OwnCode) -> None:
        self.own = own
        self.application_is_async = False
        self._senders: set[CodeType] = set()

    def note_request(self) -> None:
        for frame, _ in walk_stack(sys._getframe()):
            code = frame.f_code
            role = self.own.role_of(code)
            if role == "test":
                break
            if role != "library":
                self._senders.add(code)
                self.application_is_async |= bool(code.co_flags & _ASYNC)

    def blames_application(self, error: BaseException) -> bool:
        """Tells whether the error came from application code below the test's own last line."""
        below: list[CodeType] = []
        for frame, _ in walk_tb(error.__traceback__):
            code = frame.f_code
            role = self.own.role_of(code)
            if role == "test":
                below.clear()
            # In a test file, only code that sends requests is the application.
            elif role == "application" or code in self._senders:
                below.append(code)
        if below and isinstance(error, StopIteration | StopAsyncIteration):
            return below[0].co_name not in ITERATION and not _began_in_a_mock(error)
        return bool(below) and not _began_in_a_mock(error)


def _began_in_a_mock(error: BaseException | None) -> bool:
    """Tells whether a mock's own error caused this one, as when it has no more replies."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in walk_tb(error.__traceback__):
            if isinstance(frame.f_locals.get("self"), Upstream):
                return True
        error = error.__cause__ or error.__context__
    return False
