"""Shows on standard error that work is going on."""

import sys
from typing import Self


class ProgressLine:
    """On a terminal, one line that is redrawn and then erased. Elsewhere, a line for each stage."""

    def __init__(self) -> None:
        self._stream = sys.stderr  # before the application's output is sent elsewhere
        self._shown = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._stream.isatty():
            self._draw("")

    def __call__(self, stage: str, scenarios: int) -> None:
        if self._stream.isatty():
            self._draw(f"{stage}... {scenarios} scenarios" if scenarios else f"{stage}...")
        elif stage != self._shown:
            self._shown = stage
            print(f"{stage}...", file=self._stream, flush=True)

    def _draw(self, text: str) -> None:
        print(f"\r{text:<{len(self._shown)}}\r", end="", file=self._stream, flush=True)
        self._shown = text
