"""`Workspace`: a block of work whose changes to files are undone when it ends."""

import gc
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Self, cast

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._workspace import databases, overlay
from pytest_llmfault._workspace.callers import is_importing, is_tooling
from pytest_llmfault._workspace.changes import Change, unwatched
from pytest_llmfault._workspace.descriptors import inode_of, open_for_writing
from pytest_llmfault._workspace.handles import HeldHandles, NewHandles
from pytest_llmfault._workspace.interrupts import uninterrupted
from pytest_llmfault._workspace.originals import status_of
from pytest_llmfault._workspace.other_writers import WrittenByAnother
from pytest_llmfault._workspace.process import process
from pytest_llmfault._workspace.undo_log import Layer

__tracebackhide__ = True

_NOT_FILES = ("/proc", "/sys")


class Workspace:
    """Use it as a context manager, or around a fork: `begin`, `enter_in_fork`, and then `end`.

    Workspaces nest, and each restores what was there when it began. `roots` gives the objects,
    apart from modules, through which the application may keep a file open after the end.

    With `is_search`, the workspace surrounds all of an explorer's scenarios. It leaves the files
    that are already open to the workspaces of those scenarios.
    """

    def __init__(
        self,
        roots: Callable[[], Iterable[object]] = tuple,
        *,
        can_redo: bool = False,
        is_search: bool = False,
    ) -> None:
        # The paths that were changed. Most are added only when the workspace ends.
        self.changed: set[str] = set()
        self._handles = NewHandles(roots)
        self._failure = ""
        self._can_redo = can_redo
        self._is_search = is_search
        self._ended_as: Layer | None = None  # what `redo` puts back
        self._kept: set[str] = set()  # paths that the outer workspace is left to restore

    @staticmethod
    def innermost() -> "Workspace":
        return cast(Workspace, next(reversed(process.entered)))

    def __enter__(self) -> Self:
        self.begin()
        process.enter(self, self._layer)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end()
        if not isinstance(error, KeyboardInterrupt):
            self.raise_failure()

    def begin(self, *, for_fork: bool = False) -> None:
        with unwatched():
            if not process.entered and open_for_writing():
                gc.collect()  # A connection that is garbage would count as one in use.
            self._layer = process.new_layer()
            self._descriptors = open_for_writing()
            self._held = HeldHandles(
                {} if self._is_search else self._descriptors, self._layer.run.other_writers
            )
            try:
                for path in self._held.file_paths:
                    process.save(self._layer, path)
                for path in self._held.database_paths:
                    self._save_database(self._layer, path)
            except OSError as error:
                self.end()
                raise HarnessError(_cannot_save(path, error)) from None
        if for_fork:
            self.prepare_for_forks()

    def prepare_for_forks(self) -> None:
        with unwatched():
            with suppress(OSError):  # Only an application that writes needs the store.
                self._layer.run.open()
            # Fill this cache before forking, or each fork would search again.
            self._layer.run.other_writers.open_files  # noqa: B018

    def enter_in_fork(self) -> None:
        """From now on, every change that this process makes belongs to this workspace."""
        if process.lasting is not self._layer:  # Otherwise the parent's overlays end with it.
            process.lasting, process.own_overlays = self._layer, []
        process.enter(self, self._layer)

    def end(self) -> None:
        with uninterrupted(), unwatched():
            process.leave(self)
            self._held.settle()
            self._handles.close_abandoned(self._descriptors)
            try:
                still_open = self._still_open() | self._kept
                self._note_ending()
                self.changed |= self._layer.restore(process.overlays.values(), postpone=still_open)
                self.changed |= still_open
                self._held.rewind()
            finally:
                process.release()

    def redo(self) -> bool:
        """Makes this ended workspace's changes again, to last until the process exits.

        That is for an application which sets up its files once, and remembers that it has. Returns
        whether there were any.
        """
        ended_as, self._ended_as = self._ended_as, None
        if ended_as is None or not self.changed:
            return False
        outer = Workspace.innermost()
        with unwatched():
            for path, original in ended_as.saved.items():
                process.save(outer._layer, path, is_database=original.is_database)
            outer._kept.update(ended_as.saved)
            ended_as.apply(ended_as.name)
        return True

    def _note_ending(self) -> None:
        saved = self._layer.saved
        process.removed_folders.update(p for p in saved if not saved[p].mode and os.path.isdir(p))
        if self._can_redo and saved:
            # The entries are saved under an overlay name that no real overlay has, so only `redo`
            # puts them back.
            layer = Layer(self._layer.run, self._layer.outer)
            with suppress(OSError):
                for path, original in saved.items():
                    layer.save(path, is_database=original.is_database, overlay=layer.name)
                self._ended_as = layer

    def raise_failure(self) -> None:
        """Raises the error that stopped a change, in case the application swallowed it."""
        if self._failure:
            raise HarnessError(self._failure)

    def _still_open(self) -> set[str]:
        """The saved paths that have been opened since the start, and are not closed."""
        if not self._layer.saved:
            return set()
        inodes = {inode for _, inode in open_for_writing().items() - self._descriptors.items()}
        saved = self._layer.saved.values()
        found = {
            original.path
            for original in saved
            if not original.is_database and inode_of(original.path) in inodes
        }
        found -= {path for path in found if self._is_journal_of_open_database(path)}
        return found | {path + suffix for path in found for suffix in databases.JOURNALS}

    def _is_journal_of_open_database(self, path: str) -> bool:
        database = self._layer.saved.get(databases.without_suffix(path))
        return database is not None and database.is_database

    def before(self, path: str, change: Change) -> None:
        if overlay.is_inside(path, (*_NOT_FILES, process.store_path)) or is_tooling():
            return
        for follower in process.followers:
            follower(path)
        layer = self._layer
        if is_importing() and not any(
            path in entered.saved for entered in process.entered.values()
        ):
            # A module is imported only once, and relies on the files that it made then.
            layer = process.lasting or layer
        if layer is process.lasting and overlay.is_inside(path, process.own_overlays):
            self.changed.add(path)
            return
        try:
            if change is not Change.ENTRY:
                self._recreate_folder(os.path.dirname(path))
            self._save(layer, path, change)
        except OSError as error:
            if not (isinstance(error, PermissionError) and error.filename == path):
                self._failure = self._failure or _cannot_save(path, error)
            raise

    def connected(self, connection: Any) -> None:
        if not is_tooling():
            self._handles.note_connection(connection)

    def _recreate_folder(self, folder: str) -> None:
        """Recreates a folder that we removed, if the application writes into it.

        The application remembers having made the folder, and will not make it again.
        """
        is_ours = any(folder in layer.saved for layer in process.entered.values())
        if folder in process.removed_folders and not is_ours and not os.path.lexists(folder):
            assert process.lasting
            self._recreate_folder(os.path.dirname(folder))
            process.save(process.lasting, folder)
            os.mkdir(folder)

    def _save(self, layer: Layer, path: str, change: Change) -> None:
        if change is Change.DATABASE:
            self._save_database(layer, path)
            return
        if change is not Change.ENTRY and (status := status_of(path)):
            is_the_tests = (status.st_dev, status.st_ino) in self._descriptors.values()
            if not stat.S_ISREG(status.st_mode) or is_the_tests:
                return
        process.save(layer, path)
        if change is Change.FILE_OBJECT:
            self._handles.note_file(path)

    def _save_database(self, layer: Layer, path: str) -> None:
        if path not in layer.saved:
            is_open_here = inode_of(path) in open_for_writing().values()
            # A database in WAL mode has this file for as long as any process has it open.
            is_in_use = os.path.exists(path) and (is_open_here or os.path.exists(f"{path}-shm"))
            process.save(layer, path, is_database=is_in_use)
        if not layer.saved[path].is_database:
            for suffix in databases.JOURNALS:
                process.save(layer, path + suffix)


def _cannot_save(path: str, error: OSError) -> str:
    if isinstance(error, WrittenByAnother):
        return (
            f"The application was stopped from changing {path}, since {error}. Restoring the file "
            "would undo that program's work. Stop it, or give the application another file."
        )
    return (
        f"The application was stopped from changing {path}, since a copy could not be kept in "
        f"{process.store_path}: {error.strerror or error}."
    )
