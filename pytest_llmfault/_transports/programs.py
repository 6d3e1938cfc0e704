"""Keeps a confined application from starting programs, whose changes could not be undone."""

import errno
import functools
import multiprocessing.process
import os
import sys
from typing import Any

from pytest_llmfault._clock import outwards
from pytest_llmfault._transports.patches import active_provider, before
from pytest_llmfault._workspace import is_importing, is_overlaid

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
# These run programs only to ask about the machine, as SDKs do for their headers, or are ours.
_HARMLESS = ("platform", "uuid", "ctypes.util", "pytest_llmfault._workspace.guardian")


def install() -> None:
    _install_hook()
    before(multiprocessing.process.BaseProcess, "start", lambda _: _check("multiprocessing"))


@functools.cache  # A hook cannot be removed.
def _install_hook() -> None:
    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            _check(arguments[_EVENTS[event]])

    sys.addaudithook(hear)


def _check(command: Any) -> None:
    provider = active_provider()
    if provider is None or (confinement := provider.outside.confinement) is None:
        return
    modules = (frame.f_globals.get("__name__") for frame in outwards(sys._getframe()))
    if is_importing() or any(module in _HARMLESS for module in modules):
        return
    # The arguments are left out, since they may hold secrets.
    first = command[0] if isinstance(command, list | tuple) else command
    words = [word for word in os.fsdecode(first).split() if "=" not in word]
    name = os.path.basename(words[0]) if words else "a program"
    provider.outside.programs[name] = None
    if confinement.allows_subprocess or is_overlaid():
        return
    if not confinement.is_audit:
        provider.refuse(
            f"Refused to start {name}, since what a subprocess does to your files cannot be "
            "undone. If it is harmless, write llmfault.confine(allow_subprocess=True)."
        )
    raise PermissionError(errno.EPERM, f"Refused to start {name}, without --allow-subprocess")
