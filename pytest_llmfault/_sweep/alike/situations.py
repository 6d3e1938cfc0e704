"""Where a test stood when it sent a request, and what its code held at that moment."""

import asyncio
import inspect
import os
import re
import sys
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pytest_llmfault._model.messages import Request
from pytest_llmfault._provider import execution
from pytest_llmfault._sweep.alike.values import Digest, Digester, file_of
from pytest_llmfault._sweep.stacks import OwnCode

_GENERATES = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
# Each test has a temporary folder of its own, and that alone sets no two tests apart.
_TEST_FOLDER = re.compile(r"pytest-\d+[/\\](popen-gw\d+[/\\])?[^/\\]+")


class Place(NamedTuple):
    """A line of the user's code, in one function."""

    code: CodeType
    line: int


class WaitingLine(NamedTuple):
    """A line that is waiting for the request."""

    place: Place
    is_the_tests: bool
    callees: frozenset[str]  # the names of the functions that it has called, and that still run


@dataclass(frozen=True, kw_only=True)
class Situation:
    callers: tuple[WaitingLine, ...]  # the innermost first, and then those in other asyncio tasks
    unfinished: frozenset[CodeType]  # the functions whose local variables are among the values
    # By name. A local variable's key also holds the code of its function.
    values: Mapping[Hashable, Sequence[Digest]]
    environment: int  # the variables of the process, and its working folder
    # What the libraries on the way are set to do: retriers, frameworks and the SDK.
    library_settings: int
    library_arguments: int  # all that the frames of those libraries hold, apart from the SDK's


class SituationReader(execution.ExecutionListener):
    """Reads the situations of one run of a test.

    It listens for generators, such as context managers and fixtures, which wait on no stack.
    """

    def __init__(self, own: OwnCode) -> None:
        self._own = own
        self._thread = threading.get_ident()
        self._generators: dict[FrameType, None] = {}  # in the order of their start

    def start(self) -> None:
        execution.listen(self)

    def stop(self) -> None:
        execution.stop_listening(self)
        self._generators.clear()

    def wants(self, file: str) -> bool:
        return self._own.is_the_users(file)

    def entered(self, frame: FrameType) -> None:
        if frame.f_code.co_flags & _GENERATES:
            self._generators[frame] = None
            execution.follow(frame)

    def left(self, frame: FrameType, how: execution.FrameExit, value: Any) -> None:
        if how != "yielded":
            self._generators.pop(frame, None)

    def read(self, request: Request) -> Situation | None:
        """None if it cannot be told, as when the callers are waiting on another thread."""
        if threading.get_ident() != self._thread:
            return None
        prompt = "\n".join(message.content for message in request.messages)
        try:
            return self._read(Digester(self._own.role_of, prompt))
        except Exception:  # There is too much, or an odd object resists. No run is then skipped.
            return None

    def _read(self, digester: Digester) -> Situation:
        callers: list[WaitingLine] = []
        settings: list[Hashable] = []
        arguments: list[int] = []
        unfinished = dict(self._generators)
        for stack in live_stacks():
            callees: set[str] = set()
            for frame in stack:
                code = frame.f_code
                role = self._own.role_of(code.co_filename)
                if role in ("application", "test"):
                    is_the_tests = self._own.kind_of(code) == "test"
                    place = Place(code, frame.f_lineno)
                    callers.append(WaitingLine(place, is_the_tests, frozenset(callees)))
                    callees.clear()
                    unfinished[frame] = None
                elif role in ("sdk", "retrier", "library"):
                    held = frame.f_locals
                    own = (held.get(name) for name in ("self", *code.co_freevars))
                    settings.append((code.co_qualname, digester.settings_in(own)))
                    if role != "sdk":
                        arguments.append(digester.settings_in(list(held.values())))
                callees.add(code.co_name)
        for frame in unfinished:
            for name, value in list(frame.f_locals.items()):
                digester.file((frame.f_code, name), value)
        for namespace in self._namespaces:
            digester.file_namespace(namespace)
        return Situation(
            callers=tuple(callers),
            unfinished=frozenset(frame.f_code for frame in unfinished),
            values={name: _shared(tuple(held)) for name, held in digester.named.items()},
            environment=_environment(),
            library_settings=hash(tuple(settings)),
            library_arguments=hash(tuple(arguments)),
        )

    @cached_property
    def _namespaces(self) -> list[Mapping[str, object]]:
        modules = list(sys.modules.values())
        return [
            vars(module)
            for module in modules
            if (file := file_of(module)) and self._own.is_the_users(file)
        ]


def live_stacks() -> Iterator[list[FrameType]]:
    """The frames of this thread, and then those of each waiting task. The innermost come first."""
    # pytest's own frames, and those of its plugins, lie beyond the first of its runner.
    stack = []
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "_pytest.runner":
            break
        stack.append(frame)
    yield stack
    if loop := asyncio._get_running_loop():
        waiting = map(_frames_of, asyncio.all_tasks(loop) - {asyncio.current_task(loop)})
        yield from sorted(waiting, key=lambda frames: [each.f_lineno for each in frames])


def _frames_of(task: asyncio.Task[object] | None) -> list[FrameType]:
    frames, awaited = [], task and task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        frames.append(frame)
        awaited = getattr(awaited, "cr_await", None)
    return frames[::-1]


@lru_cache(maxsize=65_536)
def _shared(digests: tuple[Digest, ...]) -> tuple[Digest, ...]:
    """Most globals are the same at every request, and one copy of their digests is enough."""
    return digests


def _environment() -> int:
    variables = {**os.environ, "PYTEST_CURRENT_TEST": ""}
    try:
        folder = os.getcwd()
    except OSError:
        folder = ""
    return hash(_TEST_FOLDER.sub("", repr((sorted(variables.items()), folder))))
