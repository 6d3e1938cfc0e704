"""What the workspaces of one process share: its run in the undo log, and its overlays."""

import atexit
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress

from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._workspace import changes, overlay
from pytest_llmfault._workspace.changes import Watcher, unwatched
from pytest_llmfault._workspace.descriptors import disconnect, inode_of, open_for_writing, path_of
from pytest_llmfault._workspace.originals import status_of
from pytest_llmfault._workspace.other_writers import OtherWriters
from pytest_llmfault._workspace.undo_log import Layer, ProcessLog, Store

__tracebackhide__ = True

_STORE = ".llmfault-undo"
_PYTEST_VARIABLES = ("PYTEST_VERSION", "PYTEST_CURRENT_TEST")  # Before 8.2 it sets only the second.


class ProcessState:
    """The workspaces and overlays of this process. A fork inherits the one instance."""

    def __init__(self) -> None:
        self.entered: dict[Watcher, Layer] = {}  # the workspaces, from the outside in
        # The outermost layer, which is restored only when the process ends.
        self.lasting: Layer | None = None
        self.store_path = ""
        # The folders of which this process has a private view, each with a name for that view.
        self.overlays: dict[str, str] = {}
        # The overlays that this process mounted, and did not inherit.
        self.own_overlays: list[str] = []
        # For each overlay, a descriptor of the folder that holds what is written in it.
        self.upper_folders: dict[str, int] = {}
        # These are told of each path before it is changed.
        self.followers: list[Callable[[str], None]] = []
        self.sockets: Collection[str] = ()
        # Folders that the application made in a workspace, and that we then removed.
        self.removed_folders: set[str] = set()
        self._open = 0
        self._pid = 0
        self._idle_since: int | None = None

    def new_layer(self) -> Layer:
        if self.lasting is None:
            self.store_path = _store_path()
            self.lasting, self._pid = Layer(ProcessLog(Store(self.store_path))), os.getpid()
            atexit.register(self._restore_at_exit)
        if not self._open:
            self.lasting.run.other_writers = OtherWriters()
            with suppress(OSError):  # If it matters, saving a file will fail too, and say why.
                self.lasting.run.store.recover()
        self._open += 1
        return Layer(self.lasting.run, next(reversed(self.entered.values()), self.lasting))

    def enter(self, workspace: Watcher, layer: Layer) -> None:
        self.entered[workspace] = layer
        changes.watch(workspace)

    def leave(self, workspace: Watcher) -> None:
        self.entered.pop(workspace, None)
        if self.entered:
            changes.watch(next(reversed(self.entered)))
        else:
            changes.stop_watching()

    def release(self) -> None:
        """Notes that a workspace has ended.

        After the last workspace the undo log is closed, unless some files could not be restored
        yet. Those are restored when the process exits.
        """
        self._open -= 1
        if self._open or self.lasting is None:
            return
        if self.lasting.saved:
            # A program that is not a test session may go on to do real work with the files.
            # That pytest has been imported tells nothing, since time-machine imports it.
            if not any(name in os.environ for name in _PYTEST_VARIABLES):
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
        # The store also holds originals of paths outside the overlay, so it must stay on the disk.
        self.adopt_overlays(
            overlay.mount_over(self.overlays or _folders(), kept=[self.store_path, *sockets])
        )

    def adopt_overlays(self, upper_folders: dict[str, int]) -> None:
        self.own_overlays = list(upper_folders)
        self.upper_folders |= upper_folders
        self.overlays |= dict.fromkeys(self.own_overlays, uuid.uuid4().hex)

    def _restore_at_exit(self) -> None:
        if self.lasting is None or os.getpid() != self._pid:
            return
        with unwatched():
            saved = self.lasting.saved.values()
            inodes = {inode_of(original.path) for original in saved if not original.is_database}
            disconnect(fd for fd, inode in open_for_writing().items() if inode in inodes)
            self.lasting.run.close(self._idle_since)


process = ProcessState()


def use_overlay(sockets: Collection[str] = ()) -> None:
    """In a new fork: sends changes to an overlay, where the kernel allows one.

    The Unix `sockets` stay reachable. Forks of this process share the overlay, unless they call
    this too.
    """
    with unwatched():
        process.mount_overlay(sockets or process.sockets)


def is_overlaid() -> bool:
    """Whether this process's working, home and temporary folders are all private to it."""
    return all(overlay.is_inside(folder, process.overlays) for folder in _folders())


def is_private(path: str) -> bool:
    """Whether the path is in an overlay that this process mounted, and no sibling can see."""
    return overlay.is_inside(path, process.own_overlays)


def has_own_files() -> bool:
    """Like `is_overlaid`, but an overlay that was inherited does not count."""
    return all(map(is_private, _folders()))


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
