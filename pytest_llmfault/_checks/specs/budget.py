"""The `Budget` spec."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, final

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import end_of
from pytest_llmfault._checks.directed import budget as directed
from pytest_llmfault._checks.rules import Rule, count, seconds
from pytest_llmfault._checks.spec import Evidence, Excused, Lapse, Spec
from pytest_llmfault._checks.specs.tools_jobs import Episode, asks_of, describe_run, episodes
from pytest_llmfault._model.events import Attempt, Call, ToolRun
from pytest_llmfault._model.scenarios import Scenario, Terrain
from pytest_llmfault._model.targets import TOOL, Target
from pytest_llmfault._model.validation import check_count, check_seconds
from pytest_llmfault._wire import estimate_tokens

ATTEMPTS = Rule(
    "budget-attempts-exceeded",
    "A call sent a request after it had used all of its attempts.",
    "Count every request of the call, retries and fallbacks too, and stop at the limit.",
)
TOKENS = Rule(
    "budget-tokens-exceeded",
    "A call sent a request after it had spent its tokens.",
    "Add up the input and output tokens of every reply, and look at the sum before each request.",
)
SECONDS = Rule(
    "budget-seconds-exceeded",
    "A call began new work after its time was up.",
    "Look at the deadline before each request and each retry, after the wait as well as before.",
)
TOOL_CALLS = Rule(
    "budget-tool-calls-exceeded",
    "A call ran a tool after it had used all of its tool calls.",
    "Count each tool call, not each turn: one reply may hold several.",
)


@final
@dataclass(frozen=True, repr=False, kw_only=True)
class Budget(Spec):
    """No call starts new work once it has spent a limit. The step that spends it may finish.

    `attempts` counts requests, `tokens` the input and output that replies report, and `tool_calls`
    the calls of the tools in `llmfault.tool`. `target` narrows which requests, or tools, count.
    """

    attempts: int | None = None
    tokens: int | None = None
    seconds: float | None = None
    tool_calls: int | None = None
    target: str | None = None

    rules = (ATTEMPTS, TOKENS, SECONDS, TOOL_CALLS)

    def __post_init__(self) -> None:
        counts = {"attempts": self.attempts, "tokens": self.tokens, "tool_calls": self.tool_calls}
        if self.seconds is not None:
            check_seconds("seconds", self.seconds)
        elif all(limit is None for limit in counts.values()):
            raise ValueError(
                "Budget needs at least one of attempts=, tokens=, seconds= and tool_calls=."
            )
        if self.seconds == 0:
            raise ValueError("seconds=0 leaves no time for any work.")
        for name, limit in counts.items():
            if limit is not None:
                check_count(name, limit)
        if self._aim.provider == TOOL and (self.attempts or self.tokens):
            raise ValueError(
                f"target={self.target!r} is a tool, and attempts= and tokens= count requests."
            )

    @property
    def _aim(self) -> Target:
        return Target.parse(self.target)

    def named_targets(self) -> Collection[Target]:
        return () if self._aim.provider == TOOL else (self._aim,)

    def how_to_exercise(self) -> str:
        tools = ", with the tools given to llmfault.tool()" if self.tool_calls else ""
        return (
            "No call came up against a limit. Start llmfault.outage('tool_loop'), and call the"
            f" application through llmfault.run(){tools}."
        )

    def scenarios(self, terrain: Terrain) -> Iterator[Scenario]:
        return directed.scenarios(self, terrain)

    def _requests(self, call: Call[Any]) -> list[Attempt]:
        aim = self._aim
        return [attempt for attempt in call.attempts if aim.matches(attempt.request)]

    def _covers_tool(self, name: str) -> bool:
        return self._aim.provider != TOOL or fnmatchcase(name, self._aim.model)

    def _covers(self, lapse: Lapse) -> bool:
        aim, other = self._aim, lapse.target
        if other.provider == TOOL:
            return self._covers_tool(other.model)
        if lapse.kind == "retry" and lapse.after:
            return aim.matches(lapse.after.request)
        same_provider = "*" in (aim.provider, other.provider) or aim.provider == other.provider
        return same_provider and (other.model == "*" or fnmatchcase(other.model, aim.model))

    def excuses(self, lapse: Lapse, analysis: Analysis) -> bool:
        """A call need not start what it has, or would soon have, nothing left for."""
        call = lapse.call
        if call is None or lapse.kind == "wait" or not self._covers(lapse):
            return False
        if self.seconds and analysis.at_most(lapse.due - call.started) >= self.seconds:
            return True
        sent = [a for a in self._requests(call) if a.start_order < lapse.until.order]
        if self.attempts and len(sent) >= self.attempts:
            return True
        if self.tokens and sent:
            # An application may charge itself for failed requests, and for the next in advance.
            spent = sum(_tokens(a) or estimate_tokens(a.request) for a in sent)
            if spent + estimate_tokens(sent[-1].request) >= self.tokens:
                return True
        if self.tool_calls and lapse.target.provider == TOOL:
            # It may count what it was asked for, or each try.
            asked = [ask.name for attempt in call.attempts for ask in asks_of(attempt)]
            ran = [run.name for run in analysis.record.tool_runs if run.call == call.number]
            used = max(sum(map(self._covers_tool, names)) for names in (asked, ran))
            return used >= self.tool_calls
        return False

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        for episode in episodes(analysis):
            for call in episode.calls:
                sent = self._requests(call)
                tries = list(self._tries(episode, call))
                # To stop while the model wants more keeps a budget, however much of it is left.
                is_cut_short = any(map(asks_of, call.attempts[-1:])) and any(
                    attempt.fault for attempt in call.attempts
                )
                if self.attempts and sent:
                    yield from _attempts(self.attempts, sent, is_cut_short)
                if self.tokens and sent:
                    yield from _token_count(self.tokens, sent, is_cut_short)
                if self.seconds and (sent or tries):
                    own = tries if self._aim == Target() or self._aim.provider == TOOL else []
                    yield from _time(self.seconds, call, sent, own, analysis, is_cut_short)
                if self.tool_calls and tries:
                    yield from _tool_calls(self.tool_calls, tries, is_cut_short)

    def _tries(self, episode: Episode, call: Call[Any]) -> Iterator["_Tries"]:
        for job in episode.jobs:
            for series in job.series():
                if series[0].call == call.number and self._covers_tool(job.name):
                    yield _Tries(job.turn, series)


@dataclass(frozen=True, slots=True)
class _Tries:
    """One tool call, with its retries."""

    turn: Attempt | None
    runs: list[ToolRun]

    @property
    def begun(self) -> int:
        """The order at which its step began. The tool calls of one reply are one step."""
        return (self.turn or self.runs[0]).start_order


def _tokens(attempt: Attempt) -> int:
    """What the reply said it cost. One that broke off has not said."""
    reply = attempt.reply
    if reply is None or reply.finish is None or attempt.outcome not in ("ok", "failed"):
        return 0
    return reply.usage.input_tokens + reply.usage.output_tokens


def _attempts(limit: int, sent: list[Attempt], is_cut_short: bool) -> Evidence:
    # The application has no say in the retries that its SDK makes.
    if late := [attempt for attempt in sent[limit:] if not attempt.sdk_retry]:
        yield ATTEMPTS.broken(
            late[:1],
            expected=f"at most {count(limit, 'request')}",
            observed=f"call {late[0].call} sent {len(sent)}",
        )
    elif is_cut_short or len(sent) >= limit:
        yield "attempts"


def _token_count(limit: int, sent: list[Attempt], is_cut_short: bool) -> Evidence:
    total = 0
    for index, attempt in enumerate(sent):
        if total > limit and not attempt.sdk_retry:
            known = sum(_tokens(earlier) for earlier in sent[:index] if _knew(attempt, earlier))
            if known > limit:
                yield TOKENS.broken(
                    (attempt,),
                    expected=f"no request once {count(limit, 'token')} are spent",
                    observed=f"#{attempt.number} began after {known}, and call {attempt.call}"
                    f" spent {sum(map(_tokens, sent))} in all",
                )
                return
        total += _tokens(attempt)
    if is_cut_short or total >= limit:
        yield "tokens"


def _knew(attempt: Attempt, earlier: Attempt) -> bool:
    """Whether `attempt` was decided on after `earlier`'s reply, and not launched beside it."""
    end = end_of(earlier)
    return end.order < attempt.start_order and (
        attempt.actor == earlier.actor
        or end.time < attempt.started
        or len(attempt.request.messages) > len(earlier.request.messages)
    )


