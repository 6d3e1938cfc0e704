"""The default rule that an application recovers once the faults have stopped."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import inf
from typing import Any

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import (
    destination_of,
    end_of,
    fault_met,
    may_be_whole,
)
from pytest_llmfault._analysis.conversations import overlapping
from pytest_llmfault._analysis.provenance import TracedResult
from pytest_llmfault._analysis.results import has_failed, text_arguments, was_aborted
from pytest_llmfault._analysis.tiers import hands_replies_on
from pytest_llmfault._analysis.wording import count, describe_trouble, excerpt, seconds
from pytest_llmfault._model.events import Attempt, Call
from pytest_llmfault._model.findings import Cause, Finding
from pytest_llmfault._model.services import SERVICE, is_write
from pytest_llmfault._specs.defaults import behaviour
from pytest_llmfault._specs.rules import Rule, shown

# No breaker or cool-down lasts longer than this many seconds, short of a permanent fault.
RECOVERY_TIME = 7200
# A half-open breaker may refuse calls that overlap, until so many have succeeded.
PROBES = 5
# A limiter that adapts may widen only as calls succeed. It does so within this many calls.
_CALLS_TO_WIDEN = 20

NO_RECOVERY = Rule(
    "no-recovery",
    "The application did not recover after the faults had stopped.",
    "Look for what the failure left behind: a cached error, a flag or a breaker that nothing"
    " resets, a permit that was not released, a worker that died.",
    explained_by=(
        Cause(behaviour.UNEXPECTED_ERROR.id),
        Cause("call-stuck"),
        Cause("breaker-probe-missing", "search"),
    ),
    impact="high",
    points_at="raise",
)
RULES = (NO_RECOVERY,)


def check(analysis: Analysis, pause: float = RECOVERY_TIME) -> Iterator[Finding]:
    """Judges the calls that began `pause` seconds or more after the last trouble had ended.

    With a shorter pause than the default, a finding only means that recovery is not complete yet.
    """
    # A tool that fails with no fault may be the very thing that has not recovered.
    troubles = [each for each in analysis.troubles if each.fault or isinstance(each, Attempt)]
    if not troubles:
        return
    cause = troubles[-1]
    calm = max(end_of(each).time for each in troubles) + pause - analysis.tolerance
    later = [traced for traced in analysis.provenance if traced.call.started >= calm]
    later = [traced for traced in later if analysis.control.samples(traced.call)]
    beside = overlapping(traced.call for traced in later)
    alone = [traced for traced in later if traced.call.number not in beside]
    warm = alone[PROBES - 1].call.end_order if len(alone) >= PROBES else inf
    later = [s for s in later if s.call.number not in beside or s.call.start_order > warm]
    if pause >= RECOVERY_TIME:
        widening = _while_capacity_may_grow([traced.call for traced in later])
        later = [traced for traced in later if traced.call.number not in widening]
    may_stay_away = any(
        isinstance(each, Attempt) and each.fault and each.fault.severity == "permanent"
        for each in troubles
    )
    found: list[tuple[Call[Any], str]] = []
    if not may_stay_away:
        for find in (_degraded, _diverted, _cut_off, _tools_down):
            found += find(later, analysis)
    found += _narrowed(later, analysis)
    if found:
        call, observed = found[0]
        pause = call.started - end_of(cause).time
        yield NO_RECOVERY.broken(
            shown(cause),
            expected="the service that the same calls get when nothing has failed",
            observed=f"{seconds(round(pause))} after {describe_trouble(cause)}, {observed}",
            call=call,
            site=call.raised.site if call.raised else None,
        )


def _while_capacity_may_grow(calls: Sequence[Call[Any]]) -> set[int]:
    """The numbers of the calls that begin together, before capacity is seen to stand still."""
    bursts = _bursts(calls)
    if bursts:
        first, last = bursts[0], bursts[-1]
        between = sum(first[0].number <= call.number < last[0].number for call in calls)
        is_wider = _at_once(last) > _at_once(first)
        if between >= _CALLS_TO_WIDEN and not is_wider and not _gets_faster(bursts):
            bursts.pop()
    return {call.number for burst in bursts for call in burst}


def _gets_faster(bursts: Sequence[Sequence[Call[Any]]]) -> bool:
    """Whether like bursts take ever less time, as when a limiter shortens its pauses."""
    alike = (burst for burst in bursts if _sent(burst) == _sent(bursts[-1]))
    times = [round(max(call.duration for call in burst), 6) for burst in alike]
    return times[-1] < times[0] and times == sorted(times, reverse=True)


def _degraded(later: Sequence[TracedResult], analysis: Analysis) -> Iterator[tuple[Call[Any], str]]:
    # A prompt that was too long or was filtered may be refused permanently.
    hopeless = (each for each in analysis.troubles if each.fault and each.fault.resend == "wrong")
    refused = {text_arguments(call) for each in hopeless if (call := analysis.call_of(each))}
    for traced in later:
        call, same = traced.call, analysis.control.counterpart(traced.call)
        if traced.arguments in refused or was_aborted(call) or (same and has_failed(same)):
            continue
        if traced.failed:
            yield call, behaviour.describe_ending(call)
        elif _holds_no_whole_reply(traced, analysis):
            yield call, f"call {call.number} returned {excerpt(traced.result.text)}"


def _holds_no_whole_reply(traced: TracedResult, analysis: Analysis) -> bool:
    if sources := (*traced.fresh, *traced.reused):
        return not any(map(may_be_whole, sources))
    same = analysis.control.counterpart(traced.call)
    usual = analysis.healthy.provenance.by_call[same.number] if same else None
    if usual and not (usual.fresh or usual.reused) and usual.result == traced.result:
        return False
    if hands_replies_on(traced.call, analysis):
        return True
    # Replies cannot be traced, so this looks for the result that a failed call gave.
    if usual is None or usual.call.snapshot.leaves == traced.call.snapshot.leaves:
        return False
    failed = (analysis.call_of(each) for each in analysis.troubles)
    return not traced.call.attempts and any(
        call
        and call.attempts
        and call.attempts[-1].outcome != "ok"
        and call.snapshot.leaves == traced.call.snapshot.leaves
        for call in failed
    )


def _diverted(later: Sequence[TracedResult], analysis: Analysis) -> Iterator[tuple[Call[Any], str]]:
    """The calls that stay with a fallback, although each of the control's asks the model."""
    asking = [traced.call for traced in later if traced.call.attempts]
    if not asking:
        return
    asked = {destination_of(attempt) for call in asking for attempt in call.attempts}
    left = {
        destination_of(each) for each in analysis.record.attempts if _is_transient(each)
    } - asked
    for model in sorted(left):
        samples = analysis.control.samples(asking[0])
        if all(model in map(destination_of, sample.attempts) for sample in samples):
            yield asking[-1], f"call {asking[-1].number} still does not ask {model}"


