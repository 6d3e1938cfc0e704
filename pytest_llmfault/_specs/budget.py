"""The `Budget` spec."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, final

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import end_of
from pytest_llmfault._analysis.tools import Series, agent_runs, describe_event, tool_calls_of
from pytest_llmfault._analysis.wording import count, seconds
from pytest_llmfault._model.events import Attempt, Call, Event
from pytest_llmfault._model.profiles import AppProfile, Endpoint
from pytest_llmfault._model.scenarios import Outage, Scenario
from pytest_llmfault._model.targets import TOOL, Target
from pytest_llmfault._model.validation import check_count, check_seconds
from pytest_llmfault._specs.rules import Rule, shown
from pytest_llmfault._specs.spec import (
    DOWN,
    LONGEST_WAIT,
    Complaint,
    Evidence,
    Excused,
    Omission,
    Spec,
    check_given,
)
from pytest_llmfault._wire import estimate_tokens

_LOOP = faults.tool_loop()
_MOST_TURNS = 50  # keeps a scenario short, however large the budget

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
        check_given(check_count, **counts)
        if self._target.provider == TOOL and (self.attempts or self.tokens):
            raise ValueError(
                f"target={self.target!r} is a tool, and attempts= and tokens= count requests."
            )

    def named_targets(self) -> Collection[Target]:
        return () if self._target.provider == TOOL else (self._target,)

    def how_to_exercise(self) -> str:
        tools = ", with the tools given to llmfault.tool()" if self.tool_calls else ""
        return (
            "No call came up against a limit. Start llmfault.outage('tool_loop'), and call the"
            f" application through llmfault.run(){tools}."
        )

    def scenarios(self, profile: AppProfile) -> Iterator[Scenario]:
        """An endless `tool_loop` and an outage of every model are among the default scenarios."""
        is_on_tools = Target.parse(self.target).provider == TOOL
        for endpoint in profile.matching(None if is_on_tools else self.target):
            if self.seconds:
                yield from _slowly(self.seconds, endpoint, profile)
            if self.attempts and _LOOP in endpoint.faults:
                script = endpoint.inject(*(DOWN, _LOOP) * min(self.attempts, _MOST_TURNS))
                yield endpoint.scenario("a loop with retries in it", script, profile.ask)

    def _requests(self, call: Call[Any]) -> list[Attempt]:
        target = self._target
        return [attempt for attempt in call.attempts if target.matches(attempt.request)]

    def _covers_tool(self, name: str) -> bool:
        return self._target.provider != TOOL or fnmatchcase(name, self._target.model)

    def _covers(self, omission: Omission) -> bool:
        ours, other = self._target, omission.target
        if other.provider == TOOL:
            return self._covers_tool(other.model)
        if omission.kind == "retry" and omission.after:
            return ours.matches(omission.after.request)
        same_provider = "*" in (ours.provider, other.provider) or ours.provider == other.provider
        return same_provider and (other.model == "*" or fnmatchcase(other.model, ours.model))

    def excuses(self, complaint: Complaint, analysis: Analysis) -> bool:
        return isinstance(complaint, Omission) and self._is_spent(complaint, analysis)

    def _is_spent(self, omission: Omission, analysis: Analysis) -> bool:
        """A call need not start what it has, or would soon have, nothing left for."""
        call = omission.call
        if call is None or omission.kind == "wait" or not self._covers(omission):
            return False
        if self.seconds and analysis.at_most(omission.due - call.started) >= self.seconds:
            return True
        sent = [a for a in self._requests(call) if a.start_order < omission.until.order]
        if self.attempts and len(sent) >= self.attempts:
            return True
        if self.tokens and sent:
            # An application may charge itself for failed requests, and for the next in advance.
            spent = sum(_tokens(a) or estimate_tokens(a.request) for a in sent)
            if spent + estimate_tokens(sent[-1].request) >= self.tokens:
                return True
        if self.tool_calls and omission.target.provider == TOOL:
            # The application may count the model's tool calls, or each run of a tool.
            asked = [tool.name for attempt in call.attempts for tool in tool_calls_of(attempt)]
            ran = [run.name for run in analysis.record.tool_runs if run.call == call.number]
            used = max(sum(map(self._covers_tool, names)) for names in (asked, ran))
            return used >= self.tool_calls
        return False

    def judge(self, analysis: Analysis, excused: Excused) -> Evidence:
        for agent_run in agent_runs(analysis):
            covered = [series for series in agent_run.series if self._covers_tool(series.use.name)]
            for call in agent_run.calls:
                sent = self._requests(call)
                tools = [series for series in covered if series.runs[0].call == call.number]
                # A call that stops while the model wants more exercises even an unspent budget.
                wants_more = any(map(tool_calls_of, call.attempts[-1:]))
                is_cut_short = wants_more and any(attempt.fault for attempt in call.attempts)
                if self.attempts and sent:
                    yield from _attempts(self.attempts, call, sent, is_cut_short)
                if self.tokens and sent:
                    yield from _token_count(self.tokens, call, sent, is_cut_short)
                if self.seconds and (sent or tools):
                    times_tools = self._target == Target() or self._target.provider == TOOL
                    work = _new_work(sent, tools if times_tools else [])
                    yield from _time(self.seconds, call, work, analysis, is_cut_short)
                if self.tool_calls and tools:
                    yield from _tool_calls(self.tool_calls, call, tools, is_cut_short)


def _tokens(attempt: Attempt) -> int:
    """The tokens that the reply reported. A reply that broke off has reported none."""
    reply = attempt.reply
    if reply is None or reply.finish is None or attempt.outcome not in ("ok", "failed"):
        return 0
    return reply.usage.input_tokens + reply.usage.output_tokens


def _attempts(limit: int, call: Call[Any], sent: list[Attempt], is_cut_short: bool) -> Evidence:
    # The application has no say in the retries that its SDK makes.
    if late := [attempt for attempt in sent[limit:] if not attempt.sdk_retry]:
        yield ATTEMPTS.broken(
            late[:1],
            expected=f"at most {count(limit, 'request')}",
            observed=f"call {late[0].call} sent {len(sent)}",
            call=call,
        )
    elif is_cut_short or len(sent) >= limit:
        yield "attempts"


def _token_count(limit: int, call: Call[Any], sent: list[Attempt], is_cut_short: bool) -> Evidence:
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
                    call=call,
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


def _new_work(sent: list[Attempt], tools: list[Series]) -> Iterator[Event]:
    """The requests and tool runs that the application itself decided to start."""
    yield from (attempt for attempt in sent if not attempt.sdk_retry)
    for use, runs in tools:
        # The first try of a tool that the model asked for belongs to the step that asked.
        yield from runs[1:] if use.turn else runs


def _time(
    limit: float,
    call: Call[Any],
    starts: Iterable[Event],
    analysis: Analysis,
    is_cut_short: bool,
) -> Evidence:
    late = [work for work in starts if work.started - call.started > analysis.at_most(limit)]
    if late:
        work = min(late, key=lambda work: work.start_order)
        what = describe_event(work)
        yield SECONDS.broken(
            shown(work),
            expected=f"no new work after {seconds(limit)}",
            observed=f"{what} began {seconds(work.started - call.started)} into call {call.number}",
            call=call,
        )
    elif call.duration >= limit or (is_cut_short and call.duration > analysis.instant):
        yield "seconds"


def _tool_calls(limit: int, call: Call[Any], tools: list[Series], is_cut_short: bool) -> Evidence:
    # The tool calls of one reply are one step, which may finish once it has begun.
    tools = sorted(tools, key=lambda series: series.start_order)
    late = [series for series in tools[limit:] if series.start_order > tools[limit - 1].start_order]
    if late:
        use, (run, *_) = late[0]
        expected = f"at most {count(limit, 'tool call')}"
        yield TOOL_CALLS.broken_by(use, run, expected, f"call {run.call} made {len(tools)}", call)
    elif is_cut_short or len(tools) >= limit:
        yield "tool calls"


def _slowly(limit: float, endpoint: Endpoint, profile: AppProfile) -> Iterator[Scenario]:
    """Waits of 0.15, 0.4 and 1.01 times the limit pass it in the seventh, third and first turn."""
    told = faults.rate_limit(retry_after=min(round(limit * 0.4, 3), LONGEST_WAIT))
    for fault in (told, faults.hang(), faults.latency(round(limit * 1.01, 6))):
        yield endpoint.scenario("time runs out", endpoint.outage(fault), profile.ask)
    if _LOOP not in endpoint.faults:
        return
    turns = int(limit // (told.retry_after or limit)) + 2
    script = endpoint.inject(*(told, _LOOP) * min(turns, _MOST_TURNS))
    yield endpoint.scenario("a loop of slow requests", script, profile.ask)
    for share in (0.15, 0.4, 1.01):
        slow = Outage(faults.latency(round(limit * share, 6)), TOOL)
        loop = endpoint.inject(faults.tool_loop(times=10))
        yield endpoint.scenario("a loop of slow tools", slow, loop, profile.ask)
