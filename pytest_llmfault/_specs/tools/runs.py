"""What `Tools` demands of the runs of tools: retries, timeouts, feedback and no repeats."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import NEVER, end_of, start_of
from pytest_llmfault._analysis.effects import Repeat, effect_of_run, find_repeats
from pytest_llmfault._analysis.tools import (
    AgentRun,
    ToolUse,
    describe_run,
    has_results,
    run_has_failed,
    tool_calls_of,
    was_slow,
)
from pytest_llmfault._analysis.transience import is_worth_retrying
from pytest_llmfault._analysis.wording import count, describe_error, seconds
from pytest_llmfault._model.events import Attempt, ToolRun
from pytest_llmfault._model.targets import TOOL, Target
from pytest_llmfault._specs.defaults import behaviour
from pytest_llmfault._specs.spec import (
    Evidence,
    Excused,
    Omission,
)
from pytest_llmfault._specs.tools import rules


@dataclass
class ToolRunJudge:
    """Judges the runs of tools in one call, and in the calls that resumed it."""

    analysis: Analysis
    excused: Excused
    agent_run: AgentRun
    once: Collection[str]

    def attempts(self, use: ToolUse, series: list[ToolRun], limit: int) -> Evidence:
        last = series[-1]
        if not any(map(run_has_failed, series)):
            return
        allowed, tried = f"{count(limit, 'attempt')} of {use}", count(len(series), "attempt")
        # The same call made twice in one reply has twice the attempts.
        if len(series) > limit * max(len(use.tool_calls), 1):
            yield rules.TOO_MANY.broken_by(use, last, f"at most {allowed}", tried)
        elif len(series) >= limit or last.outcome == "ok":
            if len(series) > 1 or limit == 1:
                yield "retries a tool"
        elif not self._is_owed_a_retry(use, series):
            return
        elif self._may_stop(use, series):
            yield "yields to another spec"
        else:
            assert last.raised
            observed = f"{tried}, the last ending in {describe_error(last.raised)}"
            yield rules.TOO_FEW.broken_by(use, last, allowed, observed)

    def _is_owed_a_retry(self, use: ToolUse, series: list[ToolRun]) -> bool:
        last = series[-1]
        if use.name in self.once or last.outcome != "failed" or any(map(was_slow, series)):
            return False  # a try that was left behind may yet do the work
        # When a reply holds the same call twice, any run may be the retry of another.
        if len(use.tool_calls) > 1 and len(use.runs) > len(use.tool_calls):
            return False
        return is_worth_retrying(last, self.analysis)

    def _may_stop(self, use: ToolUse, series: list[ToolRun]) -> bool:
        """Whether something other than its policy on tools may have stopped the application."""
        last = series[-1]
        call = self.analysis.call_of(last)
        if call is None:
            return False
        if call.caller_exit:
            return True
        since, until = end_of(last), self.analysis.moved_on(last)
        if call.raised and until.order >= call.end_order:
            # One tool's exception ends its siblings, in the middle of their waits.
            others = (run for run in self.agent_run.runs if run not in series)
            theirs = {run.raised.identity for run in others if run.raised}
            theirs.discard(last.raised.identity if last.raised else 0)
            by_sibling = call.raised.identity in theirs
            if by_sibling or self.agent_run.aborted(call):
                return True
        gaps = [later.started - (earlier.ended or 0) for earlier, later in pairwise(series)]
        # The next wait is taken to be at most twice the longest so far.
        due, target = until.time + 2 * max(gaps, default=0), Target(TOOL, use.name)
        return self.excused(Omission("retry", target, call, use.turn, since, until, due))

    def timeouts(self, use: ToolUse, series: list[ToolRun], limit: float) -> Evidence:
        for run, retry in zip(series, [*series[1:], None], strict=True):
            if not was_slow(run) and run.ended == run.started:
                continue
            waited = self._least_wait(run, retry)
            if waited is not None and waited > self.analysis.at_most(limit):
                expected = f"{use} is given up within {seconds(limit)}"
                observed = f"it was waited for {seconds(waited)}"
                yield rules.TIMEOUT_EXCEEDED.broken_by(use, run, expected, observed)
                return
            call = self.analysis.call_of(run)
            gave_up = retry or (run.outcome != "ok" and not (call and call.caller_exit))
            if waited is not None and was_slow(run) and gave_up:
                yield "times a tool out"

    def _least_wait(self, run: ToolRun, retry: ToolRun | None) -> float | None:
        """How long the application surely waited for a run. None if there is no telling."""
        end, call_end = end_of(run), end_of(self.analysis.call_of(run))
        if run.outcome == "cancelled" and end < call_end:
            return end.time - run.started
        if retry and (retry.start_order < end.order or run.outcome == "ok"):
            return None  # the run was left on a thread at an unknown time before the backoff
        later = [a for a in self.agent_run.requests_after(run) if a.started > run.started]
        if run.outcome == "ok" and later and _holds_result(later[0], run):
            return end.time - run.started
        moved_on = min([call_end, *map(start_of, later)])
        if moved_on == NEVER:
            return None if end == NEVER else end.time - run.started
        if run.outcome != "ok" and end < moved_on:
            return end.time - run.started
        # The run may have been left behind while other tools, or their backoffs, took their time.
        others = [o for o in self.agent_run.runs if o is not run and o.start_order < moved_on.order]
        ends = (end_of(other) for other in others)
        activity = [*(other.started for other in others), *(e.time for e in ends if e < moved_on)]
        since = max([run.started, *activity])
        # Tools that began together may be waited for one after another.
        peers = sum(o.started == run.started and end_of(o) > moved_on for o in others)
        return max(min(end, moved_on).time - since, 0) / (1 + peers)

    def feedback(self) -> Evidence:
        has_fed_back = False
        for use in self.agent_run.uses:
            *_, (_, series) = use.series()
            last = series[-1]
            if use.turn is None or not run_has_failed(last):
                continue
            later = self.agent_run.requests_after(last)
            if any(has_results(attempt.request, use.turn) for attempt in later):
                has_fed_back = True
                yield "feeds a failure back"
            elif not (has_fed_back or self.agent_run.has_looped or self._may_stop(use, series)):
                if (call := self.analysis.call_of(last)) is None:
                    continue  # the test may be driving the loop itself
                expected = f"a request with a result for {use}"
                silence = f"call {call.number} returned without one"
                observed = behaviour.describe_ending(call) if call.raised else silence
                yield rules.NOT_FED_BACK.broken_by(use, last, expected, observed, call)

    def repeats(self) -> Evidence:
        had_trouble = any(event.fault for event in self.agent_run.events)
        for uses in self._uses_that_must_not_repeat():
            done = {run.number: (run, use) for use in uses for run in use.runs if run.did_work}
            effects = [effect_of_run(run, use) for run, use in done.values()]
            repeats: dict[int, list[Repeat[ToolRun]]] = defaultdict(list)
            for repeat in find_repeats(effects, self.analysis):
                repeats[repeat.first.number].append(repeat)
            for of_one_run in repeats.values():
                repeat = of_one_run[0]
                run, use = done[repeat.again.number]
                finding = rules.SIDE_EFFECT_REPEATED.broken_by(
                    use,
                    run,
                    f"{describe_run(run)} does its work once",
                    repeat.with_doubt(f"it did so {len(of_one_run) + 1} times"),
                )
                yield replace(finding, level=repeat.level)
            if repeats:
                continue
            if had_trouble:
                yield "runs a tool once"
            elif any(use.turn and len(tool_calls_of(use.turn)) > 1 for _, use in done.values()):
                # A loop over several calls can repeat one of them with no fault at all.
                yield "runs each of a reply's tool calls once"

    def _uses_that_must_not_repeat(self) -> Iterable[list[ToolUse]]:
        """The uses of the tools in `once`. No run may repeat another run of the same list."""
        groups: dict[Hashable, list[ToolUse]] = defaultdict(list)
        for use in self.agent_run.uses:
            if use.name in self.once:
                # Without `run`, two replies may belong to two requests of a user.
                groups[use.name if self.agent_run.calls else use].append(use)
        return groups.values()


def _holds_result(attempt: Attempt, run: ToolRun) -> bool:
    """Whether the request quotes what `run` returned, so the application must have waited."""
    if run.snapshot.text is None or end_of(run).order > attempt.start_order:
        return False
    newest = takewhile(lambda message: message.role == "tool", reversed(attempt.request.messages))
    return any(message.content == run.snapshot.text for message in newest)
