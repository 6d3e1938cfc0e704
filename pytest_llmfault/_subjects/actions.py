"""Takes one action of a scenario in that scenario's simulation."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pytest_llmfault._model.scenarios import (
    Action,
    Ask,
    AskTogether,
    Cancel,
    Heal,
    Inject,
    Outage,
    Wait,
)
from pytest_llmfault._model.targets import Target
from pytest_llmfault._simulation.simulation import Simulation

__tracebackhide__ = True

# Calls a started program with a prompt. It may be async, and may return an iterator.
Invoke = Callable[[str], Any]


async def take(
    action: Action, simulation: Simulation, invoke: Invoke, on_loop: bool, skips_rounds: bool
) -> None:
    """With `skips_rounds`, workers that only poll miss most of their rounds in a long wait."""
    match action:
        case Inject(faults, target):
            simulation.inject(faults, simulation.target(target))
        case Outage(fault, target):
            simulation.outage(fault, simulation.target(target))
        case Heal(target):
            simulation.heal(simulation.target(target))
        case Cancel(after):
            simulation.cancel(after)
        case Wait(seconds) if skips_rounds:
            with simulation.provider.clock.skipping_idle_rounds(seconds):
                await wait(seconds, simulation, on_loop)
        case Wait(seconds):
            await wait(seconds, simulation, on_loop)
        case Ask(prompt) if on_loop:
            await simulation.arun(invoke, prompt)
        case Ask(prompt):
            simulation.run(invoke, prompt)
        case AskTogether(prompts) if on_loop:
            await asyncio.gather(*(simulation.arun(invoke, prompt) for prompt in prompts))
        case AskTogether(prompts):
            with ThreadPoolExecutor(len(prompts)) as threads:
                list(threads.map(functools.partial(simulation.run, invoke), prompts))


async def wait(seconds: float, simulation: Simulation, on_loop: bool) -> None:
    if on_loop:
        await asyncio.sleep(seconds)
    else:
        simulation.provider.clock.advance(seconds)


def is_precise(action: Action) -> bool:
    """Whether this is a wait that measures the application's own timing, as of its breaker."""
    return isinstance(action, Wait) and action.since is not None


def resolved(action: Action, simulation: Simulation) -> Action:
    """Turns a wait that counts from a target's last failure into one that counts from now."""
    if not isinstance(action, Wait) or not action.since:
        return action
    target, now = Target.parse(action.since), simulation.provider.clock.now
    failures = (
        attempt.ended or 0
        for attempt in simulation.provider.journal.attempts
        if attempt.outcome != "ok" and target.matches(attempt.request)
    )
    return Wait(max(round(max(failures, default=now) + action.seconds - now, 6), 0))
