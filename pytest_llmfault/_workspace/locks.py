"""Locks between processes, which are released when the process that holds them ends."""

import os
import sys

from pytest_llmfault._workspace.descriptors import inode_of


def lock(path: str, *, wait: bool) -> int | None:
    """Makes and locks a file. Closing the descriptor unlocks it. None if it is locked already."""
    while True:
        try:
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
        except FileNotFoundError:
            continue  # The lock's previous holder has just removed the folder.
        is_ours = False
        try:
            _take(descriptor, wait)
            # The lock's previous holder may have removed the file while we waited.
            is_ours = inode_of(descriptor) == inode_of(path)
        except (BlockingIOError, PermissionError):
            return None
        finally:
            if not is_ours:
                os.close(descriptor)
        if is_ours:
            return descriptor


def _take(descriptor: int, wait: bool) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
