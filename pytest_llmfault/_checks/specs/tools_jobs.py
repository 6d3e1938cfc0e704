"""Ties each run of a tool to the reply that asked for it. `Tools`, `Budget` and `Resume` share it.

A run does not know its call id, so the tie rests on names, order and arguments. A framework may
coerce, complete or repack the arguments, so they only choose between candidates.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import Moment
from pytest_llmfault._checks.analysis.results import leaves
from pytest_llmfault._checks.rules import Breach, Rule, excerpt
from pytest_llmfault._model.events import Attempt, Call, Record, ToolRun
from pytest_llmfault._model.faults import Crash, Delay, ToolHang
from pytest_llmfault._model.messages import Request, ToolCall

_NEVER = Moment(float("inf"), float("inf"))
# How many replies back a run's own may lie, when several agents work in one call.
_LOOK_BACK = 32


@dataclass(eq=False, slots=True)
class Job:
    """The runs of one tool, with the same arguments, that follow one reply."""

    name: str
    arguments: str
    turn: Attempt | None  # None: the application ran it unasked
    runs: list[ToolRun] = field(default_factory=list)
    asks: list[ToolCall] = field(default_factory=list)  # those of the turn that it may serve

    def series(self) -> Iterator[list[ToolRun]]:
        """Each first try with its retries."""
        series = [self.runs[0]]
        for run in self.runs[1:]:
            last = series[-1]
            if run.call != last.call or (last.outcome == "ok" and not was_slow(last)):
                yield series
                series = []
            series.append(run)
        yield series

    def broke(self, rule: Rule, run: ToolRun, expected: str, observed: str) -> Breach:
        turns = (self.turn,) if self.turn else ()
        return rule.broken(turns, expected=expected, observed=observed, call=run.call)

    def __str__(self) -> str:
        return describe_run(self.runs[0])


@dataclass(eq=False, slots=True)
class Episode:
    """A call, with those that took it up again after a crash. Or all that no call was behind."""

    calls: list[Call[Any]] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    runs: list[ToolRun] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)

    @property
    def events(self) -> list[Attempt | ToolRun]:
        return [*self.attempts, *self.runs]

    @property
    def has_looped(self) -> bool:
        """Whether the model may have used up the application's turns."""
        turns = [attempt for attempt in self.attempts if asks_of(attempt)]
        return len(turns) > 1 and any(a.fault and a.fault.kind == "tool_loop" for a in turns)

    def crash_in(self, call: Call[Any]) -> Attempt | ToolRun | None:
        """Where a crash ended `call`."""
        own = (event for event in self.events if event.call == call.number and event.fault)
        crashes = [e for e in own if e.fault and isinstance(e.fault.effect, Crash) and e.end_order]
        return crashes[0] if crashes and call.error is not None else None

    def was_aborted(self, call: Call[Any]) -> bool:
        """Whether it crashed or was cancelled. A framework may turn a crash into another error."""
        return not isinstance(call.error, Exception | None) or self.crash_in(call) is not None

    def requests_after(self, event: Attempt | ToolRun) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.start_order > event.start_order]


def episodes(analysis: Analysis) -> list[Episode]:
    return analysis.memo(episodes, lambda: _find_episodes(analysis.record))


def _find_episodes(record: Record) -> list[Episode]:
    by_call: dict[int | None, Episode] = defaultdict(Episode)
    for attempt in record.attempts:
        by_call[attempt.call].attempts.append(attempt)
    for run in record.tool_runs:
        by_call[run.call].runs.append(run)
    found = [by_call[None]] if None in by_call else []
    crashed: Episode | None = None
    for call in record.calls:
        episode = by_call[call.number]
        has_crashed = episode.crash_in(call) is not None
        if crashed and crashed.calls[-1].end_order < call.start_order:
            crashed.attempts += episode.attempts
            crashed.runs += episode.runs
            episode, crashed = crashed, None
        else:
            found.append(episode)
        episode.calls.append(call)
        crashed = episode if has_crashed else crashed
    for episode in found:
        episode.jobs = _find_jobs(episode)
    return found


