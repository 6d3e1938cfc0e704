"""What a test has set up, kept so that it can be set up again in each new simulation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pytest_llmfault._harness.simulation import Simulation
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.targets import Target
from pytest_llmfault._model.validation import check_count, check_seconds

__tracebackhide__ = True

Arrange = Callable[[Simulation], None]


class MethodCall(NamedTuple):
    """A call of the harness, for a printed reproduction to repeat."""

    method: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass(frozen=True)
class Arrangements:
    on_entry: tuple[Arrange, ...] = ()
    # The replies, limits and tools, which the scenarios of `verify` repeat. Faults they do not.
    scenery: tuple[tuple[Arrange, MethodCall], ...] = ()

    def plus(self, arrange: Arrange, scenery: MethodCall | None) -> Self:
        added = [(arrange, scenery)] if scenery else []
        return type(self)((*self.on_entry, arrange), (*self.scenery, *added))

    def for_a_scenario(self) -> Self:
        return type(self)(tuple(arrange for arrange, _ in self.scenery), self.scenery)


def outage(
    fault: Fault, target: Target, start: float, duration: float | None, rate: float
) -> Arrange:
    check_seconds("start", start)
    if duration is not None:
        check_seconds("duration", duration)
    if not 0 < rate <= 1:
        raise ValueError(f"rate={rate!r} must be above 0 and at most 1.")
    if fault.times not in (1, None):
        raise ValueError(f"An outage lasts for duration=, not times=: got {fault!r}.")

    def arrange(simulation: Simulation) -> None:
        begin = round(simulation.provider.clock.now + start, 9)
        end = math.inf if duration is None else round(begin + duration, 9)
        simulation.provider.schedule.add_outage(fault, target, begin, end, rate)

    return arrange


def capacity(target: Target, latency: float, **limits: int | None) -> Arrange:
    check_seconds("latency", latency)
    for name, limit in limits.items():
        if limit is not None:
            check_count(name, limit)
    return lambda simulation: simulation.provider.capacity.set(target, latency, **limits)
