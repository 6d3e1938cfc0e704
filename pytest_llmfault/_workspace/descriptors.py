"""The files that this process has open, by their descriptors."""

import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress

Inode = tuple[int, int]  # a device, and a file's number on it
_LONGEST_PATH = 1024
ours: set[int] = set()  # Descriptors that the undo log itself holds open.


def inode_of(path: str | int) -> Inode | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        path = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_LONGEST_PATH))
        return os.fsdecode(path.partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{descriptor}")


def open_for_writing() -> dict[int, Inode]:
    """The regular files open for writing, except deleted files and the standard streams."""
    if sys.platform == "win32":
        return {}  # Windows itself refuses to remove a file that is open.
    import fcntl

    found = {}
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - ours:
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            status = os.fstat(descriptor)
            is_named = descriptor > 2 and stat.S_ISREG(status.st_mode) and status.st_nlink
            if is_named and fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                found[descriptor] = status.st_dev, status.st_ino
    return found


def disconnect(descriptors: Iterable[int]) -> None:
    """Sends later writes to the null device.

    The descriptors are not closed, because their numbers would be reused for other files.
    """
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in descriptors:
        os.dup2(nowhere, descriptor, inheritable=False)
    os.close(nowhere)


def park(descriptor: int) -> int:
    """Disconnects a descriptor for a while. Returns what `unpark` needs."""
    ours.add(parked := os.dup(descriptor))
    disconnect([descriptor])
    return parked


def unpark(parked: int, descriptor: int | None) -> None:
    """`descriptor` is None if it has been closed meanwhile."""
    if descriptor is not None:
        os.dup2(parked, descriptor, inheritable=False)
    ours.discard(parked)
    os.close(parked)
