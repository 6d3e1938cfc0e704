"""The ways in which a test fails through us."""

from collections.abc import Iterable

from pytest_llmfault._model.findings import Finding
from pytest_llmfault._safety.text import SafeMessage


class SpecViolation(SafeMessage, AssertionError):
    """The application broke a spec or a default rule. `findings` says which, and how."""

    __module__ = "pytest_llmfault"

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


class NotExercised(SafeMessage, AssertionError):
    """A fault never fired or a spec had no evidence, so a pass would have proved nothing."""

    __module__ = "pytest_llmfault"


class ResilienceWarning(SafeMessage, UserWarning):
    """A finding that does not fail the test unless `check` is strict."""

    __module__ = "pytest_llmfault"


class HarnessError(SafeMessage, AssertionError):
    """The simulation could not go on: a refused request, a cassette miss, a stall."""

    __module__ = "pytest_llmfault"


class Crashed(BaseException):
    """What `faults.crash` raises. `except Exception` does not catch it."""


class Runaway(HarnessError):
    """The application retried without end, and was stopped. Its history can still be judged."""

    __module__ = "pytest_llmfault"


class StateLeak(HarnessError):
    """What one scenario did has changed what a later one does."""


class Inapplicable(HarnessError):
    """A scripted fault met a request that it cannot apply to."""

    __module__ = "pytest_llmfault"
