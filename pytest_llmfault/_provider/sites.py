"""Finds the application's own lines on a stack or in a traceback."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from traceback import StackSummary, walk_tb
from types import CodeType, FrameType
from weakref import WeakKeyDictionary

from pytest_llmfault._model.code import Frame, Site
from pytest_llmfault._model.owners import Owner, Owners, claimed_packages
from pytest_llmfault._provider.source_facts import source_facts

# A path leaves out all other code, since no finding ever points at a line of it.
_ROLES_ON_A_PATH = frozenset({"application", "library", "sdk", "retrier"})
_ROLES_WITH_SOURCE = frozenset({"application", "generated"})
_CALLS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_simulation", "calls.py")
_LOOP_STEP = asyncio.Handle._run.__code__
_LONGEST_PATH = 80  # Tasks that each start the next would make a path without end.

# The path of the line that started each task or thread, or gave a worker its present job.
origins: WeakKeyDictionary[object, tuple[Frame, ...]] = WeakKeyDictionary()

_MOST_KNOWN_PATHS = 1024
_known_paths: dict[Hashable, tuple[tuple[Frame, ...], list[CodeType]]] = {}


@dataclass(frozen=True)
class Sources:
    root: str | None = None  # the project, which holds the source of an installed application

    @property
    def owners(self) -> Owners:
        return _owners(self.root, claimed_packages())

    @property
    def _owner_of(self) -> Callable[[str], Owner]:
        """`owners.of` with no Python code in between, since a walk asks it of every frame."""
        return _remembered_owners(self.root, claimed_packages())

    def source_of(self, file: str) -> str | None:
        """The application's file that code from `file` was written in. None for a library's."""
        owner = self.owners.of(file)
        return owner.file if owner.role in _ROLES_WITH_SOURCE else None

    def innermost_frame(self) -> FrameType | None:
        frame: FrameType | None = sys._getframe(1)
        generated = None  # such as an autospec's wrapper, which has no line to show
        owner_of = self._owner_of
        while frame is not None:
            file = frame.f_code.co_filename
            if file == "<string>":
                generated = generated or frame
            elif owner_of(file).role in _ROLES_WITH_SOURCE:
                return frame
            frame = frame.f_back
        return generated

    def site_of(self, frame: FrameType | None) -> Site | None:
        if frame is None:
            return None
        file = frame.f_code.co_filename
        return Site(self.source_of(file) or file, frame.f_lineno, frame.f_code.co_name)

    def current_site(self) -> Site | None:
        return self.site_of(self.innermost_frame())

    def current_path(self) -> tuple[Frame, ...]:
        """The lines from the present call of the application to here, the outermost first."""
        return _path_of(*self._walk_stack())

    def current_path_with_source(self) -> tuple[Frame, ...]:
        """This may parse source, which a finalizer must not: it could interrupt another parse."""
        frames, origin = self._walk_stack()
        # Requests come from the same few places, and working a line's number out is slow. An id
        # is quicker to hash than its code, which the entry holds so that the id stays its own.
        codes = [frame.f_code for frame, _ in frames]
        key = self._owner_of, origin, *map(id, codes), *[frame.f_lasti for frame, _ in frames]
        known = _known_paths.get(key)
        if known is None:
            if len(_known_paths) >= _MOST_KNOWN_PATHS:
                _known_paths.clear()
            known = _known_paths[key] = tuple(map(with_source, _path_of(frames, origin))), codes
        return known[0]

    def frames_on_path(self) -> list[tuple[FrameType, Owner]]:
        """The frames of the current path that are on this stack, the innermost first."""
        return self._walk_stack()[0]

    def _walk_stack(self) -> tuple[list[tuple[FrameType, Owner]], tuple[Frame, ...]]:
        """The frames of the current task or thread, and the path of the line that started it."""
        found: list[tuple[FrameType, Owner]] = []
        origin: tuple[Frame, ...] | None = None
        frame: FrameType | None = sys._getframe(1)
        owner_of = self._owner_of
        while frame is not None and origin is None:
            code = frame.f_code
            owner = owner_of(code.co_filename)
            if owner.role in _ROLES_ON_A_PATH:
                found.append((frame, owner))
            elif code.co_filename == _CALLS:
                origin = ()
            elif code is _LOOP_STEP and (loop := asyncio._get_running_loop()):
                task = asyncio.current_task(loop)
                origin = origins.get(task) if task else None
            frame = frame.f_back
        if origin is None:
            thread = threading.current_thread()
            origin = origins.get(thread, ()) if type(thread).__hash__ is not None else ()
        return found, origin

    def raised_through(self, error: BaseException | None) -> tuple[Frame, ...]:
        """The lines of the traceback, the outermost first."""
        lines = walk_tb(None if error is None else error.__traceback__)
        return tuple(
            _frame_at(owner, frame.f_code, line)
            for frame, line in lines
            if (owner := self.owners.of(frame.f_code.co_filename)).role in _ROLES_ON_A_PATH
        )

    def sites_in(self, frames: StackSummary) -> tuple[Site, ...]:
        """The application's lines in a stack, the outermost first."""
        found = ((self.source_of(frame.filename), frame) for frame in frames)
        return tuple(Site(file, each.lineno or 0, each.name) for file, each in found if file)

    def raised_at(self, error: BaseException | None) -> Site | None:
        """The innermost line of the traceback that is not in a library."""
        site = None
        for frame, line in walk_tb(None if error is None else error.__traceback__):
            owner = self.owners.of(frame.f_code.co_filename)
            if owner.is_the_users:
                site = Site(owner.file, line, frame.f_code.co_name)
        return site


