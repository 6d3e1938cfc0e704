"""Notices files that another program writes, since restoring them would undo its work."""

import functools
import os
import stat
from contextlib import suppress

from pytest_llmfault._workspace.originals import status_of


class WrittenByAnother(OSError):
    pass


class OtherWriters:
    """What is known about the writes of other programs during one search."""

    def __init__(self) -> None:
        # The modification time of each file just after we restored it.
        self._left_as: dict[str, int] = {}

    def note_restored(self, path: str) -> None:
        # Under xdist, other workers run ordinary tests meanwhile. Their writes are not the user's
        # data, and must not be mistaken for another program's.
        with suppress(OSError):
            status = None if _is_xdist_worker() else status_of(path)
            if status and stat.S_ISREG(status.st_mode):
                self._left_as[path] = status.st_mtime_ns

    def require_none(self, path: str) -> None:
        if pid := self.open_files.get(path):
            raise WrittenByAnother(f"process {pid} has it open for writing")
        status = status_of(path) if path in self._left_as else None
        if status and status.st_mtime_ns != self._left_as[path]:
            raise WrittenByAnother("another program writes to it, and may have lost some writes")

    @functools.cached_property
    def open_files(self) -> dict[str, int]:
        """The files that processes outside this run have open for writing, on Linux only."""
        root = os.getppid() if _is_xdist_worker() else os.getpid()
        found: dict[str, int] = {}
        with suppress(OSError):
            for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
                if (paths := _open_for_writing(pid)) and not _descends_from(pid, root):
                    found |= dict.fromkeys(paths, pid)
        return found


def _is_xdist_worker() -> bool:
    return "PYTEST_XDIST_WORKER" in os.environ


def _open_for_writing(pid: int) -> list[str]:
    paths = []
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in links:
            with suppress(OSError):  # A link's own mode says how its file was opened.
                if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    paths.append(os.readlink(link))
    return paths


def _descends_from(pid: int, root: int) -> bool:
    while pid not in (0, root):
        try:
            with open(f"/proc/{pid}/stat", "rb") as status:
                pid = int(status.read().rpartition(b")")[2].split()[1])
        except OSError:
            return False
    return pid == root
