"""Scenarios for `Degradation`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_llmfault import faults
from pytest_llmfault._checks.directed.defaults import DOWN
from pytest_llmfault._model.scenarios import Action, Heal, Outage, Scenario, Terrain, probe

if TYPE_CHECKING:
    from pytest_llmfault._checks.specs.degradation import Degradation

# The default scenarios put every kind on the last model. These are one of each class of exception,
# and the replies that may find their way into a cache.
_ERRORS = (
    faults.rate_limit(),
    faults.overloaded(),
    faults.connect_error(),
    faults.hang(),
    faults.context_overflow(),
    faults.malformed_body(),
)
_BAD_REPLIES = (
    faults.max_tokens(),
    faults.stream_cut(),
    faults.stream_truncated(),
    faults.empty_reply(),
    faults.filtered_reply(),
    faults.refusal(),
)


def scenarios(spec: "Degradation", terrain: Terrain) -> Iterator[Scenario]:
    asks, down = terrain.asks(), Outage(DOWN)
    ask, second, third = next(asks), next(asks), next(asks)
    # The first two calls show what a whole answer and the static one look like.
    known = (ask, down, second)
    yield probe("an outage that passes", *known, third, third, Heal(), third)
    for stop in terrain.stops[1:]:
        yield probe("each model's answer is served", *known, Heal(), *stop.way, third)
    answered = (ask,) if "cached" in spec.tiers else ()
    for fault in _ERRORS:
        yield probe("every model fails in the same way", *answered, Outage(fault), ask)
    for fault in _BAD_REPLIES:
        if fault in terrain.faults:
            later: list[Action] = [Heal(), down, ask] if answered else []
            bad = terrain.everywhere(fault)
            yield probe("a bad reply, then an outage", *answered, *bad, ask, *later)
    if answered:
        for stop in terrain.stops:
            yield probe("each model's answer is cached", *stop.way, ask, Heal(), down, ask)
