"""What a call's request lacks that it would hold if no earlier call had met a fault."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.attempts import system_prompt_of
from pytest_llmfault._analysis.conversations import (
    all_overlapping,
    conversations,
    dropped,
    remembers,
)
from pytest_llmfault._analysis.tiers import inferred_tier
from pytest_llmfault._model.events import Call
from pytest_llmfault._model.faults import Fault, has_trait, needs_another_request

# A conversation may have expired if its pause was this much longer than the control's.
_PAUSE = 120

_Calls = defaultdict[Hashable, list[Call[Any]]]


def lost_setup(call: Call[Any], analysis: Analysis) -> str:
    """The system prompt or the tools, if a call that met no fault of its own is without them."""
    last, same = call.attempts[-1], analysis.control.counterpart(call)
    if not same or not same.attempts or any(t.call == call.number for t in analysis.troubles):
        return ""
    usual = same.attempts[-1]
    if usual.request.tools and not last.request.tools:
        lost = "the tools"
    elif system_prompt_of(usual) and not system_prompt_of(last):
        lost = dict(dropped(usual, last, analysis.noise)).get("system", "")
    else:
        return ""
    return lost if analysis.control.may_replace(last, usual, call) else ""


def lost_turns(call: Call[Any], analysis: Analysis) -> str:
    """Names the earliest answered turn that the call's last request lacks. Empty if none."""
    last, seen = call.attempts[-1], conversations(analysis)
    if _first_reason_to_trim(analysis) < last.start_order or not remembers(analysis):
        return ""
    by_prompt, by_session = _answered(analysis)
    same = analysis.control.counterpart(call)
    if same and same.attempts:
        usual = same.attempts[-1]
        # A window of fixed size may have been filled by the turns that failed.
        if len(last.request.messages) >= len(usual.request.messages) and not all(
            _latest(by_prompt[prompt], call) for prompt in seen.others_in(last)
        ):
            return ""
        missing = conversations(analysis.healthy).held_by(usual) - seen.held_by(last)
        owed = [_latest(by_prompt[prompt], call) for prompt in missing]
    else:
        before = _latest(analysis.record.calls, call)
        cause = analysis.trouble_before(last.start_order)
        if not before or not cause or cause.start_order < before.start_order:
            return ""
        turn = _latest(by_session[seen.session_of(call)], call)
        if not turn or seen.prompts[turn.number] in seen.held_by(last) or seen.others_in(last):
            return ""
        owed = [turn]
    # Calls that overlap may end in any order, so a window may hold other turns than the control's.
    lost = [each for each in owed if each and each.number not in all_overlapping(analysis)]
    lost = [each for each in lost if not _may_have_expired(each, call, analysis)]
    return f"the turn of call {min(each.number for each in lost)}" if lost else ""


@cached
def _answered(analysis: Analysis) -> tuple[_Calls, _Calls]:
    """The calls that were answered in full, in order: by prompt, and by session."""
    by_prompt: _Calls = defaultdict(list)
    by_session: _Calls = defaultdict(list)
    for traced in analysis.provenance:
        call = traced.call
        is_ok = call.attempts and call.attempts[-1].outcome == "ok"
        if is_ok and inferred_tier(traced, analysis) == "full":
            by_prompt[conversations(analysis).prompts[call.number]].append(call)
            by_session[conversations(analysis).session_of(call)].append(call)
    return by_prompt, by_session


def _latest(calls: Sequence[Call[Any]], call: Call[Any]) -> Call[Any] | None:
    """The last of the calls that had ended when `call` began."""
    begun = (calls[index] for index in reversed(range(count_begun(calls, call.start_order))))
    return next((each for each in begun if each.end_order < call.start_order), None)


def count_begun(calls: Sequence[Call[Any]], order: float) -> int:
    """How many of the calls, which are in order, began before `order`."""
    return bisect_left(calls, order, key=lambda call: call.start_order)


@cached
def _first_reason_to_trim(analysis: Analysis) -> float:
    reasons = (each.start_order for each in analysis.troubles if _calls_for_a_trim(each.fault))
    return next(reasons, math.inf)


def _calls_for_a_trim(fault: Fault | None) -> bool:
    """An overflow or a filter does, and so do turns of a tool that the control does not have."""
    return needs_another_request(fault) or has_trait(fault, "repeats_tool_call")


def _may_have_expired(earlier: Call[Any], call: Call[Any], analysis: Analysis) -> bool:
    first, second = map(analysis.control.counterpart, (earlier, call))
    usual = second.started - first.ended if first and second else 0
    return call.attempts[-1].started - earlier.ended > usual + _PAUSE
