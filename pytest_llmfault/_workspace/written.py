"""Tells which files were written during a block of work, and what they now hold."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from pytest_llmfault._workspace import databases
from pytest_llmfault._workspace.descriptors import open_for_writing, path_of
from pytest_llmfault._workspace.process import process

_MOST_FILES = 500
_MOST_BYTES_EACH = 1 << 19  # Of a larger file, the beginning and the end are read.
_MOST_BYTES = 1 << 22

# This changes when a file is written. It is None where there is no regular file.
_Stamp = tuple[int, int, int] | None


class WrittenFiles:
    """Use it as a context manager inside a workspace.

    It sees what the undo log sees and, under an overlay, also what native code and subprocesses
    write.
    """

    def __init__(self, *, is_new_process: bool = False) -> None:
        """The files that a new process finds open are its parent's, and others may write them."""
        self._is_new_process = is_new_process

    def __enter__(self) -> Self:
        self._before: dict[str, _Stamp] = {}
        already_open = () if self._is_new_process else open_for_writing()
        for path in (*map(path_of, already_open), *_in_overlays()):
            self._note(path)
        process.followers.append(self._note)
        return self

    def __exit__(self, *_: object) -> None:
        process.followers.remove(self._note)

    def _note(self, path: str) -> None:
        if path not in self._before:
            for each in (path, f"{path}-wal"):  # SQLite writes its journal unannounced.
                self._before.setdefault(each, _stamp_of(each))

    def read(self) -> dict[str, str]:
        """Maps absolute paths to text. A file that is gone again is left out.

        Bytes that are no UTF-8 are replaced, so the text in a binary file can still be searched. A
        database's journal counts as part of the database.
        """
        sizes = {
            path: stamp[1]
            for path in {*self._before, *_in_overlays()}
            if (stamp := _stamp_of(path)) and stamp != self._before.get(path)
            if "__pycache__" not in path.split(os.sep) and not path.endswith("-shm")
        }
        found: dict[str, str] = {}
        allowance = _MOST_BYTES
        for path in sorted(sizes, key=lambda path: (sizes[path], path))[:_MOST_FILES]:
            if allowance > 0:
                with suppress(OSError):
                    content = _content_of(path)
                    allowance -= len(content)
                    name = databases.without_suffix(path)
                    name = name if os.path.isfile(name) else path
                    found[name] = found.get(name, "") + content.decode(errors="replace")
        return dict(sorted(found.items()))


def _stamp_of(path: str) -> _Stamp:
    try:
        status = os.lstat(path)
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(status.st_mode)
    return (status.st_ino, status.st_size, status.st_mtime_ns) if is_file else None


def _in_overlays() -> Iterator[str]:
    """The files that have been written since the overlays were mounted."""
    for folder, upper in process.upper_folders.items():
        for parent, _, names, _ in os.fwalk(dir_fd=upper):
            yield from (os.path.normpath(os.path.join(folder, parent, name)) for name in names)


def _content_of(path: str) -> bytes:
    status = os.stat(path)
    for descriptor, inode in open_for_writing().items():
        # Closing another descriptor of a database would release SQLite's locks on it.
        if inode == (status.st_dev, status.st_ino):
            with suppress(OSError):  # It is not open for reading.
                return _both_ends(descriptor, status.st_size)
    with open(path, "rb", buffering=0) as file:
        return _both_ends(file.fileno(), status.st_size)


def _both_ends(descriptor: int, size: int) -> bytes:
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    half = _MOST_BYTES_EACH // 2
    try:
        os.lseek(descriptor, 0, os.SEEK_SET)
        beginning = os.read(descriptor, half)
        os.lseek(descriptor, max(half, size - half), os.SEEK_SET)
        return beginning + os.read(descriptor, half)
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)
