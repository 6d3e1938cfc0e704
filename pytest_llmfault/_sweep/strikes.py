"""The scenarios of a sweep. In each, one fault strikes one of a test's requests."""

from dataclasses import replace
from typing import NamedTuple

from pytest_llmfault import faults
from pytest_llmfault._model.faults import Fault, has_trait
from pytest_llmfault._model.scenarios import Ask, Inject, Scenario

# A test takes no prompt, so to call it is to run it.
HEALTHY = Scenario((Ask(""),))


class Strike(NamedTuple):
    """Reads and writes a scenario that lets some requests pass, and then injects a fault."""

    request: int  # Requests are numbered from 1.
    fault: Fault

    @classmethod
    def of(cls, scenario: Scenario) -> "Strike | None":
        """None for a scenario of any other form."""
        match scenario.actions:
            case (Inject((fault,)), Ask()) if not has_trait(fault, "passes"):
                return cls(1, fault)
            case (Inject((first, fault)), Ask()) if has_trait(first, "passes") and first.times:
                return cls(first.times + 1, fault)
        return None

    @property
    def scenario(self) -> Scenario:
        passing = (faults.ok(times=self.request - 1),) if self.request > 1 else ()
        return Scenario((Inject((*passing, self.fault)), *HEALTHY.actions))

    @property
    def lasting(self) -> "Strike":
        return self._replace(fault=replace(self.fault, times=None))

    def __str__(self) -> str:
        kind, times = self.fault.kind, self.fault.times
        if times is None:
            return f"{kind} from request {self.request} on"
        if times == 1:
            return f"{kind} once, at request {self.request}"
        return f"{kind} {times} times, from request {self.request} on"
