"""Does a piece of the audit in a fork, which leaves this process as it was."""

import faulthandler
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

from pytest_llmfault._simulation.forking import threads
from pytest_llmfault._simulation.forking.children import PATIENCE, ChildLost, Children
from pytest_llmfault._simulation.forking.parcels import Parcels
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._workspace import is_overlaid, use_overlay

T = TypeVar("T")
# A step may have to import all of the application's libraries.
_LONGEST_STEP = 3 * PATIENCE


def in_fork(simulation: Simulation, work: Callable[[Callable[[], None]], T]) -> T | None:
    """What `work` returns, or None if it raises, dies or hangs.

    It is given a function to call between its steps, as a sign of life.
    """
    parcels, executors = Parcels(), threads.executors_with_threads()

    def live() -> bytes:
        if is_overlaid():
            use_overlay()
        for executor in executors:
            threads.revive(executor)
        with _watchdog() as sign_of_life:
            return parcels.pack(work(sign_of_life))

    try:
        with simulation.provider.clock.real_work():
            data = Children(1, kills_slow=False).run(live)
    except ChildLost:
        return None
    return cast(T, parcels.unpack(data))


@contextmanager
def _watchdog() -> Iterator[Callable[[], None]]:
    """Unlike an alarm, this ends the process even in native code, and no application resets it."""
    with open(os.devnull, "w") as nowhere:

        def postpone() -> None:
            faulthandler.dump_traceback_later(_LONGEST_STEP, file=nowhere, exit=True)

        postpone()
        yield postpone