def _path_of(frames: list[tuple[FrameType, Owner]], origin: tuple[Frame, ...]) -> tuple[Frame, ...]:
    lines = [_frame_at(owner, frame.f_code, frame.f_lineno) for frame, owner in reversed(frames)]
    return (*origin, *lines)[-_LONGEST_PATH:]


@lru_cache(maxsize=8)
def _owners(root: str | None, claimed: tuple[str, ...]) -> Owners:
    return Owners(root, claimed=claimed)


@lru_cache(maxsize=8)
def _remembered_owners(root: str | None, claimed: tuple[str, ...]) -> Callable[[str], Owner]:
    return lru_cache(maxsize=8192)(_owners(root, claimed).of)


@lru_cache(maxsize=4096)
def _frame(owner: Owner, line: int, function: str, first_line: int) -> Frame:
    return Frame(Site(owner.file, line, function), owner.role, owner.package, first_line)


def _frame_at(owner: Owner, code: CodeType, line: int) -> Frame:
    return _frame(owner, line, code.co_name, code.co_firstlineno)


@lru_cache(maxsize=4096)
def with_source(frame: Frame) -> Frame:
    if frame.role == "sdk":
        return frame
    return frame._replace(source=source_facts(frame.site, frame.first_line))


class Invocations:
    """Without `run`, tells whether two requests came from one call that the test made.

    An application that resends at once and a test that asks twice send the same traffic.
    Only the stack differs: a retry has the same frame beneath the test's own.
    """

    def __init__(self) -> None:
        self.test_code: CodeType | None = None
        self._count = 0
        # The frame is held, because the address of a freed frame goes to the next one.
        self._frame: FrameType | None = None

    def behind(self, frame: FrameType | None) -> int:
        """The number of the call that led to `frame`, the application's innermost.

        0 if the test is not on the stack, or calls the SDK itself and so is the application.
        """
        beneath = None
        while frame is not None and frame.f_code is not self.test_code:
            beneath, frame = frame, frame.f_back
        if frame is None or beneath is None:
            return 0
        if beneath is not self._frame:
            self._frame, self._count = beneath, self._count + 1
        return self._count

    def forget(self) -> None:
        self._frame = None
