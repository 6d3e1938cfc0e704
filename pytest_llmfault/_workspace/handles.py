"""The files that are open when a workspace begins or ends.

A file is never restored while a handle could still write stale data to it.
"""

import gc
import io
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from pytest_llmfault._workspace import databases, holders
from pytest_llmfault._workspace.callers import call_path
from pytest_llmfault._workspace.descriptors import (
    Inode,
    disconnect,
    inode_of,
    open_for_writing,
    park,
    path_of,
    unpark,
)
from pytest_llmfault._workspace.other_writers import OtherWriters


class _Searches:
    """Caches searches of the heap for open handles, which take a tenth of a second or more."""

    def __init__(self) -> None:
        # The call paths whose handles are known not to outlive their scenario.
        self.abandoning: set[Hashable] = set()
        self.lasting = holders.SearchResult()
        self._held = holders.SearchResult()
        self._descriptors: dict[int, Inode] = {}

    def held_among(self, descriptors: dict[int, Inode]) -> Sequence[Any]:
        """The handles that the application's modules hold. A new descriptor may need a search."""
        if new := dict(descriptors.items() - self._descriptors.items()):
            reopened = [file for file in self._held.current_files() if _descriptor_of(file) in new]
            if new.keys() == set(map(_descriptor_of, reopened)):
                handles = [*filter(_is_open, self._held.handles), *reopened]
                self._held = self._held._replace(handles=handles)
            else:
                self._held = holders.held_by_the_application()
        self._descriptors = descriptors
        return self._held.handles


_searches = _Searches()


def _is_open(handle: Any) -> bool:
    is_file = isinstance(handle, holders.FILE_TYPES)
    return _descriptor_of(handle) is not None if is_file else databases.is_open(handle)


def _descriptor_of(handle: Any) -> int | None:
    with suppress(OSError, ValueError):
        return handle.fileno() if isinstance(handle, holders.FILE_TYPES) else None
    return None


def flush(files: Iterable[Any]) -> None:
    for file in files:
        with suppress(AttributeError, OSError, RuntimeError, ValueError):  # as when it is closed
            file.flush()


def every_file_object() -> list[Any]:
    return [obj for obj in gc.get_objects() if issubclass(type(obj), holders.FILE_TYPES)]


class HeldHandles:
    """Handles that the application's modules opened before the workspace, as on import.

    Their writes raise no audit event. So their files are saved at the start, and at the end the
    files are restored and the handles are rewound.
    """

    def __init__(self, descriptors: dict[int, Inode], other_writers: OtherWriters) -> None:
        handles = _searches.held_among(descriptors) if descriptors else ()
        self._files = [handle for handle in handles if _descriptor_of(handle) in descriptors]
        connections = (handle for handle in handles if not isinstance(handle, io.IOBase))
        self._connections = {
            connection: path
            for connection in connections
            if (path := databases.file_of(connection)) and not connection.in_transaction
        }
        flush(self._files)
        self._offsets = [os.lseek(file.fileno(), 0, os.SEEK_CUR) for file in self._files]
        paths = {file.fileno(): path_of(file.fileno()) for file in self._files}
        # Another program has these open too, as a server has its log, so our writes go nowhere.
        shared = [
            descriptor for descriptor, path in paths.items() if path in other_writers.open_files
        ]
        self._parked = {descriptor: park(descriptor) for descriptor in shared}
        self.file_paths = {path for descriptor, path in paths.items() if descriptor not in shared}
        self.database_paths = set(self._connections.values())

    def settle(self) -> None:
        """Flushes files and rolls back transactions, so nothing is written after the restore."""
        flush(self._files)
        for connection in self._connections:
            databases.roll_back(connection)

    def rewind(self) -> None:
        still_open = set(map(_descriptor_of, self._files))
        for descriptor, parked in self._parked.items():
            unpark(parked, descriptor if descriptor in still_open else None)
        for file, offset in zip(self._files, self._offsets, strict=True):
            with suppress(OSError, ValueError):
                file.seek(offset)


class NewHandles:
    """Handles that are opened inside a workspace, and may still be open at its end.

    If the application can still reach a handle, restoring its file is postponed. If only a
    traceback or garbage holds the handle, as after `with sqlite3.connect(...)`, it is closed.
    """

    def __init__(self, roots: Callable[[], Iterable[object]]) -> None:
        self._roots = roots
        self._files: dict[str, set[Hashable]] = {}  # For each path, the call paths that opened it.
        self._connections: dict[Any, Hashable] = {}

    def note_file(self, path: str) -> None:
        self._files.setdefault(path, set()).add(call_path())

    def note_connection(self, connection: Any) -> None:
        self._connections[connection] = call_path()

    def close_abandoned(self, older: dict[int, Inode]) -> None:
        """Closes the handles that nobody can reach. `older` has those open at the start."""
        if not (self._files or self._connections):
            return
        opened = dict(open_for_writing().items() - older.items())
        by_inode = {inode_of(path): call_paths for path, call_paths in self._files.items()}
        files = {fd: by_inode[inode] for fd, inode in opened.items() if inode in by_inode}
        connections = {c: opener for c, opener in self._connections.items() if databases.is_open(c)}
        self._files, self._connections = {}, {}
        if not opened:  # No new file is open, so any connections are to in-memory databases.
            return
        lasting: Collection[Any] = ()
        if set(connections.values()).union(*files.values()) - _searches.abandoning:
            lasting = _searches.lasting.current_files()
            if connections or files.keys() - set(map(_descriptor_of, lasting)):
                _searches.lasting = holders.held_by_anyone(self._roots())
                lasting = _searches.lasting.handles
            flush(handle for handle in lasting if _descriptor_of(handle) in files)
        lasting_descriptors = set(map(_descriptor_of, lasting))
        lasting_call_paths = {
            opener for connection, opener in connections.items() if connection in lasting
        }
        lasting_call_paths.update(*(files[fd] for fd in files if fd in lasting_descriptors))
        _searches.abandoning.update(
            set(connections.values()).union(*files.values()) - lasting_call_paths
        )
        disconnect(files.keys() - lasting_descriptors)
        for connection in connections:
            if connection not in lasting:
                databases.close(connection)
