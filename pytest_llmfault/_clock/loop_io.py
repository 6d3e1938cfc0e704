"""Guessing whether an event loop waits for real I/O, which a jump would falsely time out."""

import asyncio
import selectors
from typing import Any

from .real import real_monotonic

# Real seconds for which I/O holds a jump back: (an answer is owed, data has just arrived).
# Ending a sleep early for I/O does little harm, while firing a timeout does.
_BEFORE_SLEEP = (1.0, 0.02)
_BEFORE_TIMEOUT_OF_PROVIDER = (5.0, 0.05)
_BEFORE_TIMEOUT = (10.0, 1.0)

# For so many real seconds, a loop that awaits an answer is not called deadlocked.
_PATIENCE = 30.0


class RealIO:
    """The sockets and subprocesses of one loop."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._requested: dict[int, float] = {}
        self._processes: dict[asyncio.SubprocessTransport, float] = {}
        self._received = self._connecting = 0.0

    def note_request(self, fd: int) -> None:
        self._requested[fd] = real_monotonic()

    def note_process(self, process: asyncio.SubprocessTransport) -> None:
        self._processes[process] = real_monotonic()

    def note_events(self, events: list[tuple[selectors.SelectorKey, int]]) -> None:
        for key, mask in events:
            if not self.is_wake_up(key):
                self._received = real_monotonic()
                if mask & selectors.EVENT_READ:
                    self._requested.pop(key.fd, None)

    def is_wake_up(self, key: selectors.SelectorKey) -> bool:
        """Whether this is the pipe through which other threads and signals wake the loop."""
        return bool(key.fd == self._loop._ssock.fileno())

    def refresh(self) -> bool:
        """Update the list of sockets and subprocesses before the loop blocks.

        Returns whether anything real could wake it.
        """
        keys = self._loop._selector.get_map()
        if self._processes:
            self._processes = {
                p: t for p, t in self._processes.items() if p.get_returncode() is None
            }
        if len(keys) == 1 and not self._processes:
            self._requested.clear()
            return bool(getattr(self._loop, "_signal_handlers", None))
        masks = {key.fd: key.events for key in keys.values()}
        self._requested = {fd: at for fd, at in self._requested.items() if fd in masks}
        if any(mask & selectors.EVENT_WRITE for mask in masks.values()):
            self._connecting = self._connecting or real_monotonic()
        else:
            self._connecting = 0.0
        return True

    def holds(self, *, is_sleep: bool, provider_waits: bool) -> bool:
        if is_sleep:
            owed, received = _BEFORE_SLEEP
        else:
            owed, received = _BEFORE_TIMEOUT_OF_PROVIDER if provider_waits else _BEFORE_TIMEOUT
        return self._is_owed(owed) or real_monotonic() - self._received < received

    def expects_answer(self) -> bool:
        return bool(self._processes) or self._is_owed(_PATIENCE)

    def _is_owed(self, within: float) -> bool:
        latest = max([self._connecting, *self._requested.values(), *self._processes.values()])
        return latest > 0 and real_monotonic() - latest < within
