"""Lets clean-up work finish before Ctrl-C takes effect."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back one Ctrl-C until the block ends. A second one interrupts it."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    is_pending = False

    def hold_back(*_: object) -> None:
        nonlocal is_pending
        is_pending = True
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, hold_back)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is hold_back:
            signal.signal(signal.SIGINT, handler)
        if is_pending:
            signal.raise_signal(signal.SIGINT)
