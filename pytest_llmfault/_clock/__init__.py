"""Simulated time. Knows nothing of LLMs; docs/time.md describes the rules and their limits."""

from .base import Aborted, Clock, lineage
from .real import RealClock, real_monotonic, real_sleep
from .simulated import SimulatedClock, work_is_left
from .waits import as_leftover, refuse_leftover

__all__ = [
    "Aborted",
    "Clock",
    "RealClock",
    "SimulatedClock",
    "as_leftover",
    "lineage",
    "real_monotonic",
    "real_sleep",
    "refuse_leftover",
    "work_is_left",
]
