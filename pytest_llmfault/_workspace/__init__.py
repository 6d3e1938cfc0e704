"""Keeps the user's files as they were. Knows nothing of LLMs; docs/safety.md states the limits."""

from .audit_events import hearing_every_event, listen
from .callers import is_importing
from .command_files import CommandFiles
from .handles import every_file_object, flush
from .interrupts import SIGNALS, Interrupts, Terminated, received_interrupt, uninterrupted
from .overlay import leave_network
from .process import has_own_files, is_overlaid, is_private, use_overlay
from .workspace import Workspace
from .written import WrittenFiles

__all__ = [
    "SIGNALS",
    "CommandFiles",
    "Interrupts",
    "Terminated",
    "Workspace",
    "WrittenFiles",
    "every_file_object",
    "flush",
    "has_own_files",
    "hearing_every_event",
    "is_importing",
    "is_overlaid",
    "is_private",
    "leave_network",
    "listen",
    "received_interrupt",
    "uninterrupted",
    "use_overlay",
]
