"""Scenarios for `Timeouts`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_llmfault import faults
from pytest_llmfault._model.scenarios import Inject, Outage, Scenario, Terrain, probe

if TYPE_CHECKING:
    from pytest_llmfault._checks.specs.timeouts import Timeouts


def scenarios(spec: "Timeouts", terrain: Terrain) -> Iterator[Scenario]:
    for stop in terrain.matching(spec.target):
        for limit in filter(None, (spec.read, spec.total)):
            for share, clause in ((0.99, "just inside a timeout"), (1.01, "just past a timeout")):
                slow = Inject((faults.latency(round(limit * share, 6)),), stop.target)
                yield probe(f"a reply {clause}", *stop.way, slow, terrain.ask)
    if spec.total is None:
        return
    slowest = [
        faults.hang(),
        faults.connect_timeout(),
        faults.stream_stall(),
        faults.trickle(max(600, spec.total * 2)),
        faults.rate_limit(retry_after=min(60, round(spec.total * 0.6, 3))),
        faults.rate_limit(retry_after=spec.total + 1),
    ]
    for fault in slowest:
        yield probe("every model as slow as can be", Outage(fault, spec.target), terrain.ask)
