"""Reads from the stack on whose behalf a file is being changed."""

import sys
from collections.abc import Hashable, Iterator
from types import FrameType

PACKAGE = __name__.partition(".")[0]
# These keep bytecode, temporary folders, examples, measurements and recordings across scenarios.
_TOOLS = (
    "_pytest.assertion",
    "_pytest.cacheprovider",
    "_pytest.pathlib",
    "_pytest.tmpdir",
    "coverage",
    "hypothesis",
    "importlib._bootstrap_external",
    "vcr",
)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _frames() -> Iterator[FrameType]:
    """The innermost stretch of frames that are not ours, from the inside out."""
    frame: FrameType | None = sys._getframe()
    while frame and _module_of(frame).startswith(PACKAGE):
        frame = frame.f_back
    while frame and not _module_of(frame).startswith(PACKAGE):
        yield frame
        frame = frame.f_back


def is_tooling() -> bool:
    """Whether Python or a test tool is making the change, for its own purposes."""
    for module in map(_module_of, _frames()):
        if any(f"{module}.".startswith(f"{tool}.") for tool in _TOOLS):
            return True
        if module.partition(".")[0] not in sys.stdlib_module_names:
            break
    return False


def is_importing() -> bool:
    """Whether a module is being imported, which happens only once however many scenarios run."""
    return any(_module_of(frame) == "importlib._bootstrap" for frame in _frames())


def call_path() -> Hashable:
    """A value that is equal for two calls that took the same way through the application."""
    return tuple((frame.f_code, frame.f_lineno) for frame in _frames())
