"""Rules, their breaches, and the relation by which one breach explains another."""

from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pytest_llmfault._analysis.tools import ToolUse
from pytest_llmfault._model.errors import IMPACTS, Finding
from pytest_llmfault._model.events import Attempt, Call, Site, ToolRun

Level = Literal["error", "warning"]
# Where a cause must be broken to explain a breach.
# call: as an error in the same call. The breach is then left out of the verdict.
# verify: as a failure in any scenario. One bug can look like another in a single history.
# audit: in any scenario. The breach then counts against the application, not the inferred spec.
Scope = Literal["call", "verify", "audit"]


class Cause(NamedTuple):
    """A rule whose breach names the bug of which another rule's breach is only a symptom."""

    rule: str
    scope: Scope = "call"


@dataclass(frozen=True)
class Breach(Finding):
    """A finding with its call and its line, which are known even if no attempt shows it."""

    call: int | None = None
    site: Site | None = None
    # From the application's code to the line to mend, which may lie in a library.
    path: tuple[Site, ...] = field(default=(), repr=False)
    about_call: bool = False  # how the call ended is part of the evidence
    explained_by: tuple[Cause, ...] = field(default=(), repr=False)

    @property
    def at(self) -> Site | None:
        """The line to mend. `site` is always the application's, and identifies the finding."""
        return self.path[-1] if self.path else self.site


@dataclass(frozen=True)
class Rule:
    id: str
    message: str
    fix: str
    level: Level = "error"
    explained_by: tuple[Cause, ...] = ()

    def broken(
        self,
        attempts: Iterable[Attempt],
        *,
        expected: str,
        observed: str,
        call: Call[Any] | int | None = None,
        site: Site | None = None,
        level: Level | None = None,
        ruled_out: Collection[Cause] = (),
    ) -> Breach:
        """Builds a breach. A `Call` is part of its evidence, and a number only says where it lies.

        `ruled_out` lists the rule's causes that this history disproves.
        """
        shown = tuple(attempts)
        number = call.number if isinstance(call, Call) else call
        if shown:
            number, site = number or shown[-1].call, site or shown[-1].site
        causes = tuple(cause for cause in self.explained_by if cause not in ruled_out)
        return Breach(
            self.id, level or self.level, self.message, shown, expected, observed, self.fix,
            call=number, site=site, about_call=isinstance(call, Call), explained_by=causes,
        )  # fmt: skip

    def broken_by(
        self,
        use: ToolUse,
        run: ToolRun,
        expected: str,
        observed: str,
        call: Call[Any] | None = None,
    ) -> Breach:
        """Builds a breach by a run of a tool, shown by the reply that asked for the tool."""
        turns = (use.turn,) if use.turn else ()
        return self.broken(turns, expected=expected, observed=observed, call=call or run.call)


def gravity(finding: Finding) -> tuple[bool, int]:
    """Sorts the worse of two breaches of one rule first."""
    return finding.level != "error", IMPACTS.index(finding.impact)


def explanations(breach: Breach, scope: Scope, broken: Container[str]) -> set[str]:
    """The rules that explain `breach`, among those that are `broken` in `scope`."""
    return {rule for rule, where in breach.explained_by if where == scope and rule in broken}


def shown(event: Attempt | ToolRun | None) -> tuple[Attempt, ...]:
    """The attempt as evidence. A finding lists no tool runs."""
    return (event,) if isinstance(event, Attempt) else ()
