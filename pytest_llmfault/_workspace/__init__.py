"""Keeps the user's files as they were. Knows nothing of LLMs; docs/safety.md states the limits."""

from .audit_events import listen
from .callers import is_importing
from .handles import every_file_object, flush
from .interrupts import uninterrupted
from .overlay import leave_network
from .process import is_overlaid, use_overlay
from .workspace import Workspace

__all__ = [
    "Workspace",
    "every_file_object",
    "flush",
    "is_importing",
    "is_overlaid",
    "leave_network",
    "listen",
    "uninterrupted",
    "use_overlay",
]
