"""Writes a file all at once or not at all."""

import os
import shutil
import uuid
from pathlib import Path


def replace_file(path: Path, data: bytes) -> None:
    """Keeps the file's permissions, and writes through a symbolic link, not over it."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # Not `tempfile`, whose files only their owner may read.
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
