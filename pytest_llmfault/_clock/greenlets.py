"""gevent and eventlet. Their sleep is simulated where it is the plain sleep of a thread."""

import functools
import sys
from types import FunctionType, ModuleType
from typing import Any

import wrapt

from . import aliases, waits
from .base import Aborted
from .nesting import current
from .scheduler import Kind


def install() -> None:
    for library in "gevent", "eventlet":
        wrapt.register_post_import_hook(_replace_sleep, library)


def monkey_patcher() -> str | None:
    """The library that has replaced the standard library's threads or sleep, if one has."""
    # Each row has a module, its function that says what is patched, and its name for threads.
    for module, check, threads in (
        ("gevent.monkey", "is_module_patched", "threading"),
        ("eventlet.patcher", "is_monkey_patched", "thread"),
    ):
        is_patched = getattr(sys.modules.get(module), check, None)
        if is_patched is not None and (is_patched(threads) or is_patched("time")):
            return module.partition(".")[0]
    return None


def _replace_sleep(library: ModuleType) -> None:
    found = library.sleep
    # `rebind` would replace our own reference too, so we call a copy.
    original = FunctionType(found.__code__, found.__globals__, closure=found.__closure__)
    original.__defaults__, original.__kwdefaults__ = found.__defaults__, found.__kwdefaults__

    @functools.wraps(original)
    def sleep(seconds: float = 0, *args: Any, **kwargs: Any) -> Any:
        me = current()
        if me is None or seconds <= 0:
            return original(seconds, *args, **kwargs)
        if library.getcurrent().parent is not None:
            cause = f"Simulated time does not work among {library.__name__}'s greenlets."
            raise Aborted(me.scheduler.report(cause))
        original(0)  # Any other greenlet runs now, and is refused if it sleeps.
        return waits.sleep(seconds, Kind.SLEEP)

    aliases.rebind((found,), {id(found): sleep})
