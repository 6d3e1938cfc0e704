"""Rules, their findings, and the relation by which one finding explains another."""

from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pytest_llmfault._analysis.tools import ToolUse
from pytest_llmfault._model.code import Site
from pytest_llmfault._model.events import Attempt, Call, Event, ToolRun
from pytest_llmfault._model.findings import Cause, CauseScope, Finding, Impact, Level

# The kind of line whose change fixes a finding. `blame` finds it in the history.
PointsAt = Literal[
    "request",  # the line that sent the last request of the evidence
    "request content",  # the same, unless an earlier broken stream left half a turn behind
    "retry decision",  # where the application decides to try again
    "retry wait",  # where it waits before it does
    "second reply",  # where it tries again, although its caller has had a part of the first reply
    "handler",  # the `except` that took the error, or that should have
    "raise",  # the line that raised the call's exception
    "reply reader",  # the code that read a broken stream, or else that asked for the reply
    "turn loop",  # the loop that keeps making new requests
    "shared state",  # the application's own line, if calls overlap, and otherwise the request
    "blocking call",  # the sleep that stopped the event loop
]


@dataclass(frozen=True)
class Rule:
    id: str
    message: str
    fix: str
    level: Level = "error"
    explained_by: tuple[Cause, ...] = ()
    # high: a wrong answer passes as right, data is lost or leaked, a side effect repeats, or a call
    # never ends. medium: it costs load, money or time. low: the call would fail anyway.
    impact: Impact = "medium"
    points_at: PointsAt = "request"
    # An SDK may break it with its default settings. That finding is the SDK's, and of low impact.
    may_be_sdk_default: bool = False
    # It judges what one call returned, so it holds for the calls that the sweep finds by tracing.
    reads_one_result: bool = False
    # A mark in the result would satisfy it, and only a control can show that there is none.
    is_met_by_a_mark: bool = False

    @property
    def is_about_retries(self) -> bool:
        return self.points_at in ("retry decision", "retry wait")

    def broken(
        self,
        attempts: Iterable[Attempt],
        *,
        expected: str,
        observed: str,
        call: Call[Any] | int | None = None,
        site: Site | None = None,
        level: Level | None = None,
        impact: Impact | None = None,
        error: str = "",
        ruled_out: Collection[Cause] = (),
    ) -> Finding:
        """Builds a finding. A `Call` is part of its evidence, and a number only says where it lies.

        `ruled_out` lists the rule's causes that this history disproves.
        """
        shown = tuple(attempts)
        number = call.number if isinstance(call, Call) else call
        if shown:
            number, site = number or shown[-1].call, site or shown[-1].site
        causes = tuple(cause for cause in self.explained_by if cause not in ruled_out)
        return Finding(
            rule=self.id,
            level=level or self.level,
            message=self.message,
            attempts=shown,
            expected=expected,
            observed=observed,
            fix=self.fix,
            impact=impact or self.impact,
            call=number,
            site=site,
            error=error,
            about_call=isinstance(call, Call),
            explained_by=causes,
        )

    def broken_by(
        self,
        use: ToolUse,
        run: ToolRun,
        expected: str,
        observed: str,
        call: Call[Any] | None = None,
    ) -> Finding:
        """Builds a finding by a run of a tool, shown by the reply that asked for the tool."""
        turns = (use.turn,) if use.turn else ()
        return self.broken(turns, expected=expected, observed=observed, call=call or run.call)


def explanations(finding: Finding, scope: CauseScope, broken: Container[str]) -> set[str]:
    """The rules that explain `finding`, among those that are `broken` in `scope`."""
    return {rule for rule, where in finding.explained_by if where == scope and rule in broken}


def shown(event: Event | None) -> tuple[Attempt, ...]:
    """The attempt as evidence. A finding lists no tool runs."""
    return (event,) if isinstance(event, Attempt) else ()
