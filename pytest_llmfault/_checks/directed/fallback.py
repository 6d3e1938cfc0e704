"""Scenarios for `Fallback`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_llmfault._checks.directed.defaults import DOWN
from pytest_llmfault._model.scenarios import Heal, Outage, Scenario, Terrain, probe

if TYPE_CHECKING:
    from pytest_llmfault._checks.specs.fallback import Fallback

# Enough for a second failure to show state that the first has left behind.
_CALLS = 2


def scenarios(spec: "Fallback", terrain: Terrain) -> Iterator[Scenario]:
    asks = terrain.asks()
    for count in range(1, len(spec.targets) + 1):
        down = [Outage(DOWN, target) for target in spec.targets[:count]]
        calls = [next(asks) for _ in range(_CALLS)]
        yield probe("the chain fails, and recovers", *down, *calls, Heal(), next(asks))
    for target in spec.targets[1:]:
        yield probe("a later target alone is down", Outage(DOWN, target), terrain.ask)
