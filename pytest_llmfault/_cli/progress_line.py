"""Shows the audit's progress on standard error."""

import math
import sys

from pytest_llmfault._clock import real_monotonic
from pytest_llmfault._safety.text import plain

_SECONDS_BETWEEN_LINES = 15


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
