"""Reads the frames of other threads, which is safe only while no garbage is collected.

CPython 3.11 may collect whenever it makes an object, even halfway through reading a frame. A
finalizer then lets the frame's thread run on and free it, which crashes the process. Freeing a
`threading.local` while the threads are being listed hangs the process instead.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def _no_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def top_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame."""
    with _no_collection():
        return sys._current_frames()


def outwards(frame: FrameType | None) -> list[FrameType]:
    """The frame, and then each of its callers."""
    frames = []
    with _no_collection():
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
    return frames


def local_of(frame: FrameType, name: str) -> Any:
    """The value of a local variable, or None if it has none."""
    with _no_collection():
        return frame.f_locals.get(name)
