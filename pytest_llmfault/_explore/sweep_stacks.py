"""Tells a test's own lines from the application's, by watching the stacks that send requests."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import CodeType

from pytest_llmfault._intercept.upstream import Upstream
from pytest_llmfault._model.events import Site
from pytest_llmfault._provider.sites import is_application

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class OwnCode:
    """The function of a test and those of its fixtures, with all that is defined inside them."""

    def __init__(
        self, functions: Iterable[Callable[..., object]], module: Path, root: Path
    ) -> None:
        outer = (getattr(inspect.unwrap(function), "__code__", None) for function in functions)
        self.codes = {
            inner
            for code in outer
            if code and is_application(code.co_filename)
            for inner in _with_nested(code)
        }
        self.module = module
        self.root = root

    def holds(self, site: Site | None) -> bool:
        return site is not None and any(
            (code.co_filename, code.co_name) == (site.file, site.function) for code in self.codes
        )

    def is_test_file(self, name: str) -> bool:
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
            if code in self.own.codes:
                break
            if is_application(code.co_filename):
                self._senders.add(code)
                self.application_is_async |= bool(code.co_flags & _ASYNC)

    def blames_application(self, error: BaseException) -> bool:
        """Whether the application was at work beneath the last of the test's own lines."""
        blamed = False
        for frame, _ in walk_tb(error.__traceback__):
            code = frame.f_code
            if code in self.own.codes:
                blamed = False
            elif is_application(code.co_filename):
                # In a test's file, what sends requests is an application; the rest are helpers.
                blamed |= code in self._senders or not self.own.is_test_file(code.co_filename)
        return blamed and not _began_in_a_mock(error)


def _began_in_a_mock(error: BaseException | None) -> bool:
    """Whether it follows from a mock's own error, such as having no more replies to give."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in walk_tb(error.__traceback__):
            if isinstance(frame.f_locals.get("self"), Upstream):
                return True
        error = error.__cause__ or error.__context__
    return False
