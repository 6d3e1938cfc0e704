"""The ways in which a test fails through us."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pytest_llmfault._model.events import Attempt


@dataclass(frozen=True)
class Finding:
    """One breach of a rule, with the attempts that show it."""

    rule: str
    level: Literal["error", "warning"]
    message: str
    attempts: tuple[Attempt, ...] = ()
    expected: str = ""
    observed: str = ""
    fix: str = ""


class SpecViolation(AssertionError):
    """The application broke a spec or a default rule. `findings` says which, and how."""

    __module__ = "pytest_llmfault"

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


class NotExercised(AssertionError):
    """A fault never fired or a spec had no evidence, so a pass would have proved nothing."""

    __module__ = "pytest_llmfault"


class ResilienceWarning(UserWarning):
    """A finding that does not fail the test unless `check` is strict."""

    __module__ = "pytest_llmfault"


class HarnessError(AssertionError):
    """The simulation could not go on: a refused request, a cassette miss, a stall."""

    __module__ = "pytest_llmfault"


class Crashed(BaseException):
    """What `faults.crash` raises. `except Exception` does not catch it."""


class Runaway(HarnessError):
    """The application retried without end, and was stopped. Its history can still be judged."""

    __module__ = "pytest_llmfault"


class Inapplicable(HarnessError):
    """A scripted fault met a request that it cannot apply to."""

    __module__ = "pytest_llmfault"
