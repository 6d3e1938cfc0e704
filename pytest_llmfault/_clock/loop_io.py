"""Tracks an event loop's real I/O, so that a jump in time does not make it time out."""

import asyncio
import selectors
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from .awaiting import has_main_task
from .channels import Channel, Timeout, Traffic
from .real import real_monotonic

# For how many real seconds I/O delays a jump, when we cannot tell if the jump would cut it short.
# Each pair is (while an answer is outstanding, after data has arrived). The delay is longer before
# a timeout, because ending a sleep during I/O does little harm, and firing a timeout does.
_BEFORE_SLEEP = (1.0, 0.02)
_BEFORE_TIMEOUT_OF_PROVIDER = (5.0, 0.05)
_BEFORE_TIMEOUT = (10.0, 1.0)

# For this many real seconds, a loop that awaits an answer is not reported as deadlocked.
_PATIENCE = 30.0


class RealIO:
    """The sockets and subprocesses of one loop."""

    def __init__(
        self, loop: Any, now: Callable[[], int], main_task_sleeps: Callable[[], bool]
    ) -> None:
        self._loop = loop
        self._now, self._main_task_sleeps = now, main_task_sleeps
        # The key is the transport if there is one, because descriptors are reused after a close.
        self._traffic: dict[object, Traffic] = {}
        self._channels: list[Channel] | None = None
        self._requested: dict[int, float] = {}
        self._processes: dict[asyncio.SubprocessTransport, float] = {}
        self._received = self._connecting = 0.0

    def note_request(self, fd: int) -> None:
        self._requested[fd] = real_monotonic()
        self.note_traffic(fd)

    def note_traffic(self, fd: int) -> None:
        self._traffic[self._loop._transports.get(fd, fd)] = Traffic(self._now())

    def note_process(self, process: asyncio.SubprocessTransport) -> None:
        self._processes[process] = real_monotonic()
        self._traffic[process] = Traffic(self._now())

    def note_events(self, events: list[tuple[selectors.SelectorKey, int]]) -> None:
        for key, mask in events:
            if not self.is_wake_up(key):
                self._received = real_monotonic()
                if mask & selectors.EVENT_READ:
                    self._requested.pop(key.fd, None)
                    self.note_traffic(key.fd)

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
        if self._traffic:
            alive = {*keys, *self._processes, *self._open_transports().values()}
            self._traffic = {key: traffic for key, traffic in self._traffic.items() if key in alive}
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

    def channels(self) -> list[Channel]:
        """Call this only while the loop is blocked. The result is cached until `end_wait`."""
        if self._channels is None:
            self._channels = list(self._find_channels())
        return self._channels

    def end_wait(self, expired: Callable[[], list[Timeout]]) -> None:
        channels, self._channels = self._channels, None
        if not channels:
            return
        tasks = {timeout.task for timeout in expired()}
        for channel in channels:
            traffic = channel.traffic
            if tasks and traffic and traffic.silent_at is None and tasks & channel.readers:
                traffic.silent_at = self._now()

    def _find_channels(self) -> Iterator[Channel]:
        main_task_sleeps = cache(self._main_task_sleeps)
        for process in self._processes:
            yield Channel([process], self._traffic.get(process), main_task_sleeps)
        transports = self._open_transports()
        for key in self._loop._selector.get_map().values():
            handles = [handle for handle in key.data if handle is not None]
            is_listener = any(
                handle._callback == self._loop._accept_connection for handle in handles
            )
            if is_listener or self.is_wake_up(key):
                continue
            transport = transports.pop(key.fd, None)
            traffic = self._traffic.get(transport or key.fd)
            if key.events & selectors.EVENT_WRITE:  # It is still connecting or sending.
                traffic = Traffic(self._now())
            handlers = [(handle._callback, handle._args) for handle in handles]
            yield Channel(handlers, traffic, main_task_sleeps, _addresses(transport))
        for paused in transports.values():
            yield Channel([], None, main_task_sleeps, _addresses(paused))

    def _open_transports(self) -> dict[int, asyncio.BaseTransport]:
        return {
            fd: transport
            for fd, transport in self._loop._transports.items()
            if not transport.is_closing()
        }

    def holds(self, *, is_sleep: bool, provider_waits: bool) -> bool:
        """Whether an outstanding answer, or recent data, is a reason to delay a jump."""
        if is_sleep:
            owed, received = _BEFORE_SLEEP
        else:
            owed, received = _BEFORE_TIMEOUT_OF_PROVIDER if provider_waits else _BEFORE_TIMEOUT
        return self._is_owed(owed) or real_monotonic() - self._received < received

    def expects_answer(self) -> bool:
        if self._processes or self._is_owed(_PATIENCE):
            return True
        is_recent = real_monotonic() - self._received < _PATIENCE
        return is_recent and any(has_main_task(channel.recipients) for channel in self.channels())

    def _is_owed(self, within: float) -> bool:
        latest = max([self._connecting, *self._requested.values(), *self._processes.values()])
        return latest > 0 and real_monotonic() - latest < within


def _addresses(transport: asyncio.BaseTransport | None) -> tuple[object, object] | None:
    if transport is None:
        return None
    return transport.get_extra_info("sockname"), transport.get_extra_info("peername")
