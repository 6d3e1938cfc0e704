"""Keeps an application from starting programs, whose changes could not be undone.

This applies while the application is confined, and in an explorer's run after a tool call or
another reply that the search has made up.
"""

import errno
import functools
import multiprocessing.process
import os
import sys
from typing import Any

from pytest_llmfault._clock import outwards
from pytest_llmfault._model.errors import Inapplicable
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._transports.patches import active_provider, before
from pytest_llmfault._workspace import is_importing, is_overlaid, listen

__tracebackhide__ = True

# Python's audit events, each with the position of the program among its arguments.
_EVENTS = {
    "os.exec": 0,
    "os.posix_spawn": 0,
    "os.spawn": 1,
    "os.startfile": 0,
    "os.system": 0,
    "subprocess.Popen": 1,
}
# Modules that may start programs. They only ask about the machine, as SDKs do for their headers, or
# are our own.
_HARMLESS = ("platform", "uuid", "ctypes.util", "pytest_llmfault._workspace.guardian")


def install() -> None:
    for event, position in _EVENTS.items():
        listen(event, functools.partial(_check_event, position))
    before(multiprocessing.process.BaseProcess, "start", lambda _: _check("multiprocessing"))


def _check_event(position: int, *arguments: Any) -> None:
    _check(arguments[position])


def _check(command: Any) -> None:
    provider = active_provider()
    if provider is None:
        return
    confinement, attempts = provider.outside.confinement, provider.journal.attempts
    follows_our_reply = provider.replies.has_made_one_up or any(map(_makes_up_a_call, attempts))
    if not (confinement or (provider.outside.is_repeated and follows_our_reply)):
        return
    modules = (frame.f_globals.get("__name__") for frame in outwards(sys._getframe()))
    if is_importing() or any(module in _HARMLESS for module in modules):
        return
    name = _program_in(command)
    refusal = PermissionError(errno.EPERM, f"pytest-llmfault refused to start {name}")
    if confinement is None:
        provider.outside.refused_programs.add(name)
        # Whatever the application does next is caused by our refusal, so the run is not judged.
        provider.note_error(Inapplicable(f"A made-up reply may have led to starting {name}."))
        raise refusal
    provider.outside.programs[name] = None
    if confinement.allows_subprocess or is_overlaid():
        return
    if not confinement.is_audit:
        provider.refuse(
            f"Refused to start {name}, since what a subprocess does to your files cannot be "
            "undone. If it is harmless, write llmfault.confine(allow_subprocess=True)."
        )
    raise refusal


def _program_in(command: Any) -> str:
    """The program's name, without arguments and variables, since those may hold secrets."""
    parts = list(command) if isinstance(command, list | tuple) else [command]
    if parts[:2] == ["/bin/sh", "-c"]:  # This is what `shell=True` makes of a command.
        parts = parts[2:]
    command_line = os.fsdecode(parts[0]) if parts else ""
    words = [word for word in command_line.split() if "=" not in word]
    return os.path.basename(words[0]) if words else "a program"


def _makes_up_a_call(attempt: Attempt) -> bool:
    """Whether a fault has the model call a tool that the healthy reply does not."""
    if attempt.fault is None or attempt.reply is None:
        return False
    meant = {call.name for call in attempt.intact.tool_calls} if attempt.intact else set()
    return any(call.name not in meant for call in attempt.reply.tool_calls)
