"""What the audit says while it works: its phase, how long that may take, and its first findings."""

from collections.abc import Callable, Iterable
from typing import Protocol

from pytest_llmfault._clock import real_monotonic
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._reports.findings import place

SLOW_PHASE = 10.0  # real seconds
_SECONDS_BEFORE_AN_ESTIMATE = 1.0


class Display(Protocol):
    def __call__(self, phase: str, scenarios: int, seconds_left: float | None = None) -> None: ...

    def say(self, line: str) -> None: ...


class Progress:
    def __init__(self, display: Display | None = None) -> None:
        self._display = display
        self._phase, self._began = "", real_monotonic()
        self._announced: set[object] = set()
        self._has_explained = False

    def begin(self, phase: str) -> None:
        self._phase, self._began = phase, real_monotonic()
        self.step(0)

    @property
    def seconds(self) -> float:
        """How long the phase has taken so far."""
        return real_monotonic() - self._began

    def step(self, scenarios: int, share_done: float | None = None) -> None:
        if not self._display:
            return
        left = None
        if share_done and self.seconds >= _SECONDS_BEFORE_AN_ESTIMATE:
            left = self.seconds * (1 - share_done) / share_done
        self._display(self._phase, scenarios, left)

    def say(self, line: str) -> None:
        if self._display:
            self._display.say(line)

    def announce(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if self._display and finding.impact != "low" and finding.rule not in self._announced:
                self._announced.add(finding.rule)
                where = f" at {place(finding.at)}" if finding.at else ""
                self._display.say(f"Found {finding.rule} ({finding.impact} impact){where}.")

    def explain_if_slow(self, reason: Callable[[], str]) -> None:
        if self._display and self.seconds > SLOW_PHASE and not self._has_explained:
            self._has_explained = True
            self._display.say(f"This is slow because {reason()}.")
