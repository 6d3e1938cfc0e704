"""Python's standard streams in a command's process."""

import functools
import io
import logging
import sys
from collections.abc import Callable
from typing import Any

_earlier: list[object] = []  # Dropping one of these streams would flush or close it.


class _Pipe(io.FileIO):
    """A descriptor that is a pipe in a command's process, whatever it is in this one."""

    on_end: Callable[[], None] | None = None  # This is told each time that a read finds nothing.

    def seekable(self) -> bool:
        return False

    def readinto(self, buffer: Any) -> int | None:
        size = super().readinto(buffer)
        if size == 0 and self.on_end:
            self.on_end()
        return size


class _Unbuffered(io.BufferedWriter):
    """With `is_on`, this writes at once, as the streams do under `python -u`."""

    is_on = False

    def write(self, data: Any) -> int:
        size = super().write(data)
        if self.is_on:
            self.flush()
        return size


@functools.cache
def standard_streams() -> tuple[Any, Any, Any]:
    """Streams on descriptors 0, 1 and 2.

    A module that is imported ahead of the calls may keep one of them, so each call has the same.
    """
    reader = io.BufferedReader(_Pipe(0, closefd=False))
    out, err = (_Unbuffered(_Pipe(number, "w", closefd=False)) for number in (1, 2))
    return (
        io.TextIOWrapper(reader, "utf-8", "surrogateescape", newline="\n"),
        io.TextIOWrapper(out, "utf-8", "surrogateescape"),
        io.TextIOWrapper(err, "utf-8", "backslashreplace", line_buffering=True),
    )


def use_standard_streams(*, is_unbuffered: bool, on_end_of_input: Callable[[], None]) -> None:
    """In a command's process: replaces the streams that a test runner or the audit had set."""
    _earlier.extend((sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
    stdin, stdout, stderr = standard_streams()
    stdin.buffer.raw.on_end = on_end_of_input
    if is_unbuffered:
        for stream in stdout, stderr:
            stream.reconfigure(write_through=True)
            stream.buffer.is_on = True
    replacements = {id(sys.stdout): stdout, id(sys.stderr): stderr}
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in list(getattr(logger, "handlers", ())):
            if type(handler).__module__.startswith("_pytest"):
                # While the root logger has any handler, `logging.basicConfig` does nothing.
                logging.root.removeHandler(handler)
            elif stream := replacements.get(id(vars(handler).get("stream"))):
                vars(handler)["stream"] = stream
    for name, stream in ("stdin", stdin), ("stdout", stdout), ("stderr", stderr):
        vars(sys)[name] = vars(sys)[f"__{name}__"] = stream
