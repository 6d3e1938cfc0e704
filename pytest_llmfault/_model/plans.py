"""Plans: what goes wrong in one run, as data."""

from dataclasses import dataclass
from typing import Any, final

from pytest_llmfault._model.faults import Fault


@dataclass(frozen=True)
class Script:
    """Faults for the requests to one target, in order."""

    faults: tuple[Fault, ...]
    target: str | None = None


@final
@dataclass(frozen=True)
class Plan:
    """Drawn scripts, and the seed of the application's randomness. Its faults may go unfired."""

    scripts: tuple[Script, ...] = ()
    seed: int = 0

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Or else Hypothesis prints each fault's private fields."""
        printer.text(repr(self))
