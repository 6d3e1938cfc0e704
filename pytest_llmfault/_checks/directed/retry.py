"""Scenarios for `Retry`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pytest_llmfault import faults
from pytest_llmfault._checks.directed.defaults import DOWN
from pytest_llmfault._model.scenarios import Heal, Inject, Outage, Scenario, Stop, Terrain, probe

if TYPE_CHECKING:
    from pytest_llmfault._checks.specs.retry import Retry


def scenarios(spec: "Retry", terrain: Terrain) -> Iterator[Scenario]:
    for stop in terrain.matching(spec.target):
        yield from _attempts(spec, stop, terrain)
        for seconds in _limits(spec):
            told = Outage(faults.rate_limit(retry_after=seconds), stop.target)
            yield probe("Retry-After near a limit", *stop.way, told, terrain.ask)


def _attempts(spec: "Retry", stop: Stop, terrain: Terrain) -> Iterator[Scenario]:
    asks = terrain.asks()
    ask, other = next(asks), next(asks)
    if spec.max_attempts > 1:
        short = Inject((faults.unavailable(times=spec.max_attempts - 1),), stop.target)
        yield probe("one failure short of max_attempts", *stop.way, short, ask, short, other)
    exact = Inject((faults.unavailable(times=spec.max_attempts),), stop.target)
    yield probe("exactly max_attempts failures", *stop.way, exact, ask, Heal(stop.target), other)
    if spec.max_attempts > 2:
        # An application that counts each kind of error apart gives each a full set of attempts.
        mixed = (DOWN, faults.rate_limit(), faults.connect_error()) * spec.max_attempts
        yield probe("failures of mixed kinds", *stop.way, Inject(mixed, stop.target), ask)


def _limits(spec: "Retry") -> Iterator[float]:
    longest = spec.backoff.max if spec.backoff else None
    if longest:
        yield longest
    if spec.deadline:
        yield min(round(spec.deadline * 0.6, 3), longest or 60)
        yield spec.deadline + 1


def for_jitter(spec: "Retry", terrain: Terrain) -> Iterator[Scenario]:
    """The scenario whose waits `verify` compares between seeds."""
    for stop in terrain.matching(spec.target)[:1]:
        failures = Inject((faults.unavailable(times=spec.max_attempts),), stop.target)
        yield probe("jitter", *stop.way, failures, terrain.ask)
