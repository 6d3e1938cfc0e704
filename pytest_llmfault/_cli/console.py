"""What the commands share: exit statuses, usage errors and colour."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import TextIO

from pytest_llmfault._safety.text import SafeMessage


class Exit(IntEnum):
    CLEAN = 0
    FINDINGS = 1
    USAGE = 2  # also for a full disk, or any other reason why the work could not be done
    # These are the statuses that a shell reports for SIGINT, SIGPIPE and SIGTERM.
    INTERRUPTED = 130
    BROKEN_PIPE = 141
    TERMINATED = 143


class UsageError(SafeMessage, Exception):
    """The user's mistake, shown without a traceback."""


class InternalError(SafeMessage, Exception):
    """A bug of ours in another process. Its message is the traceback."""


_CODES = {"bold": 1, "red": 31, "green": 32, "yellow": 33}


def paint(text: str, style: str, stream: TextIO | None = None) -> str:
    """Styles `text` if `stream`, which is standard output by default, can show it."""
    unwanted = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if unwanted or not (stream or sys.stdout).isatty():
        return text
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a failure to write `path` as the user's mistake."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
