"""Colour, for a terminal that wants it."""

import os
import sys
from typing import Literal, TextIO

Style = Literal["bold", "red", "green", "yellow"]
_CODES: dict[Style, int] = {"bold": 1, "red": 31, "green": 32, "yellow": 33}


def paint(text: str, style: Style, stream: TextIO | None = None) -> str:
    """`text` as it should be written to `stream`, which is standard output unless given."""
    unwanted = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if unwanted or not (stream or sys.stdout).isatty():
        return text
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m"
