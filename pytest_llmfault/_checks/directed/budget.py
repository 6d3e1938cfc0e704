"""Scenarios for `Budget`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_llmfault import faults
from pytest_llmfault._checks.directed.defaults import DOWN
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.scenarios import Inject, Outage, Scenario, Stop, Terrain, probe
from pytest_llmfault._model.targets import TOOL, Target

if TYPE_CHECKING:
    from pytest_llmfault.specs import Budget

_LOOP = faults.tool_loop()
# What the SDKs, and most applications, are willing to wait for.
_LONGEST_RETRY_AFTER = 60


def scenarios(spec: "Budget", terrain: Terrain) -> Iterator[Scenario]:
    """An endless `tool_loop` and an outage of every model are among the default scenarios."""
    is_on_tools = Target.parse(spec.target).provider == TOOL
    for stop in terrain.matching(None if is_on_tools else spec.target):
        if spec.seconds:
            yield from _slowly(spec.seconds, stop, terrain)
        if spec.attempts and _LOOP in stop.faults:
            script = Inject((DOWN, _LOOP) * min(spec.attempts, 50), stop.target)
            yield probe("a loop with retries in it", *stop.way, script, terrain.ask)


def _slowly(limit: float, stop: Stop, terrain: Terrain) -> Iterator[Scenario]:
    told = faults.rate_limit(retry_after=min(round(limit * 0.4, 3), _LONGEST_RETRY_AFTER))
    lasting: list[Fault] = [told, faults.hang(), faults.latency(round(limit * 1.01, 6))]
    for fault in lasting:
        yield probe("time runs out", *stop.way, Outage(fault, stop.target), terrain.ask)
    if _LOOP not in stop.faults:
        return
    turns = int(limit // (told.retry_after or limit)) + 2
    script = Inject((told, _LOOP) * min(turns, 50), stop.target)
    yield probe("a loop of slow requests", *stop.way, script, terrain.ask)
    for share in (0.15, 0.4, 1.01):
        slow = Outage(faults.latency(round(limit * share, 6)), TOOL)
        loop = Inject((faults.tool_loop(times=10),), stop.target)
        yield probe("a loop of slow tools", *stop.way, slow, loop, terrain.ask)
