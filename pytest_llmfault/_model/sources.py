"""Tells the application's files from a library's."""

import filecmp
import os
import re
import sysconfig
from contextlib import suppress
from functools import lru_cache
from types import FrameType

from pytest_llmfault._model.project import projects

_NOT_THE_APPLICATION = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    sysconfig.get_path("stdlib") + os.sep,
    sysconfig.get_path("scripts") + os.sep,
    "<frozen",
)
_INSTALLED = re.compile(r".*(?:site|dist)-packages[/\\](.*)")


def source_of(file: str) -> str | None:
    """The application's file that code from `file` was written in. None for a library's code."""
    return _source_under(file, projects[-1].root)


def innermost_of_application(frame: FrameType | None) -> FrameType | None:
    root = projects[-1].root
    while frame is not None and _source_under(frame.f_code.co_filename, root) is None:
        frame = frame.f_back
    return frame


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
