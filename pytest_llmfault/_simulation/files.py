"""Notices the files that an application writes, in which simulated replies would outlive a test."""

import builtins
import io
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from pytest_llmfault._analysis.wording import abridged
from pytest_llmfault._clock import Patches

__tracebackhide__ = True

# Python, pytest, Hypothesis and coverage write these.
_NOT_THE_APPLICATION = re.compile(r"[/\\](__pycache__|\.pytest_cache|\.hypothesis|\.coverage)\b")
_SQLITE_COMPANION = re.compile(r"-(wal|shm|journal)$")
_MOST_NAMED = 10
_Version = tuple[int, int] | None
Versions = dict[str, _Version]


class WrittenFiles:
    """While entered, notes each file that may be written, with its size and time beforehand."""

    def __init__(self) -> None:
        self.before: Versions = {}
        self._patches = Patches()
        for path in _open_already():
            self._note(path)

    def __enter__(self) -> Self:
        self._watch(builtins, "open", self._opened)
        self._watch(io, "open", self._opened)
        self._watch(os, "open", self._opened_with_flags)
        for name in ("replace", "rename"):
            self._watch(os, name, lambda src, dst, **_: self._note(dst))
        with suppress(ImportError):  # SQLite writes from C, and many caches are built on it.
            import sqlite3

            for module in (sqlite3, sqlite3.dbapi2):
                self._watch(module, "connect", self._connected)
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.undo()

    def found(self) -> tuple[str, ...]:
        """The files outside the temporary folder that have changed, and still exist."""
        temporary = os.path.realpath(tempfile.gettempdir())
        changed = (path for path, was in self.before.items() if _version(path) not in (was, None))
        paths = {os.path.realpath(_SQLITE_COMPANION.sub("", path)) for path in changed}
        outside = (path for path in paths if not Path(path).is_relative_to(temporary))
        return tuple(sorted(path for path in outside if not _NOT_THE_APPLICATION.search(path)))

    def note(self) -> str:
        if not (paths := self.found()):
            return ""
        return (
            f"The application wrote {', '.join(abridged(list(paths), _MOST_NAMED))}. If that is a"
            " cache or a store, it now holds simulated replies, which a real run would serve. Clear"
            " it, and point the application at a temporary folder."
        )

    def _watch(self, owner: object, name: str, note: Callable[..., None]) -> None:
        def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with suppress(TypeError, ValueError, OSError):  # The original refuses bad arguments.
                note(*args, **kwargs)
            return original(*args, **kwargs)

        # Like the built-in, and unlike a function, a partial does not bind as a class's attribute.
        self._patches.wrap(owner, name, lambda original: partial(call, original))

    def _opened(self, file: Any, mode: str = "r", *args: object, **kwargs: object) -> None:
        if set(mode) & set("wax+"):
            self._note(file)

    def _opened_with_flags(self, path: Any, flags: int, *args: object, **kwargs: object) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._note(path)

    def _connected(self, database: Any, *args: object, **kwargs: object) -> None:
        path = os.fsdecode(database).removeprefix("file:").partition("?")[0]
        self._note(path)
        self._note(f"{path}-wal")

    def _note(self, file: Any) -> None:
        path = os.path.abspath(os.fsdecode(file))
        if path not in self.before:
            self.before[path] = _version(path)


def _version(path: str) -> _Version:
    if not os.path.isfile(path):
        return None
    with suppress(OSError):
        status = os.stat(path)
        return status.st_mtime_ns, status.st_size
    return None


def _open_already() -> Iterator[str]:
    """The files that are open to read and write, as a database is. Only Linux tells which."""
    if sys.platform != "linux":
        return
    import fcntl

    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if number > 2 and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_RDWR:
                yield os.readlink(f"/proc/self/fd/{number}")
