"""The `Tools` spec."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import final

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.tools import (
    AgentRun,
    agent_runs,
    has_results,
    tool_calls_of,
)
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Scenario
from pytest_llmfault._model.validation import check_count, check_flag, check_seconds, unknown
from pytest_llmfault._specs.defaults import behaviour
from pytest_llmfault._specs.spec import (
    Complaint,
    Evidence,
    Excused,
    Spec,
    check_given,
    set_fields,
)
from pytest_llmfault._specs.tools import rules
from pytest_llmfault._specs.tools.bad_calls import flaw_in, judge_bad_calls
from pytest_llmfault._specs.tools.runs import ToolRunJudge
from pytest_llmfault._specs.tools.scenarios import for_tools

_UNHANDLED = (rules.UNKNOWN_TOOL_UNHANDLED.id, rules.BROKEN_ARGUMENTS_UNHANDLED.id)


@final
@dataclass(frozen=True, repr=False, kw_only=True)
class Tools(Spec):
    """The application runs the model's tool calls with care. It sees those in `llmfault.tool`.

    A tool that fails is tried `max_attempts` times, and one that hangs is given up within `timeout`
    seconds. With `feed_back`, the model is told of a failure. Broken arguments never run, and the
    tools named in `once` never do the same work twice.
    """

    max_attempts: int | None = None
    timeout: float | None = None
    feed_back: bool = True
    once: Iterable[str] = ()

    rules = rules.RULES

    def __post_init__(self) -> None:
        check_given(check_count, max_attempts=self.max_attempts)
        check_given(check_seconds, timeout=self.timeout)
        if self.timeout == 0:
            raise ValueError("timeout=0 leaves no time for any tool. For no limit, leave it out.")
        check_flag("feed_back", self.feed_back)
        is_many = isinstance(self.once, Iterable) and not isinstance(self.once, str)
        names = tuple(self.once) if is_many else (self.once,)
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"once={self.once!r} must be the names of tools, such as ['refund'].")
        set_fields(self, once=names)

    def how_to_exercise(self) -> str:
        advice = (
            "No watched tool ran, or nothing went wrong with one. Give the application"
            " llmfault.tool(your_tool, faults.tool_error()), and have the model ask for it with"
            " llmfault.reply(ToolCall(...), 'Done.')."
        )
        if self.once:
            advice += f" The tools in once= need llmfault.tool too: {', '.join(self.once)}."
        return advice

    def scenarios(self, profile: AppProfile) -> Iterator[Scenario]:
        return for_tools(
            profile, max_attempts=self.max_attempts, timeout=self.timeout, has_once=bool(self.once)
        )

    def is_blind_to(self, records: Collection[Record]) -> bool:
        if any(record.tool_runs for record in records):
            return False
        return any(_answered(Analysis(record, None)) for record in records)

    def excuses(self, complaint: Complaint, analysis: Analysis) -> bool:
        """This spec reports a hung tool or an unhandled tool call in place of a default rule."""
        if not isinstance(complaint, Finding):
            return False
        if complaint.rule == behaviour.NO_TIMEOUT.id:
            return self.timeout is not None and not complaint.attempts
        unhandled = _unhandled_calls(analysis, self)
        return complaint.rule == behaviour.UNEXPECTED_ERROR.id and complaint.call in unhandled

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        is_vacuous = self._once_is_unseen(analysis)
        if not analysis.record.tool_runs:
            # Refusing a bad tool call runs no tool, so it proves nothing about these arguments.
            is_about_runs = self.max_attempts or self.timeout is not None or self.once
            # If valid tool calls ran on unwatched tools, broken ones may have run there too.
            is_vacuous |= bool(is_about_runs or _answered(analysis))
        for agent_run in agent_runs(analysis):
            for item in self._evidence(agent_run, analysis, excused):
                if isinstance(item, Finding) and item.rule in _UNHANDLED:
                    _unhandled_calls(analysis, self).add(item.call)
                if isinstance(item, Finding) or not is_vacuous:
                    yield item

    def _evidence(self, agent_run: AgentRun, analysis: Analysis, excused: Excused) -> Evidence:
        runs = ToolRunJudge(analysis, excused, agent_run, tuple(self.once))
        for use, series in agent_run.series:
            if self.max_attempts is not None:
                yield from runs.attempts(use, series, self.max_attempts)
            if self.timeout is not None:
                yield from runs.timeouts(use, series, self.timeout)
        yield from judge_bad_calls(analysis, excused, agent_run, self.feed_back)
        if self.feed_back:
            yield from runs.feedback()
        yield from runs.repeats()

    def _once_is_unseen(self, analysis: Analysis) -> bool:
        """Whether a tool in `once` could have repeated without our knowing."""
        record = analysis.record
        ran = {run.name for run in record.tool_runs}
        if ran.issuperset(self.once):
            return False
        known = ran.union(*(attempt.request.tools for attempt in record.attempts))
        for name in set(self.once) - known:
            if difflib.get_close_matches(name, known, cutoff=0.8):
                raise ValueError(f"once=: {unknown('tool', name, known)}")
        return known.isdisjoint(self.once) or not (_answered(analysis) - ran).isdisjoint(self.once)


@cached
def _unhandled_calls(analysis: Analysis, spec: Tools) -> set[int | None]:
    """The calls that a bad tool call ended. `judge` fills the set before `excuses` reads it."""
    return set()


def _answered(analysis: Analysis) -> set[str]:
    """The tools for whose sound calls the model was given a result."""
    return {
        tool_call.name
        for agent_run in agent_runs(analysis)
        for turn, later in pairwise(agent_run.attempts)
        for tool_call in tool_calls_of(turn)
        if turn.outcome == "ok" and not flaw_in(tool_call, turn)
        if has_results(later.request, turn)
    }
