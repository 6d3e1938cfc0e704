"""Scenarios for `Tools`."""

import glob
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_llmfault import faults
from pytest_llmfault._checks.directed.defaults import DOWN
from pytest_llmfault._model.scenarios import Action, Inject, Outage, Scenario, Terrain, Wait, probe
from pytest_llmfault._model.targets import TOOL

if TYPE_CHECKING:
    from pytest_llmfault.specs import Tools


def scenarios(spec: "Tools", terrain: Terrain) -> Iterator[Scenario]:
    healthy = [stop for stop in terrain.stops if not stop.way]
    names = dict.fromkeys(name for stop in healthy for name in stop.request.tools)
    # A model that calls no tool by itself is made to call one.
    openings: list[tuple[Action, ...]] = [()]
    openings += (
        (Inject((faults.tool_loop(),), stop.target),)
        for stop in healthy
        if stop.turns == 1 and faults.tool_loop() in stop.faults
    )
    for opening in openings:
        for target in (TOOL, *(f"{TOOL}/{glob.escape(name)}" for name in names)):
            for clause, trouble in _troubles(spec, target):
                # A tool that was left behind has time to finish its work.
                ending = [Wait(spec.timeout)] if spec.timeout and "timeout" in clause else []
                yield probe(clause, *opening, trouble, terrain.ask, *ending)
        for stop in healthy if spec.once else ():
            for done in range(0 if opening else 1, stop.turns):
                before = (faults.ok(times=done),) if done else ()
                for fault in (DOWN, faults.unavailable(times=stop.attempts), faults.tool_loop()):
                    script = Inject((*before, fault), stop.target)
                    yield probe("a request that fails after a tool", *opening, script, terrain.ask)


def _troubles(spec: "Tools", target: str) -> Iterator[tuple[str, Action]]:
    yield "a tool that fails once", Inject((faults.tool_error(),), target)
    yield "a tool that is down", Outage(faults.tool_error(), target)
    yield "a tool with a bug", Inject((faults.tool_error(RuntimeError),), target)
    yield "a tool that fails after its work", Inject((faults.tool_error(after=True),), target)
    if spec.max_attempts and spec.max_attempts > 2:
        script = (faults.tool_error(times=spec.max_attempts - 1),)
        yield "one failure short of max_attempts", Inject(script, target)
    if spec.timeout:
        yield "a tool that hangs", Outage(faults.tool_hang(), target)
        for share, clause in ((0.99, "just inside its timeout"), (1.01, "just past its timeout")):
            slow = faults.latency(round(spec.timeout * share, 6))
            yield f"a tool {clause}", Inject((slow,), target)
