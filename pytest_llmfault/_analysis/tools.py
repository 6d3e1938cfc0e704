"""Ties each run of a tool to the reply that asked for it. `Tools`, `Budget` and `Resume` share it.

A run does not know its call id, so the tie rests on names, order and arguments. A framework may
coerce, complete or repack the arguments, so they only choose between candidates.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.provenance import TracedResult
from pytest_llmfault._analysis.results import was_aborted
from pytest_llmfault._analysis.wording import excerpt
from pytest_llmfault._model.events import Attempt, Call, Event, ToolRun
from pytest_llmfault._model.faults import Crash, Delay, ToolHang, has_trait
from pytest_llmfault._model.messages import Request, ToolCall
from pytest_llmfault._model.snapshots import Snapshot
from pytest_llmfault._model.values import Leaf, leaves

# When several agents work in one call, a run may belong to a reply this many replies back.
_LOOK_BACK = 32


@dataclass(eq=False, slots=True)
class ToolUse:
    """The runs of one tool, with the same arguments, that follow one reply."""

    name: str
    arguments: str
    turn: Attempt | None  # None: the application ran it unasked
    runs: list[ToolRun] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)  # the calls that the runs may serve

    def series(self) -> Iterator["Series"]:
        runs = [self.runs[0]]
        for run in self.runs[1:]:
            last = runs[-1]
            if run.call != last.call or (last.outcome == "ok" and not was_slow(last)):
                yield Series(self, runs)
                runs = []
            runs.append(run)
        yield Series(self, runs)

    def __str__(self) -> str:
        return describe_run(self.runs[0])


class Series(NamedTuple):
    """A first run of a tool, with its retries."""

    use: ToolUse
    runs: list[ToolRun]

    @property
    def start_order(self) -> int:
        """The order of the request that asked for the tool or, if none did, of the first run."""
        return (self.use.turn or self.runs[0]).start_order


@dataclass(eq=False, slots=True)
class AgentRun:
    """A call and the calls that resumed it after a crash, or the events outside any call."""

    calls: list[Call[Any]] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    runs: list[ToolRun] = field(default_factory=list)
    uses: list[ToolUse] = field(default_factory=list)

    @property
    def events(self) -> list[Event]:
        return [*self.attempts, *self.runs]

    @property
    def series(self) -> list[Series]:
        return [series for use in self.uses for series in use.series()]

    @property
    def has_looped(self) -> bool:
        """Whether the model may have used up the application's turns."""
        turns = [attempt for attempt in self.attempts if tool_calls_of(attempt)]
        return len(turns) > 1 and any(has_trait(a.fault, "repeats_tool_call") for a in turns)

    def crash_in(self, call: Call[Any]) -> Event | None:
        """The request or tool run in which a crash ended `call`."""
        own = (event for event in self.events if event.call == call.number and event.fault)
        crashes = [e for e in own if e.fault and isinstance(e.fault.effect, Crash) and e.end_order]
        return crashes[0] if crashes and call.raised else None

    def aborted(self, call: Call[Any]) -> bool:
        """Whether the call crashed or was cancelled, even if a framework wrapped the crash."""
        return was_aborted(call) or self.crash_in(call) is not None

    def requests_after(self, event: Event) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.start_order > event.start_order]


@cached
def agent_runs(analysis: Analysis) -> list[AgentRun]:
    record = analysis.record
    by_call: dict[int | None, AgentRun] = defaultdict(AgentRun)
    for attempt in record.attempts:
        by_call[attempt.call].attempts.append(attempt)
    for run in record.tool_runs:
        by_call[run.call].runs.append(run)
    found = [by_call[None]] if None in by_call else []
    crashed: AgentRun | None = None
    for call in record.calls:
        agent_run = by_call[call.number]
        has_crashed = agent_run.crash_in(call) is not None
        if crashed and crashed.calls[-1].end_order < call.start_order:
            crashed.attempts += agent_run.attempts
            crashed.runs += agent_run.runs
            agent_run, crashed = crashed, None
        else:
            found.append(agent_run)
        agent_run.calls.append(call)
        crashed = agent_run if has_crashed else crashed
    for agent_run in found:
        agent_run.uses = _find_uses(agent_run)
    return found


def _find_uses(agent_run: AgentRun) -> list[ToolUse]:
    if not agent_run.runs:
        return []
    uses: dict[Hashable, ToolUse] = {}
    turns: dict[str, list[Attempt]] = defaultdict(list)
    latest = 0
    for event in sorted(agent_run.events, key=lambda event: event.start_order):
        if isinstance(event, Attempt):
            latest = event.number
            for name in {tool_call.name for tool_call in tool_calls_of(event)}:
                turns[name].append(event)
            continue
        turn = _turn_behind(event, turns[event.name][-_LOOK_BACK:])
        arguments = _identity(event, turn)
        # Runs that no reply asked for are grouped by the request that came before them.
        key = event.name, arguments, turn is None, turn.number if turn else latest
        uses.setdefault(key, ToolUse(event.name, arguments, turn)).runs.append(event)
    siblings = Counter((use.name, use.turn.number) for use in uses.values() if use.turn)
    for use in uses.values():
        if use.turn:
            named = [asked for asked in tool_calls_of(use.turn) if asked.name == use.name]
            # Every other use of this tool has taken one of the turn's calls.
            left = named[: max(len(named) - siblings[use.name, use.turn.number] + 1, 1)]
            use.tool_calls = [asked for asked in named if fits(use.runs[0], asked)] or left
    return list(uses.values())


