"""The cancels that a test has asked for, and the ways in which they interrupt a call."""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pytest_llmfault._provider.journal import OpenCall
from pytest_llmfault._provider.leaving import Leaving, current_leaving

__tracebackhide__ = True

# This lets an async generator that needs no time reach its first item, where it can be closed.
_MOMENT = 1e-6
# A task that was cancelled, but not awaited, needs some turns of the loop to unwind.
_TURNS_TO_UNWIND = 20


@dataclass(eq=False)
class PlannedCancel:
    after: float
    missed: str | None = "No call followed it. It applies to the next llmfault.run()."


class Cancels:
    """Each call takes the oldest cancel that is pending."""

    def __init__(self) -> None:
        self.asked: list[PlannedCancel] = []
        self._pending: deque[PlannedCancel] = deque()

    def add(self, after: float) -> None:
        cancel = PlannedCancel(after)
        self.asked.append(cancel)
        self._pending.append(cancel)

    def forget(self) -> None:
        self.asked.clear()
        self._pending.clear()

    @contextmanager
    def during(self, call: OpenCall) -> Iterator[Leaving | None]:
        with call.journal.lock:
            cancel = self._pending.popleft() if self._pending else None
        if cancel is None:
            yield None
            return
        leaving = Leaving(call, cancel.after)
        token = current_leaving.set(leaving)
        try:
            yield leaving
        finally:
            current_leaving.reset(token)
            leaving.is_over = True
            cancel.missed = None if leaving.has_left else _why_missed(leaving, cancel.after)


def _why_missed(leaving: Leaving, after: float) -> str:
    call, took = leaving.call.number, round(after - leaving.remaining, 6)
    if leaving.remaining > 0:
        return (
            f"Call {call} ended sooner, after {took:g} s. Keep it waiting, as with"
            " faults.latency(), faults.stream_stall() or faults.tool_hang()."
        )
    return (
        f"Call {call} ended after {took:g} s, and nothing could interrupt it. An async call is"
        " cancelled where it awaits, a generator is closed where it yields, and an ASGI application"
        " is disconnected. A plain sync call runs to its end."
    )


@contextmanager
def cancelling_task(leaving: Leaving | None, *, is_generator: bool) -> Iterator[None]:
    """Cancels the current task when the caller leaves, as `asyncio.timeout` would."""
    task = asyncio.current_task() if leaving and asyncio._get_running_loop() else None
    if leaving is None or task is None or leaving.has_left:
        yield
        return
    has_struck = False

    def strike() -> None:
        nonlocal has_struck
        if not leaving.is_closing and not leaving.is_remote:
            has_struck = True
            leaving.leave("cancelled")
            task.cancel()

    delay = max(leaving.remaining, _MOMENT if is_generator else 0)
    timer = task.get_loop().call_later(delay, strike)
    try:
        yield
    finally:
        timer.cancel()
        if has_struck:
            task.uncancel()


def drain(items: Iterator[Any], into: list[Any], leaving: Leaving | None) -> None:
    for item in items:
        if _stops_at(item, into, leaving):
            if close := getattr(items, "close", None):
                close()
            raise asyncio.CancelledError


async def adrain(items: AsyncIterator[Any], into: list[Any], leaving: Leaving | None) -> None:
    try:
        async for item in items:
            if _stops_at(item, into, leaving):
                raise asyncio.CancelledError
    except asyncio.CancelledError:
        # The SDKs' async streams call it `close`.
        close = getattr(items, "aclose", None) or getattr(items, "close", None)
        if leaving and leaving.has_left and close and inspect.isawaitable(closing := close()):
            await closing
        raise


def _stops_at(item: Any, into: list[Any], leaving: Leaving | None) -> bool:
    """Keeps an item unless it came too late, and says whether the caller reads no further."""
    if leaving is None or (leaving.remaining >= 0 and not leaving.has_left):
        into.append(item)
    # A generator that relays an ASGI response stays, since closing it would cancel the application.
    if leaving is None or leaving.connections or (leaving.remaining > 0 and not leaving.has_left):
        return False
    leaving.is_closing = True
    leaving.leave("closed")
    return True


async def let_tasks_unwind() -> None:
    for _ in range(_TURNS_TO_UNWIND):
        await asyncio.sleep(0)
