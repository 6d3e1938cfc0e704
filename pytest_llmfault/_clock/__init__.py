"""Simulated time. Knows nothing of LLMs; docs/time.md describes the rules and their limits."""

from .base import Aborted, Clock, Stack, Stuck, lineage
from .frames import local_of, outwards, top_frames
from .patching import Patches, private, unsupported
from .real import RealClock, real_monotonic, real_sleep
from .simulated import SimulatedClock, is_from_earlier_clock, work_is_left
from .waits import as_leftover, refuse_leftover

__all__ = [
    "Aborted",
    "Clock",
    "Patches",
    "RealClock",
    "SimulatedClock",
    "Stack",
    "Stuck",
    "as_leftover",
    "is_from_earlier_clock",
    "lineage",
    "local_of",
    "outwards",
    "private",
    "real_monotonic",
    "real_sleep",
    "refuse_leftover",
    "top_frames",
    "unsupported",
    "work_is_left",
]