def _time(
    limit: float,
    call: Call[Any],
    sent: list[Attempt],
    tries: list[_Tries],
    analysis: Analysis,
    is_cut_short: bool,
) -> Evidence:
    starts: list[Attempt | ToolRun] = [attempt for attempt in sent if not attempt.sdk_retry]
    # The first try of a tool that the model asked for belongs to the step that asked.
    starts += (run for each in tries for run in each.runs[each.turn is not None :])
    late = [work for work in starts if work.started - call.started > analysis.at_most(limit)]
    if late:
        work = min(late, key=lambda work: work.start_order)
        what = f"#{work.number}" if isinstance(work, Attempt) else describe_run(work)
        yield SECONDS.broken(
            (work,) if isinstance(work, Attempt) else (),
            expected=f"no new work after {seconds(limit)}",
            observed=f"{what} began {seconds(work.started - call.started)} into call {call.number}",
            call=call,
        )
    elif call.duration >= limit or (is_cut_short and call.duration > analysis.instant):
        yield "seconds"


def _tool_calls(limit: int, tries: list[_Tries], is_cut_short: bool) -> Evidence:
    tries = sorted(tries, key=lambda each: each.begun)
    if late := [each for each in tries[limit:] if each.begun > tries[limit - 1].begun]:
        run = late[0].runs[0]
        yield TOOL_CALLS.broken(
            (late[0].turn,) if late[0].turn else (),
            expected=f"at most {count(limit, 'tool call')}",
            observed=f"call {run.call} made {len(tries)}",
            call=run.call,
        )
    elif is_cut_short or len(tries) >= limit:
        yield "tool calls"
