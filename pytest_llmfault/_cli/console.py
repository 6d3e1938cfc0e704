"""What the commands share: exit statuses, usage errors, colour and progress."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import TextIO

from pytest_llmfault._clock import real_monotonic
from pytest_llmfault._safety.text import SafeMessage, plain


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


_SECONDS_BETWEEN_LINES = 15
_CODES = {"bold": 1, "red": 31, "green": 32, "yellow": 33}


def paint(text: str, style: str, stream: TextIO | None = None) -> str:
    """Styles `text` if `stream`, which is standard output by default, can show it."""
    unwanted = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if unwanted or not (stream or sys.stdout).isatty():
        return text
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m"


class ProgressLine:
    """Redraws one line on a terminal and then erases it. Elsewhere it writes one now and then."""

    def __init__(self) -> None:
        self._stream = sys.stderr  # It is taken before the application's output is redirected.
        self._shown = ""
        self._next_line_at = 0.0

    def close(self) -> None:
        if self._stream.isatty():
            self._draw("")

    def __call__(self, phase: str, scenarios: int, seconds_left: float | None = None) -> None:
        text = f"{plain(phase)}..."
        if scenarios:
            text += f" {scenarios} scenarios"
        if seconds_left is not None:
            text += f", about {math.ceil(seconds_left)} s left"
        if self._stream.isatty():
            self._draw(text)
        elif phase != self._shown or real_monotonic() > self._next_line_at:
            self._shown, self._next_line_at = phase, real_monotonic() + _SECONDS_BETWEEN_LINES
            print(text, file=self._stream, flush=True)

    def say(self, line: str) -> None:
        """Writes a line that stays."""
        self.close()
        print(plain(line), file=self._stream, flush=True)

    def _draw(self, text: str) -> None:
        print(f"\r{text:<{len(self._shown)}}\r", end="", file=self._stream, flush=True)
        self._shown = text


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a failure to write `path` as the user's mistake."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
