"""What was at a path before a change, and how to put it back."""

import errno
import filecmp
import os
import shutil
import stat
from contextlib import suppress
from dataclasses import dataclass

from pytest_llmfault._workspace import databases

_NOTHING_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_LARGE = 1 << 20
# A file this new may be written again with no change to its modification time, because file systems
# round times: FAT to two seconds.
_SETTLED_NS = 2 * 10**9


@dataclass(frozen=True)
class OriginalPath:
    """A path's type and attributes. A file's content is kept apart, in `Copies`."""

    path: str
    mode: int = 0  # as in `st_mode`, and 0 if nothing was there
    owner: tuple[int, int] = (0, 0)
    times: tuple[int, int] = (0, 0)  # of the last access and the last modification, in ns
    inode: tuple[int, int] = (0, 0)
    link_target: str = ""
    copies: str = ""  # The name of the file's `Copies`.
    # For a large file: sizes and times that will show a change, with no need to read it.
    version: str = ""
    is_database: bool = False  # It was in use, so SQLite made the copy, and must write it back.
    overlay: str = ""  # If set, the path is the one seen inside that overlay, not the real one.


@dataclass(frozen=True)
class Copies:
    """Where a file's original is kept.

    `content` is a copy of its bytes. `hard_link` keeps its inode, so that its other names and its
    open handles still refer to it after a restore.
    """

    content: str
    hard_link: str

    @classmethod
    def at(cls, folder: str, name: str) -> "Copies":
        return cls(os.path.join(folder, f"{name}.content"), os.path.join(folder, f"{name}.link"))


def status_of(path: str) -> os.stat_result | None:
    """The `lstat` of a path. None if it is absent, or if one of its folders is now a link.

    A path that we have no permission to look at raises an error. If it were taken to be absent, it
    would be removed later.
    """
    parent = os.path.dirname(path)
    try:
        return os.lstat(path) if os.path.realpath(parent) == parent else None
    except OSError as error:
        if error.errno in _NOTHING_THERE:
            return None
        raise


def version_of(path: str, now_ns: int | None = None) -> str:
    """A key that changes when the file does, made of its inode, size and modification time.

    It is empty for a file that is small enough to compare directly, and for one so new that a write
    may not change its time.
    """
    found = [status for status in map(status_of, (path, f"{path}-wal")) if status]
    if sum(status.st_size for status in found) < _LARGE:
        return ""
    if now_ns and any(status.st_mtime_ns > now_ns - _SETTLED_NS for status in found):
        return ""
    return "-".join(f"{s.st_dev}-{s.st_ino}-{s.st_size}-{s.st_mtime_ns}" for s in found)


def put_back(original: OriginalPath, copies: Copies) -> bool:
    """Returns whether the path had changed. A folder stays writable until `set_attributes`."""
    path, now = original.path, status_of(original.path)
    parent = status_of(os.path.dirname(path))
    if parent is None or not stat.S_ISDIR(parent.st_mode):
        # It was inside a folder that the run had made, and was removed with that folder.
        return False
    is_replaced = not _is_same_entry(original, now)
    if is_replaced:
        remove(path)
        _recreate(original, copies)
    if stat.S_ISDIR(original.mode):
        _allow(path, stat.S_IRWXU)
    is_rewritten = stat.S_ISREG(original.mode) and _rewrite(original, copies)
    return is_replaced or is_rewritten or (now is not None and now.st_mode != original.mode)


def set_attributes(original: OriginalPath) -> None:
    path, now = original.path, status_of(original.path)
    if now is None or not (stat.S_ISREG(original.mode) or stat.S_ISDIR(original.mode)):
        return
    # If we may not change the owner, the application could not either.
    with suppress(PermissionError):
        if (now.st_uid, now.st_gid) != original.owner:
            os.chown(path, *original.owner)
    with suppress(PermissionError):
        if now.st_mode != original.mode:
            os.chmod(path, stat.S_IMODE(original.mode))
        # A database's connections may have moved data between the file and its journal.
        if now.st_mtime_ns != original.times[1] and not original.is_database:
            os.utime(path, ns=original.times)


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        _allow(path, stat.S_IRWXU)
        for name in os.listdir(path):
            remove(os.path.join(path, name))
        os.rmdir(path)
    elif os.path.lexists(path):
        os.unlink(path)


def last_change_ns(path: str) -> int:
    """When the path last changed, or anything that `remove` would remove with it."""
    times = [0]
    with suppress(OSError):
        if status := status_of(path):
            times.append(status.st_ctime_ns)
            names = os.listdir(path) if stat.S_ISDIR(status.st_mode) else []
            times += (last_change_ns(os.path.join(path, name)) for name in names)
    return max(times)


def _is_same_entry(original: OriginalPath, now: os.stat_result | None) -> bool:
    if now is None or stat.S_IFMT(now.st_mode) != stat.S_IFMT(original.mode):
        return now is None and not original.mode
    if stat.S_ISLNK(original.mode):
        return os.readlink(original.path) == original.link_target
    return stat.S_ISDIR(original.mode) or (now.st_dev, now.st_ino) == original.inode


def _recreate(original: OriginalPath, copies: Copies) -> None:
    if stat.S_ISDIR(original.mode):
        os.mkdir(original.path)
    elif stat.S_ISLNK(original.mode):
        os.symlink(original.link_target, original.path)
    elif original.mode and os.path.exists(copies.hard_link):
        os.link(copies.hard_link, original.path)
    elif stat.S_ISREG(original.mode):
        os.close(os.open(original.path, os.O_CREAT | os.O_WRONLY, stat.S_IRUSR | stat.S_IWUSR))
    elif stat.S_ISFIFO(original.mode):
        os.mkfifo(original.path)


def _rewrite(original: OriginalPath, copies: Copies) -> bool:
    path = original.path
    if original.version and original.version == version_of(path):
        return False
    _allow(path, stat.S_IRUSR)
    if original.is_database:
        current = f"{copies.content}.now"
        remove(current)
        if databases.copy(path, current):
            return not _is_equal(current, copies.content) and databases.copy(copies.content, path)
        for suffix in databases.JOURNALS:  # The application has overwritten it with something else.
            remove(path + suffix)
    elif _is_equal(path, copies.content):
        return False
    _allow(path, stat.S_IWUSR)
    shutil.copyfile(copies.content, path)
    return True


def _is_equal(one: str, other: str) -> bool:
    filecmp.clear_cache()  # The cache compares only sizes and times, so it can miss a change.
    return filecmp.cmp(one, other, shallow=False)


def _allow(path: str, permissions: int) -> None:
    mode = stat.S_IMODE(os.stat(path).st_mode)
    if mode & permissions != permissions:
        with suppress(PermissionError):
            os.chmod(path, mode | permissions)
