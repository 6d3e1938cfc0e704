"""Tells a test's own lines from the application's, by watching the stacks that send requests."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import CodeType
from typing import Literal

from pytest_llmfault._model.code import Site
from pytest_llmfault._model.owners import REWRITTEN, Owners, Role, rewritten_files
from pytest_llmfault._transports.upstream import Upstream

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# These methods end an iteration by raising, which is no leak.
ITERATION = ("__next__", "__anext__")

# What a function is to one test. All that is not the user's counts as a library.
CodeKind = Literal["library", "test", "helper", "application"]


class OwnCode:
    """The function of a test and those of its fixtures, with all that is defined inside them."""

    def __init__(
        self, name: str, functions: Iterable[Callable[..., object]], module: Path, root: Path
    ) -> None:
        self.name = name
        self.module = module
        self.root = root
        self._sending_files: set[str] = set()
        self._owners = Owners(str(root), _test_paths(module, root, self._sending_files))
        outer = (getattr(inspect.unwrap(function), "__code__", None) for function in functions)
        self.codes = {
            inner
            for code in outer
            if code and self.is_the_users(code.co_filename)
            for inner in _with_nested(code)
        }

    def is_the_users(self, file: str) -> bool:
        """Whether the file is the user's. An application may be written in a test's file."""
        return self._owners.of(file).is_the_users

    def role_of(self, file: str) -> Role:
        return self._owners.of(file).role

    def holds(self, site: Site | None) -> bool:
        return site is not None and any(
            (code.co_filename, code.co_name) == (site.file, site.function) for code in self.codes
        )

    def is_part_of_the_test(self, site: Site) -> bool:
        """A helper among the test files is, unless the application itself is written there."""
        is_application_apart = "application" in map(self.role_of, self._sending_files)
        return self.holds(site) or (is_application_apart and self.role_of(site.file) == "test")

    def kind_of(self, code: CodeType) -> CodeKind:
        """A function among the test files is the test's if it asserts, and otherwise a helper."""
        owner = self._owners.of(code.co_filename)
        if not owner.is_the_users:
            return "library"
        if owner.role == "application":
            return "application"
        return "test" if code in self.codes or REWRITTEN in code.co_names else "helper"

    def note_sender(self, file: str) -> None:
        """Takes in that this file of the user's has called a library to send a request."""
        if file not in self._sending_files:
            self._sending_files.add(file)
            tests = _test_paths(self.module, self.root, self._sending_files)
            self._owners = replace(self._owners, tests=tests)


def _test_paths(module: Path, root: Path, sending_files: Iterable[str]) -> frozenset[str]:
    """The files that pytest treats as tests, and the folders in which one test's helpers lie.

    Those are the folders of the test's module and of each conftest above it. But tests may also
    lie among the application's files. So the project's own folder never counts, and nor does a
    folder in which some other file sends the requests.
    """
    conftests = (folder / "conftest.py" for folder in module.parents)
    collected = [module, *(file for file in conftests if file.is_file())]
    files = {*map(str, collected), *rewritten_files()}
    senders = [Path(file) for file in sending_files if file not in files]
    folders = {
        str(folder)
        for folder in (file.parent for file in collected)
        if root in folder.parents and not any(folder in sender.parents for sender in senders)
    }
    return frozenset(files | folders)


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
        stack = (frame.f_code for frame, _ in walk_stack(sys._getframe()))
        users_code = [code for code in stack if self.own.is_the_users(code.co_filename)]
        if users_code:
            self.own.note_sender(users_code[0].co_filename)
        for code in users_code:
            if self.own.kind_of(code) == "test":
                break
            self._senders.add(code)
            self.application_is_async |= bool(code.co_flags & _ASYNC)

    def blames_application(self, error: BaseException) -> bool:
        """Tells whether the error came from application code below the test's own last line."""
        below: list[CodeType] = []
        for frame, _ in walk_tb(error.__traceback__):
            code = frame.f_code
            role = self.own.kind_of(code)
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
