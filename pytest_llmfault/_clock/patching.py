"""Helpers for the patches, which are made once and do nothing while no clock is open."""

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

# Code that times the test itself, or waits for other processes, lives in real time.
_REAL_TIME_PACKAGES = frozenset(
    {
        "_pytest",
        "coverage",
        "execnet",
        "hypothesis",
        "multiprocessing",
        "psutil",
        "pytest_benchmark",
        "pytest_timeout",
        "subprocess",
        "trio",
        "xdist",
    }
)
_REAL_TIME_MODULES = frozenset({"asyncio.unix_events", "concurrent.futures.process"})


@functools.cache
def keeps_real_time(module: str | None) -> bool:
    """Whether the module of that name is left out of the simulation."""
    if module is None:
        return False
    return module in _REAL_TIME_MODULES or module.partition(".")[0] in _REAL_TIME_PACKAGES


def module_of(frame: FrameType | None) -> str | None:
    """The name of the module whose code a frame runs."""
    return None if frame is None else frame.f_globals.get("__name__")


def wrap(owner: type, name: str, factory: Callable[[Any], Callable[..., Any]]) -> None:
    """Replace a method by what `factory` makes of it."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(factory(original)))
