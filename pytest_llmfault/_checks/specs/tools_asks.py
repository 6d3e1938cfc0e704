"""What `Tools` demands when the model's tool call is itself at fault."""

from dataclasses import dataclass

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import Moment
from pytest_llmfault._checks.defaults import conduct
from pytest_llmfault._checks.rules import Breach, Rule, excerpt
from pytest_llmfault._checks.spec import Evidence, Excused, Lapse
from pytest_llmfault._checks.specs.tools_jobs import Episode, arguments_of, asks_of, fits
from pytest_llmfault._checks.specs.tools_rules import (
    BROKEN_ARGUMENTS_RAN,
    BROKEN_ARGUMENTS_UNHANDLED,
    UNKNOWN_TOOL_UNHANDLED,
)
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.messages import ToolCall
from pytest_llmfault._model.targets import TOOL, Target


def flaw_in(ask: ToolCall, turn: Attempt) -> Rule | None:
    """What is wrong with a tool call, as the rule for an application that it stops."""
    # A real reply may call the provider's own tools, or one whose input is free text.
    is_spoiled = turn.fault and turn.fault.severity and turn.fault.kind != "model_drift"
    if turn.source != "reply" and not is_spoiled:
        return None
    if ask.name not in turn.request.tools:
        return UNKNOWN_TOOL_UNHANDLED if turn.request.tools else None
    if arguments_of(ask) is None:
        # Some servers send no text at all for no arguments.
        return BROKEN_ARGUMENTS_UNHANDLED if ask.arguments or turn.fault else None
    is_misfit = turn.fault and turn.fault.kind == "schema_violation" and ask is asks_of(turn)[0]
    return BROKEN_ARGUMENTS_UNHANDLED if is_misfit else None


@dataclass
class BadAsks:
    analysis: Analysis
    excused: Excused
    episode: Episode

    def judge(self, feed_back: bool) -> Evidence:
        is_owed = feed_back and not self.episode.has_looped
        for turn in self.episode.attempts:
            for ask in asks_of(turn):
                if (rule := flaw_in(ask, turn)) is None:
                    continue
                if breach := self._ran(ask, turn) or (is_owed and self._unhandled(rule, ask, turn)):
                    yield breach
                elif rule is UNKNOWN_TOOL_UNHANDLED:
                    yield "survives an unknown tool"
                else:
                    yield "refuses broken arguments"
                is_owed = False  # to give up on a model that keeps getting it wrong is no bug

    def _ran(self, ask: ToolCall, turn: Attempt) -> Breach | None:
        if not turn.request.tools.get(ask.name, {}).get("properties"):
            return None  # it takes no arguments, so none can be wrong
        sound = [a for a in asks_of(turn) if a.name == ask.name and not flaw_in(a, turn)]
        moved_on = min((a.start_order for a in self.episode.requests_after(turn)), default=None)
        jobs = [
            job
            for job in self.episode.jobs
            if job.turn is turn and job.name == ask.name
            if moved_on is None or job.runs[0].start_order < moved_on
        ]
        unasked = [job for job in jobs if not any(fits(job.runs[0], other) for other in sound)]
        # One that raised may have refused the arguments itself.
        done = [(job, run) for job in unasked for run in job.runs if run.did_work]
        if len(jobs) <= len(sound) or not done:
            return None
        job, run = done[-1]
        return job.broke(BROKEN_ARGUMENTS_RAN, run, f"no run of {_shown(ask)}", f"it ran as {job}")

    def _unhandled(self, rule: Rule, ask: ToolCall, turn: Attempt) -> Breach | None:
        call = self.analysis.call_of(turn)
        if call is None or self.episode.was_aborted(call):
            return None
        # A reply that was cut off may be given up, and so may structured output that is forced.
        is_forced = turn.request.required_tools and not self.episode.runs
        is_whole = turn.reply and turn.reply.finish == "stop"
        if is_forced or not is_whole or self.episode.requests_after(turn):
            return None
        served = self.analysis.provenance.served[call.number]
        if not served.failed and (served.result.admits_flaw or not served.result.is_empty):
            return None
        end, target = Moment(call.end_order, call.ended), Target(TOOL, ask.name)
        lapse = Lapse(
            kind="retry", target=target, call=call, after=turn, since=end, until=end, due=end.time
        )
        if self.excused(lapse):
            return None
        silence = f"call {call.number} returned no text"
        return rule.broken(
            (turn,),
            expected=f"an error as the result of {_shown(ask)}",
            observed=conduct.describe_ending(call) if served.failed else silence,
            site=conduct.raised_at(call.error) if call.error else None,
        )


def _shown(ask: ToolCall) -> str:
    if isinstance(ask.arguments, str):
        return f"{ask.name} with {excerpt(ask.arguments)}"
    return ask.name
