"""Writes a file all at once or not at all."""

import os
import shutil
import tempfile
import uuid
from pathlib import Path


def check_writable(path: Path) -> None:
    """Raises the `OSError` that `replace_file` would raise later, and leaves the file as it is."""
    if _is_stream(path):
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists():
        target.open("a").close()
    tempfile.TemporaryFile(dir=target.parent).close()


def _is_stream(path: Path) -> bool:
    """Whether the path names a pipe or a device, such as /dev/null, which we must not replace."""
    return path.is_fifo() or path.is_char_device()


def replace_file(path: Path, data: bytes) -> None:
    """Keeps the file's permissions, and writes through a symbolic link, not over it."""
    if _is_stream(path):
        path.write_bytes(data)
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # `tempfile` would make a file that only its owner may read.
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
