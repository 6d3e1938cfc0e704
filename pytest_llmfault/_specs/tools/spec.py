"""The `Tools` spec."""

import difflib
import glob
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import final

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.attempts import NEVER, end_of, start_of
from pytest_llmfault._analysis.tools import (
    Episode,
    ToolUse,
    describe_run,
    episodes,
    has_results,
    run_has_failed,
    tool_calls_of,
    was_slow,
)
from pytest_llmfault._analysis.transience import is_worth_retrying
from pytest_llmfault._analysis.wording import count, describe_error, seconds
from pytest_llmfault._model.events import Attempt, Record, ToolRun
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.scenarios import (
    Action,
    AppProfile,
    Endpoint,
    Inject,
    Outage,
    Scenario,
    Wait,
    scenario_for,
)
from pytest_llmfault._model.targets import TOOL, Target
from pytest_llmfault._model.validation import check_count, check_flag, check_seconds, unknown
from pytest_llmfault._specs.defaults import conduct
from pytest_llmfault._specs.spec import (
    DOWN,
    Complaint,
    Evidence,
    Excused,
    Omission,
    Spec,
    check_given,
    set_fields,
)
from pytest_llmfault._specs.tools import rules
from pytest_llmfault._specs.tools.bad_calls import flaw_in, judge_bad_calls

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
        healthy = profile.healthy_endpoints
        names = dict.fromkeys(name for endpoint in healthy for name in endpoint.request.tools)
        # A model that calls no tool by itself is made to call one.
        openings: list[tuple[Action, ...]] = [()]
        openings += (
            (endpoint.inject(faults.tool_loop()),)
            for endpoint in healthy
            if endpoint.turns == 1 and faults.tool_loop() in endpoint.faults
        )
        for opening in openings:
            for target in (TOOL, *(f"{TOOL}/{glob.escape(name)}" for name in names)):
                for clause, trouble in _troubles(target, self.max_attempts, self.timeout):
                    # A tool that was left behind has time to finish its work.
                    ending = [Wait(self.timeout)] if self.timeout and "timeout" in clause else []
                    yield scenario_for(clause, *opening, trouble, profile.ask, *ending)
            for endpoint in healthy if self.once else ():
                for script in _failures_after_a_tool(endpoint, 0 if opening else 1):
                    clause = "a request that fails after a tool"
                    yield scenario_for(clause, *opening, script, profile.ask)

    def is_blind_to(self, records: Collection[Record]) -> bool:
        if any(record.tool_runs for record in records):
            return False
        return any(_answered(Analysis(record, None)) for record in records)

    def excuses(self, complaint: Complaint, analysis: Analysis) -> bool:
        """This spec reports a hung tool or an unhandled tool call in place of a default rule."""
        if not isinstance(complaint, Finding):
            return False
        if complaint.rule == conduct.NO_TIMEOUT.id:
            return self.timeout is not None and not complaint.attempts
        unhandled = _unhandled_calls(analysis, self)
        return complaint.rule == conduct.UNEXPECTED_ERROR.id and complaint.call in unhandled

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        is_vacuous = self._once_is_unseen(analysis)
        if not analysis.record.tool_runs:
            # Refusing a bad tool call runs no tool, so it proves nothing about these arguments.
            is_about_runs = self.max_attempts or self.timeout is not None or self.once
            # If valid tool calls ran on unwatched tools, broken ones may have run there too.
            is_vacuous |= bool(is_about_runs or _answered(analysis))
        for episode in episodes(analysis):
            for item in _Judge(self, analysis, excused, episode).evidence():
                if isinstance(item, Finding) and item.rule in _UNHANDLED:
                    _unhandled_calls(analysis, self).add(item.call)
                if isinstance(item, Finding) or not is_vacuous:
                    yield item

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
        each.name
        for episode in episodes(analysis)
        for turn, later in pairwise(episode.attempts)
        for each in tool_calls_of(turn)
        if turn.outcome == "ok" and not flaw_in(each, turn) and has_results(later.request, turn)
    }


