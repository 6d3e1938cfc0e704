"""Tells the application's files from a library's, and finds its own line on a stack."""

import asyncio
import filecmp
import os
import re
import sys
import sysconfig
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from traceback import StackSummary, walk_tb
from types import CodeType, FrameType
from weakref import WeakKeyDictionary

from pytest_llmfault._model.code import Frame, Site
from pytest_llmfault._provider.owners import package_of

_NOT_THE_APPLICATION = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    sysconfig.get_path("stdlib") + os.sep,
    sysconfig.get_path("scripts") + os.sep,
    "<frozen",
)
_INSTALLED = re.compile(r".*(?:site|dist)-packages[/\\](.*)")
_CALLS = os.path.join(_NOT_THE_APPLICATION[0], "_simulation", "calls.py")
_LOOP_STEP = asyncio.Handle._run.__code__
_LONGEST_PATH = 80  # Tasks that each start the next would make a path without end.

# The path of the line that started each task or thread, or gave a worker its present job.
origins: WeakKeyDictionary[object, tuple[Frame, ...]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Sources:
    root: str | None = None  # the project, which holds the source of an installed application

    def source_of(self, file: str) -> str | None:
        """The application's file that code from `file` was written in. None for a library's."""
        return _source_under(file, self.root)

    def innermost_frame(self) -> FrameType | None:
        frame: FrameType | None = sys._getframe(1)
        generated = None  # such as an autospec's wrapper, which has no line to show
        while frame is not None:
            if frame.f_code.co_filename == "<string>":
                generated = generated or frame
            elif _source_under(frame.f_code.co_filename, self.root):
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
        return self.path_of_request(is_faulted=False)[0]

    def path_of_request(self, *, is_faulted: bool) -> tuple[tuple[Frame, ...], int]:
        """Also counts the frames at its end that began after the last fault, so hold no retry."""
        found: list[Frame] = []
        origin: tuple[Frame, ...] | None = None
        new: int | None = None
        frame: FrameType | None = sys._getframe(1)
        # Holding a frame would keep its locals alive. This flag matters only to a debugger.
        flags = is_faulted and not hasattr(getattr(sys.gettrace(), "__self__", None), "set_break")
        while frame is not None and origin is None:
            code = frame.f_code
            if _owner(code.co_filename, self.root):
                if new is None and frame.f_trace_opcodes:
                    new = len(found)
                found.append(_frame(code.co_filename, frame.f_lineno, code.co_name, self.root))
                if flags and found[-1].role != "sdk":
                    frame.f_trace_opcodes = True
            elif code.co_filename == _CALLS:
                origin = ()
            elif code is _LOOP_STEP and (loop := asyncio._get_running_loop()):
                task = asyncio.current_task(loop)
                origin = origins.get(task) if task else None
            frame = frame.f_back
        if origin is None:
            thread = threading.current_thread()
            origin = origins.get(thread, ()) if type(thread).__hash__ is not None else ()
        return (*origin, *reversed(found))[-_LONGEST_PATH:], len(found) if new is None else new

    def raised_through(self, error: BaseException | None) -> tuple[Frame, ...]:
        """The lines of the traceback, the outermost first."""
        lines = walk_tb(None if error is None else error.__traceback__)
        return tuple(
            _frame(frame.f_code.co_filename, line, frame.f_code.co_name, self.root)
            for frame, line in lines
            if _owner(frame.f_code.co_filename, self.root)
        )

    def sites_in(self, frames: StackSummary) -> tuple[Site, ...]:
        """The application's lines in a stack, the outermost first."""
        found = ((self.source_of(frame.filename), frame) for frame in frames)
        return tuple(Site(file, each.lineno or 0, each.name) for file, each in found if file)

    def raised_at(self, error: BaseException | None) -> Site | None:
        """The innermost line of the traceback that is not in a library."""
        site = None
        for frame, line in walk_tb(None if error is None else error.__traceback__):
            file = self.source_of(frame.f_code.co_filename)
            if file and not file.startswith("<"):
                site = Site(file, line, frame.f_code.co_name)
        return site


@lru_cache(maxsize=4096)
def _owner(file: str, root: str | None) -> Frame | None:
    """A frame for the file, with no line yet. None if nothing in it is ever the line to mend."""
    if source := _source_under(file, root):
        return None if source.startswith("<") else Frame(Site(source, 0, ""), "application")
    package = package_of(file)
    return package and Frame(Site(file, 0, ""), *package)


@lru_cache(maxsize=4096)
def _frame(file: str, line: int, function: str, root: str | None) -> Frame:
    owner = _owner(file, root)
    assert owner
    return owner._replace(site=Site(owner.site.file, line, function))


@lru_cache(maxsize=4096)
def _source_under(file: str, root: str | None) -> str | None:
    installed = _INSTALLED.match(file)
    if not installed:
        return None if file.startswith(_NOT_THE_APPLICATION) else file
    if root is None or _INSTALLED.match(root + os.sep) or file.startswith(_NOT_THE_APPLICATION[0]):
        return None
    # What tox or `pip install .` has installed is a copy of a file in the project.
    for folder in root, os.path.join(root, "src"):
        source = os.path.join(folder, installed[1])
        with suppress(OSError):
            if filecmp.cmp(file, source, shallow=False):
                return source
    return None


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