def _turn_behind(run: ToolRun, turns: list[Attempt]) -> Attempt | None:
    for index, turn in reversed(list(enumerate(turns))):
        if any(
            fits(run, tool_call) for tool_call in tool_calls_of(turn) if tool_call.name == run.name
        ):
            # Once its conversation has gone on, only a replay after a crash can return to it.
            is_past = any(has_results(later.request, turn) for later in turns[index + 1 :])
            if not is_past or turn.call != run.call:
                return turn
    return turns[-1] if turns else None


def tool_calls_of(attempt: Attempt) -> tuple[ToolCall, ...]:
    """The tool calls that reached the application."""
    return attempt.reply.tool_calls if attempt.reply and attempt.status else ()


def arguments_of(tool_call: ToolCall) -> Mapping[str, Any] | None:
    """The parsed arguments, or None if they are not a JSON object."""
    if not isinstance(tool_call.arguments, str):
        return tool_call.arguments
    try:
        parsed = json.loads(tool_call.arguments)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def fits(run: ToolRun, tool_call: ToolCall) -> bool:
    """Whether the run was given every value that the model sent."""
    sent = arguments_of(tool_call)
    if sent is None:
        return False
    given = {name: _values(value.leaves) for name, value in run.inputs.items()}
    if sent.keys() <= given.keys():
        return all(_values(leaves(value)) <= given[name] for name, value in sent.items())
    return _values(leaves(sent)) <= set().union(*given.values())


def _values(found: Iterable[Leaf]) -> set[str]:
    return {str(leaf.value).casefold().removesuffix(".0") for leaf in found}


def _identity(run: ToolRun, turn: Attempt | None) -> str:
    """The arguments, less any that the application adds, such as a request id for each try."""
    declared = turn.request.tools.get(run.name, {}).get("properties", {}) if turn else {}
    given = {name: value for name, value in run.fingerprints.items() if name in declared}
    return repr(sorted((given or run.fingerprints).items()))


def has_results(request: Request, turn: Attempt) -> bool:
    """Whether the request answers every tool call of `turn`."""
    asked = {tool_call.id for tool_call in tool_calls_of(turn)}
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
    """Whether a fault kept the run waiting, so that the application may have left it behind."""
    return run.fault is not None and isinstance(run.fault.effect, ToolHang | Delay)


def run_has_failed(run: ToolRun) -> bool:
    """Whether the application got an error, or no answer, from the run."""
    if run.fault and isinstance(run.fault.effect, ToolHang):
        return True
    return run.outcome == "failed" or (run.outcome != "ok" and was_slow(run))


def describe_run(run: ToolRun) -> str:
    """Writes the run as a call, as in "search(query='refunds')"."""
    arguments = (f"{key}={_brief(value)}" for key, value in run.inputs.items())
    return f"{run.name}({', '.join(arguments)})"


def describe_event(event: Event) -> str:
    """Names a request by its number, and a run of a tool with its arguments."""
    return f"the tool {describe_run(event)}" if isinstance(event, ToolRun) else event.label


def _brief(value: Snapshot) -> str:
    if value.text is not None:
        return excerpt(value.text, 40)
    return value.shown if value.type_name in ("int", "float", "bool", "NoneType") else "..."


@cached
def calls_with_tool_faults(analysis: Analysis) -> set[int | None]:
    return {run.call for run in analysis.record.tool_runs if run.fault}


def early_stop(traced: TracedResult, analysis: Analysis) -> str | None:
    """Why a call ended while the model was still asking for tools, if a fault made it."""
    attempts = traced.call.attempts
    if not attempts or not tool_calls_of(last := attempts[-1]):
        return None
    # A call may end on a tool that gives its answer. A tool that it got past a turn ago cannot be
    # such a tool.
    before = {tool_call.name for attempt in attempts[-2:-1] for tool_call in tool_calls_of(attempt)}
    is_repeat = before.issuperset(tool_call.name for tool_call in tool_calls_of(last))
    if is_repeat and has_trait(last.fault, "repeats_tool_call"):
        return "in a tool loop"
    use = _failed_uses(analysis).get(last.number)
    return f"after {use} failed" if use else None


@cached
def _failed_uses(analysis: Analysis) -> dict[int, ToolUse]:
    """The tool uses that failed on every try, by the number of the attempt that asked."""
    return {
        use.turn.number: use
        for agent_run in agent_runs(analysis)
        for use in agent_run.uses
        if use.turn and use.runs[-1].fault and run_has_failed(use.runs[-1])
        if not any(run.outcome == "ok" for run in use.runs)
    }
