"""Refuses requests from a process that was forked under a clock: the test cannot see them."""

import mmap
from typing import NoReturn
from weakref import WeakKeyDictionary

from pytest_llmfault._model.errors import HarnessError

from .nesting import process
from .scheduler import Scheduler

REFUSAL = (
    "A forked process sent a request. It has only a copy of the simulation, so the test would see "
    "nothing of what it does. Use threads, or point the process at llmfault.serve()."
)

# Each clock shares one byte with its forked processes. The parent must learn of a request, since a
# worker may swallow the error, or fail to send it back and leave its pool waiting for ever.
_flags: WeakKeyDictionary[Scheduler, mmap.mmap] = WeakKeyDictionary()
_inherited: list[mmap.mmap] = []


def before_fork() -> None:
    if process.active is not None and process.active not in _flags:
        _flags[process.active] = mmap.mmap(-1, 1)


def after_fork_in_child() -> None:
    if process.active is not None and process.active in _flags:
        _inherited[:] = [_flags.pop(process.active)]


def refuse() -> NoReturn:
    """Tell the parent, and raise an ordinary exception, which a pool can pass on."""
    for flag in _inherited:
        flag[0] = 1
    raise HarnessError(REFUSAL)


def made_request(scheduler: Scheduler) -> bool:
    """Whether a process that was forked under this clock has sent a request."""
    return scheduler in _flags and _flags[scheduler][0] == 1