def _cut_off(later: Sequence[TracedResult], analysis: Analysis) -> Iterator[tuple[Call[Any], str]]:
    """The calls that do without a service that failed, although their counterparts use it."""
    attempts = analysis.record.attempts_on("service")
    usual = analysis.control.record.attempts_on("service")
    pairs = [(s.call, same) for s in later if (same := analysis.control.counterpart(s.call))]
    if not attempts or not pairs:
        return
    back = {each.model for each in attempts if each.start_order > pairs[0][0].start_order}
    for name in sorted({each.model for each in attempts if _is_transient(each)} - back):
        # A write that is in doubt may rightly never be sent again.
        held = {a.request.messages for a in attempts if a.model == name and is_write(a.request)}
        new = {a.call for a in usual if a.model == name and a.request.messages not in held}
        for call in (call for call, same in pairs if same.number in new):
            yield call, f"call {call.number} still does not ask {SERVICE}/{name}"


def _tools_down(
    later: Sequence[TracedResult], analysis: Analysis
) -> Iterator[tuple[Call[Any], str]]:
    """The last call, if a tool that a fault hit still fails in it, and never in the control."""
    if not later or not analysis.control.is_exact:
        return
    call, runs = later[-1].call, analysis.record.tool_runs
    names = {run.name for run in runs if run.fault}
    names -= {run.name for run in analysis.control.record.tool_runs if run.outcome != "ok"}
    names -= {run.name for run in runs if run.call == call.number and run.outcome == "ok"}
    for run in runs:
        if run.call == call.number and run.name in names and run.outcome == "failed":
            yield call, f"the tool {run.name} still fails in call {call.number}"


def _is_transient(attempt: Attempt) -> bool:
    return bool((fault := fault_met(attempt)) and fault.severity == "transient")


def _narrowed(later: Sequence[TracedResult], analysis: Analysis) -> Iterator[tuple[Call[Any], str]]:
    """The calls that begin together, and have fewer requests out at once than the control's."""
    usual = {
        _sent(group): _at_once(group)
        for group in _bursts(analysis.control.calls)
        if analysis.control.is_exact or group[0].start_order < analysis.troubles[0].start_order
    }
    for group in _bursts([traced.call for traced in later]):
        if 0 < _at_once(group) < usual.get(_sent(group), 0):
            most = f"{count(_at_once(group), 'request')} out at once"
            yield group[-1], f"{len(group)} calls had {most}, not {usual[_sent(group)]}"


def _bursts(calls: Sequence[Call[Any]]) -> list[list[Call[Any]]]:
    """The groups of overlapping calls that began at one instant."""
    by_start: dict[float, list[Call[Any]]] = defaultdict(list)
    beside = overlapping(calls)
    for call in calls:
        if call.number in beside:
            by_start[call.started].append(call)
    return [group for group in by_start.values() if len(group) > 1]


def _sent(group: Sequence[Call[Any]]) -> tuple[int, int]:
    return len(group), sum(len(call.attempts) for call in group)


def _at_once(group: Sequence[Call[Any]]) -> int:
    """The most requests in flight together, by time: the order within an instant is chance."""
    attempts = [attempt for call in group for attempt in call.attempts]
    edges = [(a.started, 1) for a in attempts] + [(end_of(a).time, -1) for a in attempts]
    return max(accumulate(step for _, step in sorted(edges)), default=0)
