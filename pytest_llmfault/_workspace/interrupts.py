"""Treats SIGTERM as Ctrl-C, and lets clean-up work finish before either takes effect."""

import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pytest_llmfault._clock import real_monotonic

SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Signals less than so many seconds apart are one request to stop. `timeout`, for one, signals its
# command and then the whole process group.
_ECHO = 0.25


class Terminated(KeyboardInterrupt):
    """The process got SIGTERM."""


class Interrupts:
    """A signal handler that counts the requests to stop, and raises for the first `raises`."""

    def __init__(self, *, raises: float) -> None:
        self.received: list[KeyboardInterrupt] = []
        self._raises = raises
        self._pid = os.getpid()
        self._latest = -math.inf

    def __call__(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:
            # The application has forked, as a pool does, and expects that signals end its workers.
            is_ctrl_c = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_ctrl_c else signal.SIG_DFL)
            signal.raise_signal(number)
        elif real_monotonic() - self._latest > _ECHO:
            self._latest = real_monotonic()
            self.received.append(Terminated() if number == signal.SIGTERM else KeyboardInterrupt())
            if len(self.received) <= self._raises:
                raise self.received[-1]

    def install(self) -> None:
        """Replaces whatever handlers the process has."""
        if _may_set_handlers():
            for number in SIGNALS:
                signal.signal(number, self)

    @contextmanager
    def handling(self, *numbers: int) -> Iterator[None]:
        """Handles those of the signals that the user has neither handled nor ignored."""
        defaults = signal.SIG_DFL, signal.default_int_handler
        ours = [number for number in numbers if signal.getsignal(number) in defaults]
        with _handled_by(self, ours):
            yield


def received_interrupt() -> KeyboardInterrupt | None:
    """The first that our handler has had. Python drops one that a finalizer or a fork hook gets."""
    for handler in map(signal.getsignal, SIGNALS):
        if isinstance(handler, Interrupts) and handler.received:
            return handler.received[0]
    return None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back SIGTERM and one Ctrl-C until the block ends. A second Ctrl-C interrupts it."""
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    pending: dict[int, None] = {}

    def hold_back(number: int, frame: object) -> None:
        pending[number] = None
        if number == signal.SIGINT:
            signal.signal(number, on_ctrl_c)

    try:
        with _handled_by(hold_back, [n for n in SIGNALS if callable(signal.getsignal(n))]):
            yield
    finally:
        for number in pending:
            signal.raise_signal(number)


@contextmanager
def _handled_by(handler: Any, numbers: list[Any]) -> Iterator[None]:
    earlier = {}
    try:
        if _may_set_handlers():
            for number in numbers:
                earlier[number] = signal.signal(number, handler)
        yield
    finally:
        for number, previous in earlier.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, previous)


def _may_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()