@dataclass
class _Judge:
    spec: Tools
    analysis: Analysis
    excused: Excused
    episode: Episode

    def evidence(self) -> Evidence:
        for use, series in self.episode.series:
            yield from self._attempts(use, series)
            yield from self._timeouts(use, series)
        yield from judge_bad_calls(self.analysis, self.excused, self.episode, self.spec.feed_back)
        if self.spec.feed_back:
            yield from self._feedback()
        yield from self._repeats()

    def _attempts(self, use: ToolUse, series: list[ToolRun]) -> Evidence:
        limit, last = self.spec.max_attempts, series[-1]
        if limit is None or not any(map(run_has_failed, series)):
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
        if use.name in self.spec.once or last.outcome != "failed" or any(map(was_slow, series)):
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
        if call.departure:
            return True
        since = end_of(last)
        until = max(since, end_of(call))
        if later := self.episode.requests_after(last):
            until = min(until, max(since, start_of(later[0])))
        if call.raised and until.order >= call.end_order:
            # One tool's exception ends its siblings, in the middle of their waits.
            others = (run for run in self.episode.runs if run not in series)
            theirs = {run.raised.identity for run in others if run.raised}
            theirs.discard(last.raised.identity if last.raised else 0)
            by_sibling = call.raised.identity in theirs
            if by_sibling or self.episode.aborted(call):
                return True
        gaps = [later.started - (earlier.ended or 0) for earlier, later in pairwise(series)]
        # The next wait is taken to be at most twice the longest so far.
        due, target = until.time + 2 * max(gaps, default=0), Target(TOOL, use.name)
        return self.excused(Omission("retry", target, call, use.turn, since, until, due))

    def _timeouts(self, use: ToolUse, series: list[ToolRun]) -> Evidence:
        limit = self.spec.timeout
        for run, retry in zip(series, [*series[1:], None], strict=True):
            if limit is None or not (was_slow(run) or run.ended != run.started):
                continue
            waited = self._least_wait(run, retry)
            if waited is not None and waited > self.analysis.at_most(limit):
                expected = f"{use} is given up within {seconds(limit)}"
                observed = f"it was waited for {seconds(waited)}"
                yield rules.TIMEOUT_EXCEEDED.broken_by(use, run, expected, observed)
                return
            call = self.analysis.call_of(run)
            gave_up = retry or (run.outcome != "ok" and not (call and call.departure))
            if waited is not None and was_slow(run) and gave_up:
                yield "times a tool out"

    def _least_wait(self, run: ToolRun, retry: ToolRun | None) -> float | None:
        """How long the application surely waited for a run. None if there is no telling."""
        end, call_end = end_of(run), end_of(self.analysis.call_of(run))
        if run.outcome == "cancelled" and end < call_end:
            return end.time - run.started
        if retry and (retry.start_order < end.order or run.outcome == "ok"):
            return None  # the run was left on a thread at an unknown time before the backoff
        later = [a for a in self.episode.requests_after(run) if a.started > run.started]
        if run.outcome == "ok" and later and _holds_result(later[0], run):
            return end.time - run.started
        moved_on = min([call_end, *map(start_of, later)])
        if moved_on == NEVER:
            return None if end == NEVER else end.time - run.started
        if run.outcome != "ok" and end < moved_on:
            return end.time - run.started
        # The run may have been left behind while other tools, or their backoffs, took their time.
        others = [o for o in self.episode.runs if o is not run and o.start_order < moved_on.order]
        ends = (end_of(other) for other in others)
        signs = [*(other.started for other in others), *(e.time for e in ends if e < moved_on)]
        since = max([run.started, *signs])
        # Tools that began together may be waited for one after another.
        peers = sum(o.started == run.started and end_of(o) > moved_on for o in others)
        return max(min(end, moved_on).time - since, 0) / (1 + peers)

    def _feedback(self) -> Evidence:
        has_fed_back = False
        for use in self.episode.uses:
            *_, (_, series) = use.series()
            last = series[-1]
            if use.turn is None or not run_has_failed(last):
                continue
            later = self.episode.requests_after(last)
            if any(has_results(attempt.request, use.turn) for attempt in later):
                has_fed_back = True
                yield "feeds a failure back"
            elif not (has_fed_back or self.episode.has_looped or self._may_stop(use, series)):
                if (call := self.analysis.call_of(last)) is None:
                    continue  # the test may be driving the loop itself
                expected = f"a request with a result for {use}"
                silence = f"call {call.number} returned without one"
                observed = conduct.describe_ending(call) if call.raised else silence
                yield rules.NOT_FED_BACK.broken_by(use, last, expected, observed, call)

    def _repeats(self) -> Evidence:
        done: dict[Hashable, list[tuple[ToolUse, ToolRun]]] = defaultdict(list)
        for use in self.episode.uses:
            if use.name in self.spec.once:
                # Without `run`, two replies may belong to two requests of a user.
                key = (use.name, use.arguments) if self.episode.calls else use
                done[key] += ((use, run) for run in use.runs if run.did_work)
        had_trouble = any(event.fault for event in self.episode.events)
        for works in done.values():
            if len(works) > 1:
                use, run = works[1]
                expected = f"{describe_run(run)} does its work once"
                observed = f"it did so {len(works)} times"
                yield rules.SIDE_EFFECT_REPEATED.broken_by(use, run, expected, observed)
            elif had_trouble:
                yield "runs a tool once"
            elif any(use.turn and len(tool_calls_of(use.turn)) > 1 for use, _ in works):
                # A loop over several calls can repeat one of them with no fault at all.
                yield "runs each of a reply's tool calls once"


def _holds_result(attempt: Attempt, run: ToolRun) -> bool:
    """Whether the request quotes what `run` returned, so the application must have waited."""
    if run.snapshot.text is None or end_of(run).order > attempt.start_order:
        return False
    newest = takewhile(lambda message: message.role == "tool", reversed(attempt.request.messages))
    return any(message.content == run.snapshot.text for message in newest)


def _failures_after_a_tool(endpoint: Endpoint, first_turn: int) -> Iterator[Inject]:
    for done in range(first_turn, endpoint.turns):
        before = (faults.ok(times=done),) if done else ()
        for fault in (DOWN, faults.unavailable(times=endpoint.attempts), faults.tool_loop()):
            yield endpoint.inject(*before, fault)


def _troubles(
    target: str, max_attempts: int | None, timeout: float | None
) -> Iterator[tuple[str, Action]]:
    yield "a tool that fails once", Inject((faults.tool_error(),), target)
    yield "a tool that is down", Outage(faults.tool_error(), target)
    yield "a tool with a bug", Inject((faults.tool_error(RuntimeError),), target)
    yield "a tool that fails after its work", Inject((faults.tool_error(after=True),), target)
    if max_attempts and max_attempts > 2:
        script = (faults.tool_error(times=max_attempts - 1),)
        yield "one failure short of max_attempts", Inject(script, target)
    if timeout:
        yield "a tool that hangs", Outage(faults.tool_hang(), target)
        for share, clause in ((0.99, "just inside its timeout"), (1.01, "just past its timeout")):
            slow = faults.latency(round(timeout * share, 6))
            yield f"a tool {clause}", Inject((slow,), target)
