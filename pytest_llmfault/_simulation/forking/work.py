"""Does work in a fork of a process that has a simulation running."""

import os
from collections.abc import Callable
from typing import TypeVar

from pytest_llmfault._simulation.forking import threads
from pytest_llmfault._simulation.forking.children import Children
from pytest_llmfault._simulation.forking.messages import message_from, result_of
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._workspace import is_overlaid, use_overlay

__tracebackhide__ = True

T = TypeVar("T")

_BUILD_INSIDE = "build or reset the application's state inside make_app()"


def obstacle_to_forking(simulation: Simulation) -> str | None:
    """Why the scenarios of this simulation cannot be isolated, and what to do about it."""
    if not hasattr(os, "fork"):
        return f"this platform has no fork. Run the test on Linux, or {_BUILD_INSIDE}"
    if not simulation.is_active:
        return "the LLMFault is not active. Call verify() inside its `with` block"
    if (cassette := simulation.provider.cassette) and cassette.records:
        return "each fork would pay for its own recordings, and lose them. Record first"
    simulation.provider.clock.advance(0)  # A thread that has just been started gets its turn.
    if missed := threads.missed_threads(simulation.provider):
        return (
            f"a fork would lack these threads: {', '.join(missed)}. Start them in make_app(), in a"
            f" lifespan or on first use, and not at import. Or else {_BUILD_INSIDE}"
        )
    return None


def for_fork(work: Callable[[], object]) -> Callable[[], bytes]:
    """What a new fork must do in order to be fit for `work`, to do it, and to report on it."""
    thread_pools = threads.executors_with_threads()

    def settle_in_and_work() -> object:
        if is_overlaid():  # as an audit is
            use_overlay()
        for pool in thread_pools:
            threads.revive(pool)
        return work()

    return lambda: message_from(settle_in_and_work)


def in_fork(simulation: Simulation, work: Callable[[], T]) -> T:
    """Returns the plain data that `work` returns. Raises what it raises, or `ChildLost`."""
    job = for_fork(work)
    with simulation.provider.clock.real_work():
        message = Children(1).run(job)
    result: T = result_of(message)
    return result
