"""Plans: the scenarios that a marker draws. They hold no calls, since the test makes those."""

from dataclasses import dataclass
from typing import Any, cast, final

from pytest_llmfault._model.scenarios import Inject, Scenario


@dataclass(frozen=True, slots=True)
class Script(Inject):
    """Faults for the requests to one target, in order."""


@final
class Plan(Scenario):
    """Drawn scripts, and the seed of the application's randomness. Its faults may go unfired."""

    __slots__ = ()

    def __init__(self, scripts: tuple[Script, ...] = (), seed: int = 0) -> None:
        super().__init__(tuple(scripts), seed)

    @property
    def scripts(self) -> tuple[Script, ...]:
        return cast(tuple[Script, ...], self.actions)

    def __repr__(self) -> str:
        return f"Plan(scripts={self.scripts!r}, seed={self.seed!r})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Without this, Hypothesis would print each fault's private fields."""
        printer.text(repr(self))
