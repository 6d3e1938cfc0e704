"""Decides whether a timeout bounds real I/O, and so must last as long as it would in real time."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from .awaiting import Future, futures_held_by, has_main_task, woken_by


class Timeout(NamedTuple):
    """A timer that is not a sleep."""

    # The task that set the timer. None if a thread or a callback set it.
    task: asyncio.Task[Any] | None
    started: int
    real_expiry: float


@dataclass
class Traffic:
    """The simulated times at which a channel was last used, and was later found to be silent."""

    last: int
    silent_at: int | None = None


@dataclass(eq=False)
class Channel:
    """A connection, a pipe or a subprocess, as seen while its event loop is blocked."""

    handlers: Sequence[object]  # The loop passes the channel's events to these.
    traffic: Traffic | None
    main_task_sleeps: Callable[[], bool]
    addresses: tuple[object, object] | None = None  # A socket's own, and its peer's.

    @cached_property
    def readers(self) -> set[Future]:
        """The tasks that await the channel's next event, directly or through other tasks."""
        woken = woken_by(futures_held_by(self.handlers))
        return {future for future in woken if isinstance(future, asyncio.Task)}

    @cached_property
    def recipients(self) -> set[Future]:
        """The readers, and whatever they may hand a message to."""
        return woken_by(self.readers, relayed=True)

    @cached_property
    def blocks_main_task(self) -> bool:
        """Whether the loop's main task awaits this channel, and awaits no simulated wait."""
        return has_main_task(self.readers) and not self.main_task_sleeps()

    def is_read_under(self, timeout: Timeout) -> bool:
        """Whether the timeout's task awaits this channel, and is not just an idle listener.

        A listener in the background is idle if nothing was ever sent or received, or if a whole
        timeout has expired since the last traffic.
        """
        if timeout.task not in self.readers:
            return False
        if self.blocks_main_task:
            return True
        traffic = self.traffic
        if traffic is None:
            return False
        return traffic.silent_at is None or timeout.started < traffic.silent_at

    def was_used_under(self, timeout: Timeout) -> bool:
        return self.traffic is not None and self.traffic.last >= timeout.started


class Channels:
    """The channels of all the loops that are blocked."""

    def __init__(self, channels: Iterable[Channel]) -> None:
        channels = list(channels)
        ends = {channel.addresses for channel in channels}
        # A connection with both ends in the simulation moves only when simulated time does.
        self._inside: list[Channel] = []
        self.outside: list[Channel] = []
        for channel in channels:
            own, peer = channel.addresses or (None, None)
            is_inside = own != peer and (peer, own) in ends
            (self._inside if is_inside else self.outside).append(channel)

    def are_bounded_by(self, timeout: Timeout, *, provider_waits: bool) -> bool:
        if any(channel.is_read_under(timeout) for channel in self.outside):
            return True
        used = [
            channel
            for channel in self.outside
            if channel.was_used_under(timeout) and channel.readers
        ]
        if not used:
            return False
        if timeout.task is None or any(timeout.task in channel.readers for channel in self._inside):
            # We cannot see what the timeout guards. Assume that it is real I/O, unless a slow
            # provider explains the wait.
            return not provider_waits
        return any(timeout.task in channel.recipients for channel in used)
