"""Default rules on what a request holds of the conversation."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.attempts import (
    error_text_of,
    fault_met,
    is_embedding,
    system_prompt_of,
    unstamped,
)
from pytest_llmfault._analysis.conversations import (
    Conversations,
    all_overlapping,
    conversations,
    dropped,
    remembers,
    replacements,
)
from pytest_llmfault._analysis.marks import mark_of, text_in
from pytest_llmfault._analysis.provenance import Served, words
from pytest_llmfault._analysis.tiers import inferred_tier
from pytest_llmfault._analysis.wording import count, describe_failure, describe_trouble, excerpt
from pytest_llmfault._model.events import Attempt, Call
from pytest_llmfault._model.faults import Fault, ReplyEdit, has_trait, needs_another_request
from pytest_llmfault._model.findings import Cause, Finding
from pytest_llmfault._specs.defaults.replies import WRONG_ANSWER
from pytest_llmfault._specs.rules import Rule, shown

# Enough of an error's message to know it by, and few enough words to outlive its being cut short.
_ERROR_WORDS = 6
# A conversation may have expired if its pause was this much longer than the control's.
_PAUSE = 120

_Calls = defaultdict[Hashable, list[Call[Any]]]
# The words in which a request holds a prompt, and the line that introduces them.
_Wording = tuple[str, str]

TURN_DUPLICATED = Rule(
    "turn-duplicated",
    "A request holds a user's turn more often than the user sent it.",
    "Add the user's turn once, outside the retries and the fallbacks, or build each try from a copy"
    " of the conversation.",
    impact="high",
)
CONTEXT_LEAKED = Rule(
    "context-leaked",
    "A request holds another call's prompt or data.",
    "Keep each call's messages in a local variable. Do not keep them on an object or in a buffer"
    " that other calls use, and clear what a failed call leaves.",
    explained_by=(Cause(WRONG_ANSWER.id),),
    impact="high",
    points_at="shared state",
)
CONTEXT_LOST = Rule(
    "context-lost",
    "After a failure, a request lacks part of the conversation.",
    "Give a retry or a fallback all that the failed request held, and change the stored"
    " conversation only once the request that replaces it has succeeded.",
    "warning",
    impact="high",
)
ERROR_AS_ANSWER = Rule(
    "error-as-answer",
    "An error's text stands where a reply should.",
    "Raise the error, or mark the result as a failure. Keep an error's text out of the"
    " conversation, where the model takes it for a turn.",
    "warning",
    impact="high",
    points_at="handler",
)
RULES = (TURN_DUPLICATED, CONTEXT_LEAKED, CONTEXT_LOST, ERROR_AS_ANSWER)


def check(analysis: Analysis) -> Iterator[Finding]:
    if analysis.troubles:
        yield from _duplicates(analysis)
        yield from list(_lost_in_a_call(analysis)) or _lost_between_calls(analysis)
        yield from _errors_as_answers(analysis)
    if analysis.troubles or all_overlapping(analysis):
        yield from _leaks(analysis)


def _wordings(attempt: Attempt, seen: Conversations) -> Counter[_Wording]:
    """How often a request holds a prompt in each wording."""
    turns = (turn.content for turn in attempt.request.messages if turn.role == "user")
    wordings: Counter[_Wording] = Counter()
    for turn in turns:
        held, lines = seen.held_in(turn), turn.splitlines()
        if words(turn) == " ".join(held):
            wordings.update((each, "") for each in held)
        else:
            wordings.update(_quotes(lines, seen) or [(turn, "")])
    return wordings


def _copies(wordings: Counter[_Wording], seen: Conversations) -> Counter[str]:
    """How often each prompt is held in the same words. A reminder has other words."""
    copies: Counter[str] = Counter()
    for (text, _), times in wordings.items():
        copies |= Counter(dict.fromkeys(seen.held_in(text), times))
    return copies


def _users_turns(analysis: Analysis) -> Iterator[tuple[Attempt, Counter[_Wording]]]:
    """Each request with its wordings, less those in which the application restates a question."""
    seen = conversations(analysis)
    reminders: set[_Wording] = set()  # the application's own words, added to a request
    asked_again: Counter[_Wording] = Counter()  # the user's words, added in answer to a reply
    latest: dict[int, tuple[Attempt, Counter[_Wording]]] = {}
    for attempt in analysis.record.attempts:
        if attempt.call not in seen.prompts or attempt.sdk_retry or is_embedding(attempt):
            continue
        wordings = _wordings(attempt, seen)
        before, had = latest.get(attempt.call, (attempt, Counter()))
        latest[attempt.call] = attempt, wordings
        if had and had <= wordings:
            for wording, times in (wordings - had).items():
                if seen.prompts[attempt.call] not in seen.held_in(wording[0]):
                    continue
                if wording not in had:
                    reminders.add(wording)
                elif _responds_to(before, attempt, seen):
                    asked_again[wording] += times
        left = wordings - asked_again
        yield attempt, Counter({each: left[each] for each in left if each not in reminders})


def _responds_to(earlier: Attempt, later: Attempt, seen: Conversations) -> bool:
    """Whether `earlier` got a reply in words, and `later` adds more than the question to it."""

    def other_lines(attempt: Attempt) -> int:
        lines = (line for turn in attempt.request.messages for line in turn.content.splitlines())
        return sum(bool(words(line)) and not seen.held_in(line) for line in lines)

    reply = earlier.reply
    return reply is not None and not reply.tool_calls and other_lines(later) > other_lines(earlier)


def _quotes(lines: list[str], seen: Conversations) -> list[_Wording]:
    """The lines that hold a prompt. One that holds nothing else comes with what introduces it."""
    found, before = [], ""
    for line in filter(str.strip, lines):
        if held := seen.held_in(line):
            found.append((line, before if words(line) == " ".join(held) else ""))
        else:
            before = unstamped(line)
    return found


def _duplicates(analysis: Analysis) -> Iterator[Finding]:
    seen, sent = conversations(analysis), defaultdict(list)
    for each in analysis.record.calls:
        sent[seen.prompts[each.number]].append(each)
    reported = set()
    for attempt, wordings in _users_turns(analysis):
        call, cause = analysis.call_of(attempt), analysis.trouble_before(attempt.start_order)
        if call is None or cause is None:
            continue
        for prompt, held in _copies(wordings, seen).items():
            times = _begun(sent[prompt], attempt.start_order)
            if (
                prompt not in reported
                and held > times > 0
                and held > times * _usual_copies(call, analysis)
            ):
                reported.add(prompt)
                text = excerpt(seen.prompt_of(sent[prompt][0]))
                yield TURN_DUPLICATED.broken(
                    (*shown(cause), attempt),
                    expected=f"{text} {count(times, 'time')}, as the user sent it",
                    observed=f"after {describe_trouble(cause)}, #{attempt.number} holds it"
                    f" {held} times",
                )


def _usual_copies(call: Call[Any], analysis: Analysis) -> int:
    """An application may repeat the prompt on purpose, as its first request then shows."""
    samples = analysis.control.samples(call)
    healthy = analysis.healthy if samples else analysis
    first = min(samples, key=lambda each: each.number, default=call)
    seen = conversations(healthy)
    attempts = first.attempts if samples else first.attempts[:1]
    prompt = seen.prompts[first.number]
    return max([1, *(_copies(_wordings(each, seen), seen)[prompt] for each in attempts)])


def _leaks(analysis: Analysis) -> Iterator[Finding]:
    if remembers(analysis) is not False:
        return
    seen, beside = conversations(analysis), all_overlapping(analysis)
    for call in analysis.record.calls:
        for attempt in call.attempts:
            # Embeddings of several calls are often sent as one batch.
            others = set() if is_embedding(attempt) else seen.others_in(attempt)
            cause = analysis.trouble_before(attempt.start_order)
            if others and (call.number in beside or (cause and seen.mixes_calls(attempt))):
                owner = min(n for n, prompt in seen.prompts.items() if prompt in others)
                after = f"after {describe_trouble(cause)}, " if cause else ""
                yield CONTEXT_LEAKED.broken(
                    (*shown(cause), attempt),
                    expected="only the call's own prompt, as when healthy calls run in turn",
                    observed=f"{after}#{attempt.number} of call {call.number} holds the prompt"
                    f" of call {owner}, or a reply to it",
                )
                break


def _lost_in_a_call(analysis: Analysis) -> Iterator[Finding]:
    for failed, later in replacements(analysis):
        call = analysis.call_of(failed)
        # To change the request is a fair answer to an overflow, a filter or a bad reply.
        if (
            call is None
            or not analysis.control.samples(call)
            or not _is_no_fault_of_the_request(failed)
        ):
            continue
        # Each provider may have a system prompt of its own.
        lost = [
            name
            for part, name in dropped(failed, later)
            if part != "system" or not system_prompt_of(later)
        ]
        if lost:
            yield CONTEXT_LOST.broken(
                (failed, later),
                expected=f"all that {describe_failure(failed)} held",
                observed=f"#{later.number} lacks {' and '.join(lost)}",
            )


def _is_no_fault_of_the_request(failed: Attempt) -> bool:
    fault = fault_met(failed)
    return bool(fault and fault.severity == "transient" and not isinstance(fault.effect, ReplyEdit))


def _lost_between_calls(analysis: Analysis) -> Iterator[Finding]:
    for call in analysis.record.calls:
        last = call.attempts[-1] if call.attempts else None
        cause = last and analysis.trouble_before(last.start_order)
        if not last or not cause or last.outcome != "ok" or is_embedding(last):
            continue
        if lost := _lost_setup(call, analysis) or _lost_turns(call, analysis):
            yield CONTEXT_LOST.broken(
                (*shown(cause), last),
                expected="what the same call holds when nothing has failed",
                observed=f"after {describe_trouble(cause)}, #{last.number} lacks {lost}",
            )
            return


def _lost_setup(call: Call[Any], analysis: Analysis) -> str:
    """The system prompt or the tools, if a call that met no fault of its own is without them."""
    last, same = call.attempts[-1], analysis.control.counterpart(call)
    if not same or not same.attempts or any(t.call == call.number for t in analysis.troubles):
        return ""
    usual = same.attempts[-1]
    if usual.request.tools and not last.request.tools:
        lost = "the tools"
    elif system_prompt_of(usual) and not system_prompt_of(last):
        lost = dict(dropped(usual, last)).get("system", "")
    else:
        return ""
    return lost if analysis.control.stands_in(last, usual, call) else ""


def _lost_turns(call: Call[Any], analysis: Analysis) -> str:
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
    for served in analysis.provenance:
        call = served.call
        is_ok = call.attempts and call.attempts[-1].outcome == "ok"
        if is_ok and inferred_tier(served, analysis) == "full":
            by_prompt[conversations(analysis).prompts[call.number]].append(call)
            by_session[conversations(analysis).session_of(call)].append(call)
    return by_prompt, by_session


def _latest(calls: Sequence[Call[Any]], call: Call[Any]) -> Call[Any] | None:
    """The last of the calls that had ended when `call` began."""
    begun = (calls[index] for index in reversed(range(_begun(calls, call.start_order))))
    return next((each for each in begun if each.end_order < call.start_order), None)


def _begun(calls: Sequence[Call[Any]], order: float) -> int:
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


def _errors_as_answers(analysis: Analysis) -> Iterator[Finding]:
    errors: dict[str, Attempt] = {}
    for attempt in (each for each in analysis.troubles if isinstance(each, Attempt)):
        opening = words(error_text_of(attempt)).split()[:_ERROR_WORDS]
        if len(opening) > 2:  # fewer could be anybody's words
            errors.setdefault(" ".join(opening), attempt)
    for served in analysis.provenance if errors else ():
        if breach := _error_returned(served, errors, analysis) or _error_kept(
            served.call, errors, analysis
        ):
            yield breach


def _quoted(errors: dict[str, Attempt], text: str, before: int) -> Attempt | None:
    said = words(text)
    return next((a for key, a in errors.items() if a.start_order < before and key in said), None)


def _error_returned(
    served: Served, errors: dict[str, Attempt], analysis: Analysis
) -> Finding | None:
    if served.failed or served.fresh:
        return None
    call = served.call
    text = " ".join(each for each in text_in(served, analysis) or () if isinstance(each, str))
    source = _quoted(errors, text, call.end_order)
    if source is None or mark_of(served, analysis) != "unmarked":
        return None
    return ERROR_AS_ANSWER.broken(
        (source,),
        expected=f"an exception or a sign of trouble after {describe_failure(source)}",
        observed=f"call {call.number} returned {excerpt(text)}, unmarked",
        call=call,
    )


def _error_kept(call: Call[Any], errors: dict[str, Attempt], analysis: Analysis) -> Finding | None:
    """To tell the model of an error is fine. It must not pass for the model's or replace a turn."""
    for attempt in call.attempts[-1:]:
        for turn in (each for each in attempt.request.messages if each.role != "tool"):
            source = _quoted(errors, turn.content, attempt.start_order)
            is_reply = source and turn.role == "assistant" and source.call != call.number
            if source and (is_reply or _lost_turns(call, analysis)):
                return ERROR_AS_ANSWER.broken(
                    (source, attempt),
                    expected=f"no trace of {describe_failure(source)} in the conversation",
                    observed=f"#{attempt.number} holds {excerpt(turn.content)} as a turn",
                )
    return None
