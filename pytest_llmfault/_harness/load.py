"""Many concurrent callers of one application."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from pytest_llmfault._harness.simulation import Simulation
from pytest_llmfault._model.validation import check_count, check_seconds

__tracebackhide__ = True


def check_load(ask: object, clients: int, calls: int, ramp: float) -> None:
    if not callable(ask):
        raise TypeError(f"load() takes a function of the prompt: got {ask!r}.")
    check_count("clients", clients)
    check_count("calls", calls)
    check_seconds("ramp", ramp)


async def drive(
    simulation: Simulation, ask: Callable[[str], Any], clients: int, calls: int, ramp: float
) -> None:
    """Each client is a task, which gives a sync application a thread of its own."""
    loop = asyncio.get_running_loop()
    caller, journal = simulation.caller, simulation.provider.journal
    began = journal.next_order()
    is_async = _is_async(ask)
    threads = ThreadPoolExecutor(max_workers=clients, thread_name_prefix="llmfault-client")

    async def client(number: int) -> None:
        await asyncio.sleep(ramp * number / clients)
        for index in range(calls):
            prompt = f"Question {index + 1} from client {number + 1}."
            if is_async:
                await caller.arun(ask, (prompt,), {})
            else:
                await loop.run_in_executor(threads, partial(caller.run, ask, (prompt,), {}, loop))

    try:
        await asyncio.gather(*map(client, range(clients)))
        threads.shutdown()  # all idle, unlike after a cancellation
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        journal.loads.append((began, journal.next_order()))


def _is_async(ask: Callable[..., Any]) -> bool:
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (ask, type(ask).__call__)
    )
