"""Default rules on what a request holds of the conversation."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import (
    error_text_of,
    fault_met,
    is_embedding,
    system_prompt_of,
)
from pytest_llmfault._analysis.conversations import (
    all_overlapping,
    conversations,
    dropped,
    remembers,
    replacements,
)
from pytest_llmfault._analysis.lost_context import count_begun, lost_setup, lost_turns
from pytest_llmfault._analysis.marks import mark_of, text_in
from pytest_llmfault._analysis.prompt_copies import copies_by_request, usual_copies
from pytest_llmfault._analysis.provenance import TracedResult, words
from pytest_llmfault._analysis.wording import count, describe_failure, describe_trouble, excerpt
from pytest_llmfault._model.events import Attempt, Call
from pytest_llmfault._model.faults import ReplyEdit
from pytest_llmfault._model.findings import Cause, Finding
from pytest_llmfault._specs.defaults.replies import WRONG_ANSWER
from pytest_llmfault._specs.rules import Rule, shown

# Enough of an error's message to know it by, and few enough words to outlive its being cut short.
_ERROR_WORDS = 6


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
    reads_one_result=True,
    is_met_by_a_mark=True,
)
RULES = (TURN_DUPLICATED, CONTEXT_LEAKED, CONTEXT_LOST, ERROR_AS_ANSWER)


def check(analysis: Analysis) -> Iterator[Finding]:
    if analysis.troubles:
        yield from _duplicates(analysis)
        yield from list(_lost_in_a_call(analysis)) or _lost_between_calls(analysis)
        yield from _errors_as_answers(analysis)
    if analysis.troubles or all_overlapping(analysis):
        yield from _leaks(analysis)


def _duplicates(analysis: Analysis) -> Iterator[Finding]:
    seen, sent = conversations(analysis), defaultdict(list)
    for each in analysis.record.calls:
        sent[seen.prompts[each.number]].append(each)
    reported = set()
    for attempt, copies in copies_by_request(analysis):
        call, cause = analysis.call_of(attempt), analysis.trouble_before(attempt.start_order)
        if call is None or cause is None:
            continue
        for prompt, held in copies.items():
            times = count_begun(sent[prompt], attempt.start_order)
            if (
                prompt not in reported
                and held > times > 0
                and held > times * usual_copies(call, analysis)
            ):
                reported.add(prompt)
                text = excerpt(seen.prompt_of(sent[prompt][0]))
                yield TURN_DUPLICATED.broken(
                    (*shown(cause), attempt),
                    expected=f"{text} {count(times, 'time')}, as the user sent it",
                    observed=f"after {describe_trouble(cause)}, #{attempt.number} holds it"
                    f" {held} times",
                )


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
            for part, name in dropped(failed, later, analysis.noise)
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
        if lost := lost_setup(call, analysis) or lost_turns(call, analysis):
            yield CONTEXT_LOST.broken(
                (*shown(cause), last),
                expected="what the same call holds when nothing has failed",
                observed=f"after {describe_trouble(cause)}, #{last.number} lacks {lost}",
            )
            return


def _errors_as_answers(analysis: Analysis) -> Iterator[Finding]:
    errors = _ErrorTexts(analysis)
    if not errors.by_opening:
        return
    for traced in analysis.provenance:
        finding = _error_returned(traced, errors, analysis)
        if finding := finding or _error_kept(traced.call, errors, analysis):
            yield finding


class _ErrorTexts:
    """The messages of the errors that a history holds, each known by its first words."""

    def __init__(self, analysis: Analysis) -> None:
        self.by_opening: dict[str, Attempt] = {}
        self._first_quoted: dict[str, Attempt | None] = {}  # A turn is sent again and again.
        for attempt in (each for each in analysis.troubles if isinstance(each, Attempt)):
            opening = words(error_text_of(attempt)).split()[:_ERROR_WORDS]
            if len(opening) > 2:  # fewer could be anybody's words
                self.by_opening.setdefault(" ".join(opening), attempt)

    def quoted_in(self, text: str, before: int) -> Attempt | None:
        """The earliest attempt whose error the text quotes, if it began `before` that order."""
        if text not in self._first_quoted:
            said = words(text)
            quoted = (attempt for opening, attempt in self.by_opening.items() if opening in said)
            self._first_quoted[text] = next(quoted, None)
        first = self._first_quoted[text]
        return first if first and first.start_order < before else None


def _error_returned(
    traced: TracedResult, errors: _ErrorTexts, analysis: Analysis
) -> Finding | None:
    if traced.failed or traced.fresh:
        return None
    call = traced.call
    text = " ".join(each for each in text_in(traced, analysis) or () if isinstance(each, str))
    source = errors.quoted_in(text, call.end_order)
    if source is None or mark_of(traced, analysis) != "unmarked":
        return None
    return ERROR_AS_ANSWER.broken(
        (source,),
        expected=f"an exception or a sign of trouble after {describe_failure(source)}",
        observed=f"call {call.number} returned {excerpt(text)}, unmarked",
        call=call,
    )


def _error_kept(call: Call[Any], errors: _ErrorTexts, analysis: Analysis) -> Finding | None:
    """Telling the model of an error is fine, unless the text poses as a reply or ousts a turn."""
    if not call.attempts:
        return None
    attempt = call.attempts[-1]
    for turn in attempt.request.messages:
        if turn.role == "tool":
            continue
        source = errors.quoted_in(turn.content, attempt.start_order)
        is_reply = source and turn.role == "assistant" and source.call != call.number
        if source and (is_reply or lost_turns(call, analysis)):
            return ERROR_AS_ANSWER.broken(
                (source, attempt),
                expected=f"no trace of {describe_failure(source)} in the conversation",
                observed=f"#{attempt.number} holds {excerpt(turn.content)} as a turn",
            )
    return None
