"""Does work in a fork of a process that has a simulation running."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from pytest_llmfault._simulation.forking import threads
from pytest_llmfault._simulation.forking.children import NAP, Children, Work
from pytest_llmfault._simulation.forking.messages import message_from, result_of
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._workspace import is_overlaid, leave_network, use_overlay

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


def for_fork(work: Work, *, own_network: bool = False) -> Work:
    """Adds to `work` what a new fork must do in order to be fit for it."""
    thread_pools = threads.executors_with_threads()

    def settle_in_and_work(requests: Iterator[bytes]) -> Iterable[bytes]:
        if is_overlaid():  # as an audit is
            use_overlay()
        if own_network:
            leave_network()
        for pool in thread_pools:
            threads.revive(pool)
        return work(requests)

    return settle_in_and_work


def in_fork(simulation: Simulation, work: Callable[[], T]) -> T:
    """Returns the plain data that `work` returns. Raises what it raises, or `ChildLost`."""
    children = Children()
    with simulation.provider.clock.real_work():
        try:
            child = children.start(for_fork(lambda requests: [message_from(work)]))
            while (answer := children.gather(NAP).get(child)) is None:
                pass
        finally:
            children.end_all()
    result: T = result_of(answer)
    return result
