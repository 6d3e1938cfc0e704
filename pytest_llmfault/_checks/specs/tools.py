"""The `Tools` spec."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import final

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import Moment, start_of
from pytest_llmfault._checks.defaults import conduct
from pytest_llmfault._checks.directed import tools as directed
from pytest_llmfault._checks.rules import Breach, count, describe_error, seconds
from pytest_llmfault._checks.spec import Evidence, Excused, Lapse, Spec, check_flag, set_field
from pytest_llmfault._checks.specs import tools_rules as rules
from pytest_llmfault._checks.specs.tools_asks import BadAsks, flaw_in
from pytest_llmfault._checks.specs.tools_jobs import (
    Episode,
    Job,
    asks_of,
    describe_run,
    end_of_run,
    episodes,
    has_results,
    run_has_failed,
    was_slow,
)
from pytest_llmfault._model.events import Attempt, Record, ToolRun
from pytest_llmfault._model.scenarios import Scenario, Terrain
from pytest_llmfault._model.targets import TOOL, Target
from pytest_llmfault._model.validation import check_count, check_seconds, unknown

# By the names of an exception's classes, since each HTTP library has a family of its own.
_WORTH_RETRYING = re.compile(r"Connect|Timeout|Network|Unavailable")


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
        if self.max_attempts is not None:
            check_count("max_attempts", self.max_attempts)
        if self.timeout is not None:
            check_seconds("timeout", self.timeout)
        if self.timeout == 0:
            raise ValueError("timeout=0 leaves no time for any tool. For no limit, leave it out.")
        check_flag("feed_back", self.feed_back)
        is_many = isinstance(self.once, Iterable) and not isinstance(self.once, str)
        names = tuple(self.once) if is_many else (self.once,)
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"once={self.once!r} must be the names of tools, such as ['refund'].")
        set_field(self, "once", names)

    def how_to_exercise(self) -> str:
        advice = (
            "No watched tool ran, or nothing went wrong with one. Give the application"
            " llmfault.tool(your_tool, faults.tool_error()), and have the model ask for it with"
            " llmfault.reply(ToolCall(...), 'Done.')."
        )
        if self.once:
            advice += f" The tools in once= need llmfault.tool too: {', '.join(self.once)}."
        return advice

    def scenarios(self, terrain: Terrain) -> Iterator[Scenario]:
        return directed.scenarios(self, terrain)

    def is_blind_to(self, records: Collection[Record]) -> bool:
        if any(record.tool_runs for record in records):
            return False
        return any(_answered(Analysis(record, None)) for record in records)

    def overrides(self, breach: Breach, analysis: Analysis) -> bool:
        """A finding on a tool names the cause of the error, or the wait, that the call ended in."""
        if breach.rule == conduct.NO_TIMEOUT.id:
            return self.timeout is not None and not breach.attempts
        unhandled = analysis.memo((self, "unhandled"), set[int | None])
        return breach.rule == conduct.UNEXPECTED_ERROR.id and breach.call in unhandled

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        is_vacuous = self._once_is_unseen(analysis)
        if not analysis.record.tool_runs:
            # Handling a bad tool call takes no run, and shows nothing of a promise about runs.
            is_about_runs = self.max_attempts or self.timeout is not None or self.once
            # If sound calls were answered unseen, broken ones may have run unseen too.
            is_vacuous |= bool(is_about_runs or _answered(analysis))
        unhandled = analysis.memo((self, "unhandled"), set[int | None])
        for episode in episodes(analysis):
            for item in _Judge(self, analysis, excused, episode).evidence():
                if isinstance(item, Breach) and item.rule.endswith("-unhandled"):
                    unhandled.add(item.call)
                if isinstance(item, Breach) or not is_vacuous:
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


def _answered(analysis: Analysis) -> set[str]:
    """The tools for whose sound calls the model was given a result."""
    return {
        ask.name
        for episode in episodes(analysis)
        for turn, later in pairwise(episode.attempts)
        for ask in asks_of(turn)
        if turn.outcome == "ok" and not flaw_in(ask, turn) and has_results(later.request, turn)
    }


@dataclass
class _Judge:
    spec: Tools
    analysis: Analysis
    excused: Excused
    episode: Episode

    def evidence(self) -> Evidence:
        for job in self.episode.jobs:
            for series in job.series():
                yield from self._attempts(job, series)
                yield from self._timeouts(job, series)
        yield from BadAsks(self.analysis, self.excused, self.episode).judge(self.spec.feed_back)
        if self.spec.feed_back:
            yield from self._feedback()
        yield from self._repeats()

    def _attempts(self, job: Job, series: list[ToolRun]) -> Evidence:
        limit, last = self.spec.max_attempts, series[-1]
        if limit is None or not any(map(run_has_failed, series)):
            return
        # The same call made twice in one reply has twice the attempts.
        if len(series) > limit * max(len(job.asks), 1):
            expected = f"at most {count(limit, 'attempt')} of {job}"
            yield job.broke(rules.TOO_MANY, last, expected, count(len(series), "attempt"))
        elif len(series) >= limit or last.outcome == "ok":
            if len(series) > 1 or limit == 1:
                yield "retries a tool"
        elif not self._is_owed_a_retry(job, series):
            return
        elif self._may_stop(job, series):
            yield "yields to another spec"
        else:
            assert last.error
            yield job.broke(
                rules.TOO_FEW,
                last,
                f"{count(limit, 'attempt')} of {job}",
                f"{count(len(series), 'attempt')}, the last ending in {describe_error(last.error)}",
            )

    def _is_owed_a_retry(self, job: Job, series: list[ToolRun]) -> bool:
        last = series[-1]
        if job.name in self.spec.once or last.outcome != "failed" or any(map(was_slow, series)):
            return False  # a try that was left behind may yet do the work
        # Of several like calls, each failure may be the retry of another.
        if len(job.asks) > 1 and len(job.runs) > len(job.asks):
            return False
        return any(_WORTH_RETRYING.search(kind.__name__) for kind in type(last.error).__mro__)

    def _may_stop(self, job: Job, series: list[ToolRun]) -> bool:
        """Whether something other than its policy on tools may have stopped the application."""
        last = series[-1]
        call = self.analysis.calls.get(last.call or 0)
        if call is None:
            return False
        since = end_of_run(last)
        until = max(since, Moment(call.end_order, call.ended))
        if later := self.episode.requests_after(last):
            until = min(until, max(since, start_of(later[0])))
        if call.error is not None and until.order >= call.end_order:
            # One tool's exception ends its siblings, in the middle of their waits.
            others = (run for run in self.episode.runs if run not in series)
            by_sibling = any(
                run.error is call.error for run in others if run.error is not last.error
            )
            if by_sibling or self.episode.was_aborted(call):
                return True
        gaps = [later.started - (earlier.ended or 0) for earlier, later in pairwise(series)]
        lapse = Lapse(
            kind="retry",
            target=Target(TOOL, job.name),
            call=call,
            after=job.turn,
            since=since,
            until=until,
            due=until.time + 2 * max(gaps, default=0),
        )
        return self.excused(lapse)

    def _timeouts(self, job: Job, series: list[ToolRun]) -> Evidence:
        limit = self.spec.timeout
        for run, retry in zip(series, [*series[1:], None], strict=True):
            if limit is None or not (was_slow(run) or run.ended != run.started):
                continue
            waited = self._least_wait(run, retry)
            if waited is not None and waited > self.analysis.at_most(limit):
                expected = f"{job} is given up within {seconds(limit)}"
                observed = f"it was waited for {seconds(waited)}"
                yield job.broke(rules.TIMEOUT_EXCEEDED, run, expected, observed)
                return
            if waited is not None and was_slow(run) and (retry or run.outcome != "ok"):
                yield "times a tool out"

    def _least_wait(self, run: ToolRun, retry: ToolRun | None) -> float | None:
        """How long the application surely waited for a run. None if there is no telling."""
        end = end_of_run(run)
        if run.outcome == "cancelled" and end < self._end_of_call(run):
            return end.time - run.started
        if retry and (retry.start_order < end.order or run.outcome == "ok"):
            return None  # it was left behind on a thread, at some time before the backoff
        later = [a for a in self.episode.requests_after(run) if a.started > run.started]
        if run.outcome == "ok" and later and _holds_result(later[0], run):
            return end.time - run.started
        moved_on = min([self._end_of_call(run), *map(start_of, later)])
        if moved_on.time == float("inf"):
            return None if end.time == moved_on.time else end.time - run.started
        if run.outcome != "ok" and end < moved_on:
            return end.time - run.started
        # It may have been left behind while other tools, or their backoffs, took their time.
        others = [
            other
            for other in self.episode.runs
            if other is not run and other.start_order < moved_on.order
        ]
        ends = (end_of_run(other) for other in others)
        signs = [*(other.started for other in others), *(e.time for e in ends if e < moved_on)]
        since = max([run.started, *signs])
        # Tools that began together may be waited for one after another.
        peers = sum(o.started == run.started and end_of_run(o) > moved_on for o in others)
        return max(min(end, moved_on).time - since, 0) / (1 + peers)

    def _end_of_call(self, run: ToolRun) -> Moment:
        call = self.analysis.calls.get(run.call or 0)
        return Moment(call.end_order, call.ended) if call else Moment(float("inf"), float("inf"))

    def _feedback(self) -> Evidence:
        has_fed_back = False
        for job in self.episode.jobs:
            *_, series = job.series()
            last = series[-1]
            if job.turn is None or not run_has_failed(last):
                continue
            later = self.episode.requests_after(last)
            if any(has_results(attempt.request, job.turn) for attempt in later):
                has_fed_back = True
                yield "feeds a failure back"
            elif not (has_fed_back or self.episode.has_looped or self._may_stop(job, series)):
                if (call := self.analysis.calls.get(last.call or 0)) is None:
                    continue  # the test may be driving the loop itself
                ending = f"call {call.number} returned without one"
                yield job.broke(
                    rules.NOT_FED_BACK,
                    last,
                    f"a request with a result for {job}",
                    conduct.describe_ending(call) if call.error else ending,
                )

    def _repeats(self) -> Evidence:
        done: dict[Hashable, list[tuple[Job, ToolRun]]] = defaultdict(list)
        for job in self.episode.jobs:
            if job.name in self.spec.once:
                # Without `run`, two replies may belong to two requests of a user.
                key = (job.name, job.arguments) if self.episode.calls else job
                done[key] += ((job, run) for run in job.runs if run.did_work)
        had_trouble = any(event.fault for event in self.episode.events)
        for works in done.values():
            if len(works) > 1:
                job, run = works[1]
                yield job.broke(
                    rules.SIDE_EFFECT_REPEATED,
                    run,
                    f"{describe_run(run)} does its work once",
                    f"it did so {len(works)} times",
                )
            elif had_trouble:
                yield "runs a tool once"


def _holds_result(attempt: Attempt, run: ToolRun) -> bool:
    """Whether the request quotes what `run` returned, so the application must have waited."""
    if not isinstance(run.value, str) or end_of_run(run).order > attempt.start_order:
        return False
    newest = takewhile(lambda message: message.role == "tool", reversed(attempt.request.messages))
    return any(message.content == run.value for message in newest)
