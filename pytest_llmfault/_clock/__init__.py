"""Simulated time. Knows nothing of LLMs; docs/time.md describes the rules and their limits."""

from .base import Aborted, Clock, lineage
from .real import RealClock, real_monotonic, real_sleep
from .simulated import SimulatedClock

__all__ = [
    "Aborted",
    "Clock",
    "RealClock",
    "SimulatedClock",
    "lineage",
    "real_monotonic",
    "real_sleep",
]
