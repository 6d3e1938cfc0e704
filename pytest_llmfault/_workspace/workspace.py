"""`Workspace`: a stretch of work whose changes to files are undone when it ends."""

import atexit
import gc
import os
import stat
import sys
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, Self

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._workspace import changes, databases, overlay
from pytest_llmfault._workspace.callers import is_importing, is_tooling
from pytest_llmfault._workspace.changes import Change, unwatched
from pytest_llmfault._workspace.descriptors import disconnect, inode_of, open_for_writing, path_of
from pytest_llmfault._workspace.handles import HeldHandles, NewHandles
from pytest_llmfault._workspace.interrupts import uninterrupted
from pytest_llmfault._workspace.originals import status_of
from pytest_llmfault._workspace.undo_log import Layer, Run, Store

__tracebackhide__ = True

_STORE = ".llmfault-undo"
_NOT_FILES = ("/proc", "/sys")


class Workspace:
    """Use it as a context manager, or around a fork: `begin`, `enter_in_fork`, and then `end`.

    Workspaces nest, and each restores what was there when it began. `roots` gives the objects,
    beside modules, through which the application may keep a file open after the end.
    """

    def __init__(self, roots: Callable[[], Iterable[object]] = tuple) -> None:
        self.changed: set[str] = set()  # The undo log knows these only at the end.
        self._handles = NewHandles(roots)
        self._failure = ""

    @staticmethod
    def innermost() -> "Workspace":
        return _process.entered[-1]

    def __enter__(self) -> Self:
        self.begin()
        _process.enter(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end()
        if not isinstance(error, KeyboardInterrupt):
            self.raise_failure()

    def begin(self, *, for_fork: bool = False) -> None:
        with unwatched():
            if not _process.entered and open_for_writing():
                gc.collect()  # A connection that is garbage would count as one in use.
            self._layer = _process.new_layer()
            self._descriptors = open_for_writing()
            self._held = HeldHandles(self._descriptors)
            try:
                for path in self._held.file_paths:
                    _process.save(self._layer, path)
                for path in self._held.database_paths:
                    self._save_database(self._layer, path)
            except OSError as error:
                self.end()
                raise HarnessError(_cannot_save(path, error)) from None
            if for_fork:
                with suppress(OSError):  # Only an application that writes needs the store.
                    self._layer.run.open()

    def enter_in_fork(self) -> None:
        """From now on, all that this process changes is this workspace's."""
        _process.lasting, _process.own_overlays = self._layer, []
        _process.enter(self)

    def end(self) -> None:
        with uninterrupted(), unwatched():
            _process.leave(self)
            self._held.settle()
            self._handles.close_abandoned(self._descriptors)
            try:
                still_open = self._still_open()
                self.changed |= self._layer.restore(_process.overlays.values(), postpone=still_open)
                self.changed |= still_open
                self._held.rewind()
            finally:
                _process.release()

    def raise_failure(self) -> None:
        """The application may have swallowed the error by which one of its changes was stopped."""
        if self._failure:
            raise HarnessError(self._failure)

    def _still_open(self) -> set[str]:
        """The saved paths that have been opened since the start, and are not closed."""
        if not self._layer.saved:
            return set()
        inodes = {inode for _, inode in open_for_writing().items() - self._descriptors.items()}
        saved = self._layer.saved.values()
        found = {
            each.path for each in saved if not each.is_database and inode_of(each.path) in inodes
        }
        found -= {path for path in found if self._is_journal_of_one_in_use(path)}
        return found | {path + suffix for path in found for suffix in databases.JOURNALS}

    def _is_journal_of_one_in_use(self, path: str) -> bool:
        database = self._layer.saved.get(databases.without_suffix(path))
        return database is not None and database.is_database

    def before(self, path: str, change: Change) -> None:
        if overlay.is_inside(path, (*_NOT_FILES, _process.store_path)) or is_tooling():
            return
        layer = self._layer
        if is_importing() and not any(path in each._layer.saved for each in _process.entered):
            # A module is imported only once, and relies on the files that it made then.
            layer = _process.lasting or layer
        if layer is _process.lasting and overlay.is_inside(path, _process.own_overlays):
            self.changed.add(path)
            return
        try:
            self._save(layer, path, change)
        except OSError as error:
            if not (isinstance(error, PermissionError) and error.filename == path):
                self._failure = self._failure or _cannot_save(path, error)
            raise

    def connected(self, connection: Any) -> None:
        if not is_tooling():
            self._handles.note_connection(connection)

    def _save(self, layer: Layer, path: str, change: Change) -> None:
        if change is Change.DATABASE:
            self._save_database(layer, path)
            return
        if change is not Change.ENTRY and (status := status_of(path)):
            is_the_tests = (status.st_dev, status.st_ino) in self._descriptors.values()
            if not stat.S_ISREG(status.st_mode) or is_the_tests:
                return
        _process.save(layer, path)
        if change is Change.FILE_OBJECT:
            self._handles.note_file(path)

    def _save_database(self, layer: Layer, path: str) -> None:
        if path not in layer.saved:
            is_open_here = inode_of(path) in open_for_writing().values()
            # A database in WAL mode has this file for as long as any process has it open.
            is_in_use = os.path.exists(path) and (is_open_here or os.path.exists(f"{path}-shm"))
            _process.save(layer, path, is_database=is_in_use)
        if not layer.saved[path].is_database:
            for suffix in databases.JOURNALS:
                _process.save(layer, path + suffix)


class _Process:
    """What the workspaces of one process share. A fork inherits it."""

    def __init__(self) -> None:
        self.entered: list[Workspace] = []
        self.lasting: Layer | None = None  # It ends only with the process.
        self.store_path = ""
        # The folders of which this process has a private view, each with a name for that view.
        self.overlays: dict[str, str] = {}
        self.own_overlays: list[str] = []  # those that it did not inherit
        self.sockets: Collection[str] = ()
        self._open = 0
        self._pid = 0
        self._idle_since: int | None = None

    def new_layer(self) -> Layer:
        if self.lasting is None:
            self.store_path = _store_path()
            self.lasting, self._pid = Layer(Run(Store(self.store_path))), os.getpid()
            atexit.register(self._restore_at_exit)
        if not self._open:
            with suppress(OSError):  # If it matters, saving a file will fail too, and say why.
                self.lasting.run.store.recover()
        self._open += 1
        return Layer(self.lasting.run, self.entered[-1]._layer if self.entered else self.lasting)

    def enter(self, workspace: Workspace) -> None:
        self.entered.append(workspace)
        changes.watch(workspace)

    def leave(self, workspace: Workspace) -> None:
        if workspace in self.entered:
            self.entered.remove(workspace)
        if self.entered:
            changes.watch(self.entered[-1])
        else:
            changes.stop_watching()

    def release(self) -> None:
        """A workspace has ended. After the last, only files that are still open must wait."""
        self._open -= 1
        if self._open or self.lasting is None:
            return
        if self.lasting.saved:
            self._idle_since = os.stat(self.lasting.run.folder).st_mtime_ns
        else:
            atexit.unregister(self._restore_at_exit)
            run, self.lasting = self.lasting.run, None
            run.close()

    def save(self, layer: Layer, path: str, *, is_database: bool = False) -> None:
        if path not in layer.saved:
            views = (v for folder, v in self.overlays.items() if overlay.is_inside(path, [folder]))
            layer.save(path, is_database=is_database, overlay=next(views, ""))

    def mount_overlay(self, sockets: Collection[str]) -> None:
        assert self.lasting
        if sys.platform != "linux" or not self.lasting.run.exists:
            return
        # A file that is open would be written beneath the new overlay, and read through it.
        if any(overlay.is_inside(path_of(fd), self.overlays) for fd in open_for_writing()):
            return
        self.sockets = sockets
        # The store serves the paths outside the overlay too, so it must stay on the real disk.
        self.own_overlays = overlay.mount_over(
            self.overlays or _folders(), kept=[self.store_path, *sockets]
        )
        self.overlays |= dict.fromkeys(self.own_overlays, uuid.uuid4().hex)

    def _restore_at_exit(self) -> None:
        if self.lasting is None or os.getpid() != self._pid:
            return
        with unwatched():
            inodes = set(map(inode_of, self.lasting.saved))
            disconnect(fd for fd, inode in open_for_writing().items() if inode in inodes)
            # A program that is not a test session may have gone on to do real work with the files.
            self.lasting.run.close(None if "pytest" in sys.modules else self._idle_since)


_process = _Process()


def use_overlay(sockets: Collection[str] = ()) -> None:
    """In a new fork: leaves what it can to an overlay, where the kernel allows one.

    The Unix `sockets` stay reachable. Forks of this process share the overlay, unless they call
    this too.
    """
    with unwatched():
        _process.mount_overlay(sockets or _process.sockets)


def is_overlaid() -> bool:
    """Whether this process's working, home and temporary folders are all private to it."""
    return all(overlay.is_inside(folder, _process.overlays) for folder in _folders())


def _folders() -> set[str]:
    folders = os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir()
    return {os.path.realpath(folder) for folder in folders if os.path.isdir(folder)}


def _store_path() -> str:
    """The home folder comes first, since a restart may empty the temporary one."""
    home = os.path.realpath(os.path.expanduser("~"))
    if os.path.isdir(home) and os.access(home, os.W_OK):
        return os.path.join(home, _STORE)
    path = os.path.join(os.path.realpath(tempfile.gettempdir()), f"{_STORE}-{os.getuid()}")
    if (status := status_of(path)) and status.st_uid != os.getuid():
        raise HarnessError(f"{path} belongs to another user. Set HOME to a folder of your own.")
    return path


def _cannot_save(path: str, error: OSError) -> str:
    return (
        f"The application was stopped from changing {path}, since a copy could not be kept in "
        f"{_process.store_path}: {error.strerror or error}."
    )
