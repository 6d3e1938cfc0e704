"""Reads from the stack on whose behalf a file is being changed."""

import sys
from collections.abc import Hashable, Iterator
from types import FrameType

from pytest_llmfault._model.libraries import LIBRARIES
from pytest_llmfault._model.owners import Owners, Role

PACKAGE = __name__.partition(".")[0]
_OWNERS = Owners()
# These keep bytecode, temporary folders, examples, measurements and recordings across scenarios.
_TOOLS = (
    "importlib._bootstrap_external",
    *(module for library in LIBRARIES.values() for module in library.modules_that_keep_files),
)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _role_of(frame: FrameType) -> Role:
    # Generated code, such as a dataclass's `__init__`, belongs to the module that it was made for.
    return _OWNERS.of(str(frame.f_globals.get("__file__") or frame.f_code.co_filename)).role


def _frames() -> Iterator[FrameType]:
    """The innermost stretch of frames that are not ours, from the inside out."""
    frame: FrameType | None = sys._getframe()
    while frame and _role_of(frame) == "ours":
        frame = frame.f_back
    while frame and _role_of(frame) != "ours":
        yield frame
        frame = frame.f_back


def is_tooling() -> bool:
    """Whether Python or a test tool is making the change, for its own purposes."""
    for frame in _frames():
        module = _module_of(frame)
        if any(f"{module}.".startswith(f"{tool}.") for tool in _TOOLS):
            return True
        if _role_of(frame) != "standard library":
            break
    return False


def is_importing() -> bool:
    """Whether a module is being imported, which happens only once however many scenarios run."""
    return any(_module_of(frame) == "importlib._bootstrap" for frame in _frames())


def call_path() -> Hashable:
    """A value that is equal for two calls that took the same way through the application."""
    return tuple((frame.f_code, frame.f_lineno) for frame in _frames())
