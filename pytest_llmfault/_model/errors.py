"""The ways in which a test fails through us."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pytest_llmfault._model.events import Attempt
from pytest_llmfault._safety.text import SafeMessage
from pytest_llmfault._safety.urls import hide_in_urls

Impact = Literal["high", "medium", "low"]
IMPACTS: tuple[Impact, ...] = ("high", "medium", "low")  # The worst comes first.


def is_at_least(impact: Impact, least: Impact) -> bool:
    return IMPACTS.index(impact) <= IMPACTS.index(least)


@dataclass(frozen=True)
class Finding:
    """One breach of a rule, with the attempts that show it.

    `impact` ranks the harm. `owner` says whose code is at fault: "application", a library's
    import name, or "sdk".
    """

    rule: str
    level: Literal["error", "warning"]
    message: str
    attempts: tuple[Attempt, ...] = ()
    expected: str = ""
    observed: str = ""
    fix: str = ""
    impact: Impact = "medium"
    owner: str = "application"

    def __post_init__(self) -> None:
        # A test may print a finding itself, and pytest does when an assertion about one fails.
        for name in ("expected", "observed"):
            object.__setattr__(self, name, hide_in_urls(getattr(self, name)))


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


class Inapplicable(HarnessError):
    """A scripted fault met a request that it cannot apply to."""

    __module__ = "pytest_llmfault"
