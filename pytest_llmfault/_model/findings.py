"""A finding: one violation of a rule, with its evidence, its location and its identity."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_llmfault._model.code import Site
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._safety.urls import hide_in_urls

Level = Literal["error", "warning"]
Impact = Literal["high", "medium", "low"]
IMPACTS: tuple[Impact, ...] = ("high", "medium", "low")  # The worst comes first.
# Where a cause must be found in order to explain a finding.
# call: as an error in the same call. The finding is then left out of the verdict.
# search: as a failure in any scenario, since one bug can look like another in a single history.
# inference: in any scenario. The finding then counts against the application, and not against a
# spec that was inferred from its behaviour.
CauseScope = Literal["call", "search", "inference"]


def is_at_least(impact: Impact, least: Impact) -> bool:
    return IMPACTS.index(impact) <= IMPACTS.index(least)


class Cause(NamedTuple):
    """A rule that names the bug of which another rule's finding is only a symptom."""

    rule: str
    scope: CauseScope = "call"


class Bug(NamedTuple):
    """The identity of a finding. Two findings are the same bug if they agree on this."""

    rule: str
    at: Site | None
    error: str


@dataclass(frozen=True)
class Finding:
    """One violation of a rule, with the attempts that show it.

    `impact` ranks the harm. `owner` says whose code is at fault: "application", a library's import
    name, or "sdk".
    """

    rule: str
    level: Level
    message: str
    attempts: tuple[Attempt, ...] = ()
    expected: str = ""
    observed: str = ""
    fix: str = ""
    impact: Impact = "medium"
    owner: str = "application"
    call: int | None = None  # the number of the call in which the rule was broken
    site: Site | None = None  # the application's line that sent the request or raised the error
    # The lines that lead from the application's code to the line to fix, which may be a library's.
    path: tuple[Site, ...] = field(default=(), repr=False)
    error: str = field(default="", repr=False)  # the name of the exception, if that is the bug
    about_call: bool = field(default=False, repr=False)  # how the call ended is evidence too
    explained_by: tuple[Cause, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        # A test may print a finding itself, and pytest does when an assertion about one fails.
        for name in ("expected", "observed"):
            object.__setattr__(self, name, hide_in_urls(getattr(self, name)))

    @property
    def at(self) -> Site | None:
        """The line to fix."""
        return self.path[-1] if self.path else self.site

    @property
    def bug(self) -> Bug:
        return Bug(self.rule, self.at, self.error)


def worst_first(finding: Finding) -> tuple[bool, int]:
    """A sort key for the findings of one rule: errors before warnings, and then by impact."""
    return finding.level != "error", IMPACTS.index(finding.impact)
