"""When a circuit breaker seems to have opened and closed, with no spec to say what it should do."""

import glob
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.specs.breaker_events import Event, Passed, Refused, find_events
from pytest_llmfault._model.targets import Target

State = Literal["open", "half-open", "closed"]


class BreakerChange(NamedTuple):
    at: float
    target: str
    state: State


def traffic_by_target(analysis: Analysis) -> dict[str, list[Event]]:
    """What a breaker on each model would have seen. A model that never failed has none open."""

    def find() -> dict[str, list[Event]]:
        troubled = {leg.destination for leg in analysis.legs if leg.last.outcome != "ok"}
        return {
            str(where): find_events(
                analysis, Target(where.provider, glob.escape(where.model)), "steps", None
            )
            for where in sorted(troubled)
        }

    return analysis.memo("traffic by target", find)


def breaker_changes(analysis: Analysis) -> list[BreakerChange]:
    changes = [
        BreakerChange(at, target, state)
        for target, events in traffic_by_target(analysis).items()
        for at, state in _changes(events)
    ]
    return sorted(changes, key=lambda change: change.at)


def _changes(events: list[Event]) -> Iterator[tuple[float, State]]:
    """Open, once a new prompt is kept from a target that has just failed."""
    state: State = "closed"
    failed_at: float | None = None
    for event in events:
        if isinstance(event, Refused):
            if state != "open" and failed_at is not None:
                state = "open"
                yield failed_at, state
        elif isinstance(event, Passed):
            if state == "open":
                state, failed_at = "half-open", None
                yield event.at.time, state
        elif event.verdict != "success":
            failed_at = event.at.time
        else:
            failed_at = None
            if state != "closed":
                state = "closed"
                yield event.at.time, state
