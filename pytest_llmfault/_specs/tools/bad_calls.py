"""What `Tools` demands when the model's tool call is itself at fault."""

from typing import Any

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import NEVER, end_of, start_of
from pytest_llmfault._analysis.marks import mark_of, may_be_blank
from pytest_llmfault._analysis.results import has_failed
from pytest_llmfault._analysis.tools import AgentRun, arguments_of, fits, tool_calls_of
from pytest_llmfault._analysis.wording import excerpt
from pytest_llmfault._model.events import Attempt, Call, ToolRun
from pytest_llmfault._model.faults import has_trait
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.messages import ToolCall
from pytest_llmfault._model.targets import TOOL, Target
from pytest_llmfault._specs.defaults import behaviour, replies
from pytest_llmfault._specs.rules import Rule
from pytest_llmfault._specs.spec import Evidence, Excused, Omission
from pytest_llmfault._specs.tools import rules


def flaw_in(tool_call: ToolCall, turn: Attempt) -> Rule | None:
    """The rule that is broken if this tool call stops the application. None for a valid call."""
    # A real reply may call the provider's own tools, or one whose input is free text.
    is_damaged = turn.fault and turn.fault.severity and not has_trait(turn.fault, "keeps_content")
    if turn.source != "reply" and not is_damaged:
        return None
    if turn.request.tools and tool_call.name not in turn.request.tools:
        return rules.UNKNOWN_TOOL_UNHANDLED
    if not turn.request.tools and not is_damaged:
        return None
    if arguments_of(tool_call) is None:
        # Some servers send no text at all for no arguments.
        return rules.BROKEN_ARGUMENTS_UNHANDLED if tool_call.arguments or turn.fault else None
    is_misfit = has_trait(turn.fault, "breaks_schema") and tool_call is tool_calls_of(turn)[0]
    return rules.BROKEN_ARGUMENTS_UNHANDLED if is_misfit else None


def judge_bad_calls(
    analysis: Analysis, excused: Excused, agent_run: AgentRun, feed_back: bool
) -> Evidence:
    is_owed = feed_back and not agent_run.has_looped
    for turn in agent_run.attempts:
        for tool_call in tool_calls_of(turn):
            if (rule := flaw_in(tool_call, turn)) is None:
                continue
            if finding := _ran(tool_call, turn, agent_run):
                yield finding
            elif is_owed and (call := _ended_by(tool_call, turn, agent_run, analysis, excused)):
                silence = f"call {call.number} returned no text"
                finding = rule.broken(
                    (turn,),
                    expected=f"an error as the result of {_shown(tool_call)}",
                    observed=behaviour.describe_ending(call) if has_failed(call) else silence,
                    call=call,
                    site=call.raised.site if call.raised else None,
                )
                yield replies.with_doubt_about_marks(finding, analysis)
            elif rule is rules.UNKNOWN_TOOL_UNHANDLED:
                yield "survives an unknown tool"
            else:
                yield "refuses broken arguments"
            is_owed = False  # to give up on a model that keeps getting it wrong is no bug


def _ran(tool_call: ToolCall, turn: Attempt, agent_run: AgentRun) -> Finding | None:
    name = tool_call.name
    sound = [one for one in tool_calls_of(turn) if one.name == name and not flaw_in(one, turn)]
    moved_on = min(map(start_of, agent_run.requests_after(turn)), default=NEVER)
    uses = [use for use in agent_run.uses if use.turn is turn and use.name == name]
    uses = [use for use in uses if start_of(use.runs[0]) < moved_on]
    unasked = [use for use in uses if not any(fits(use.runs[0], other) for other in sound)]
    # A tool that raised may have refused the arguments itself.
    done = [(use, run) for use in unasked for run in use.runs if run.did_work]
    done = [(use, run) for use, run in done if _depends_on(run, tool_call, turn)]
    if len(uses) <= len(sound) or not done:
        return None
    use, run = done[-1]
    expected = f"no run of {_shown(tool_call)}"
    return rules.BROKEN_ARGUMENTS_RAN.broken_by(use, run, expected, f"it ran as {use}")


def _depends_on(run: ToolRun, tool_call: ToolCall, turn: Attempt) -> bool:
    """Whether the call's arguments matter to the run. They do not if the tool takes none."""
    if turn.request.tools.get(tool_call.name, {}).get("properties"):
        return True
    # A schema may leave its properties open, and then only the traffic can tell.
    if arguments_of(tool_call) is not None or not run.inputs:
        return False
    meant = turn.intact.tool_calls if turn.intact else ()
    if any(arguments_of(intact) for intact in meant if intact.name == tool_call.name):
        return True
    raw = str(tool_call.arguments).strip()
    given = {text.strip() for value in run.inputs.values() for text in value.strings}
    return raw != "" and raw in given


def _ended_by(
    tool_call: ToolCall, turn: Attempt, agent_run: AgentRun, analysis: Analysis, excused: Excused
) -> Call[Any] | None:
    """The call that the bad tool call ended in an exception or an empty result, if any."""
    call = analysis.call_of(turn)
    if call is None or agent_run.aborted(call):
        return None
    # A reply that was cut off may be given up, and so may structured output that is forced.
    is_forced = turn.request.required_tools and not agent_run.runs
    is_whole = turn.reply and turn.reply.finish == "stop"
    if is_forced or not is_whole or agent_run.requests_after(turn):
        return None
    traced = analysis.provenance.by_call[call.number]
    if not traced.failed and (
        mark_of(traced, analysis) != "unmarked" or not may_be_blank(traced, analysis)
    ):
        return None
    end, target = end_of(call), Target(TOOL, tool_call.name)
    return None if excused(Omission("retry", target, call, turn, end, end, end.time)) else call


def _shown(tool_call: ToolCall) -> str:
    if isinstance(tool_call.arguments, str):
        return f"{tool_call.name} with {excerpt(tool_call.arguments)}"
    return tool_call.name