def _find_jobs(episode: Episode) -> list[Job]:
    if not episode.runs:
        return []
    jobs: dict[Hashable, Job] = {}
    turns: dict[str, list[Attempt]] = defaultdict(list)
    latest = 0
    for event in sorted(episode.events, key=lambda event: event.start_order):
        if isinstance(event, Attempt):
            latest = event.number
            for name in {ask.name for ask in asks_of(event)}:
                turns[name].append(event)
            continue
        turn = _turn_behind(event, turns[event.name][-_LOOK_BACK:])
        arguments = _identity(event, turn)
        key = event.name, arguments, turn.number if turn else -latest
        jobs.setdefault(key, Job(event.name, arguments, turn)).runs.append(event)
    siblings = Counter((job.name, job.turn.number) for job in jobs.values() if job.turn)
    for job in jobs.values():
        if job.turn:
            named = [ask for ask in asks_of(job.turn) if ask.name == job.name]
            # Each of the others has taken one.
            left = named[: max(len(named) - siblings[job.name, job.turn.number] + 1, 1)]
            job.asks = [ask for ask in named if fits(job.runs[0], ask)] or left
    return list(jobs.values())


def _turn_behind(run: ToolRun, turns: list[Attempt]) -> Attempt | None:
    for index, turn in reversed(list(enumerate(turns))):
        if any(fits(run, ask) for ask in asks_of(turn) if ask.name == run.name):
            # Once its conversation has gone on, only a replay after a crash can return to it.
            is_past = any(has_results(later.request, turn) for later in turns[index + 1 :])
            if not is_past or turn.call != run.call:
                return turn
    return turns[-1] if turns else None


def asks_of(attempt: Attempt) -> tuple[ToolCall, ...]:
    """The tool calls that reached the application."""
    return attempt.reply.tool_calls if attempt.reply and attempt.status else ()


def arguments_of(ask: ToolCall) -> Mapping[str, Any] | None:
    """None if they are no JSON object."""
    if not isinstance(ask.arguments, str):
        return ask.arguments
    try:
        parsed = json.loads(ask.arguments)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def fits(run: ToolRun, ask: ToolCall) -> bool:
    """Whether the run was given every value that the model sent."""
    sent = arguments_of(ask)
    if sent is None:
        return False
    if sent.keys() <= run.arguments.keys():
        return all(_values(value) <= _values(run.arguments[key]) for key, value in sent.items())
    return _values(sent) <= _values(run.arguments)


def _values(value: object) -> set[str]:
    return {str(leaf).casefold().removesuffix(".0") for _, leaf in leaves(value)}


def _identity(run: ToolRun, turn: Attempt | None) -> str:
    """The arguments, less any that the application adds, such as a request id for each try."""
    declared = turn.request.tools.get(run.name, {}).get("properties", {}) if turn else {}
    given = {key: value for key, value in run.arguments.items() if key in declared}
    # A date or a UUID has no leaves, and an object with the default repr has nothing else.
    return repr([
        (key, list(leaves(value)) if " at 0x" in repr(value) else value)
        for key, value in sorted((given or run.arguments).items())
    ])  # fmt: skip


def has_results(request: Request, turn: Attempt) -> bool:
    """Whether the request answers every tool call of `turn`."""
    asked = {ask.id for ask in asks_of(turn)}
    results = [message.tool_call_id for message in request.messages if message.role == "tool"]
    if asked <= set(results):
        return True
    # Gemini needs no ids, and a fallback to another provider may rewrite them.
    quoted = {call.id for message in request.messages for call in message.tool_calls}
    before = turn.request.messages
    goes_on = _opening(request) == _opening(turn.request) and asked.isdisjoint(quoted)
    return goes_on and len(results) >= len(asked) + sum(m.role == "tool" for m in before)


def _opening(request: Request) -> str:
    return next((message.content for message in request.messages if message.role == "user"), "")


def was_slow(run: ToolRun) -> bool:
    """Whether a fault kept it waiting, so that the application may have left it behind."""
    return run.fault is not None and isinstance(run.fault.effect, ToolHang | Delay)


def run_has_failed(run: ToolRun) -> bool:
    """Whether the application got an error, or no answer, from it."""
    if run.fault and isinstance(run.fault.effect, ToolHang):
        return True
    return run.outcome == "failed" or (run.outcome != "ok" and was_slow(run))


def end_of_run(run: ToolRun) -> Moment:
    if run.end_order is None or run.ended is None:
        return _NEVER
    return Moment(run.end_order, run.ended)


def describe_run(run: ToolRun) -> str:
    """Such as "search(query='refunds')"."""
    arguments = (f"{key}={_brief(value)}" for key, value in run.arguments.items())
    return f"{run.name}({', '.join(arguments)})"


def _brief(value: object) -> str:
    if isinstance(value, str):
        return excerpt(value, 40)
    return repr(value) if isinstance(value, int | float | None) else "..."
