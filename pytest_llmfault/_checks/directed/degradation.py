"""Scenarios for `Degradation`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_llmfault._checks.directed.defaults import DOWN
from pytest_llmfault._model.scenarios import Heal, Outage, Scenario, Terrain, probe

if TYPE_CHECKING:
    from pytest_llmfault._checks.specs.degradation import Degradation


def scenarios(spec: "Degradation", terrain: Terrain) -> Iterator[Scenario]:
    asks, down = terrain.asks(), Outage(DOWN)
    ask, second, third = next(asks), next(asks), next(asks)
    # The first two calls show what a whole answer and the static one look like.
    known = (ask, down, second)
    yield probe("an outage that passes", *known, third, third, Heal(), third)
    for stop in terrain.stops[1:]:
        yield probe("each model's answer is served", *known, Heal(), *stop.way, third)
    answered = (ask,) if "cached" in spec.tiers else ()
    for fault in terrain.faults:
        if fault.severity == "permanent":
            continue
        broken = (*answered, *terrain.everywhere(fault), ask)
        # What came in a 200 may have found its way into the cache.
        later = (Heal(), down, ask) if answered and fault.resend == "allowed" else ()
        yield probe("every model fails in the same way", *broken, *later)
    if answered:
        for stop in terrain.stops:
            yield probe("each model's answer is cached", *stop.way, ask, Heal(), down, ask)
