"""Default rules on what a call's result holds."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from string import punctuation

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import (
    is_cut_off,
    is_empty,
    last_prompt_of,
    may_be_whole,
    text_of,
)
from pytest_llmfault._analysis.conversations import all_overlapping
from pytest_llmfault._analysis.frames import ResultFrame, chunks_of, frame_of, usual_frames
from pytest_llmfault._analysis.marks import (
    has_printed_a_notice,
    is_blank,
    is_readable,
    mark_of,
    may_be_blank,
)
from pytest_llmfault._analysis.provenance import TracedResult, squeeze, trace_of
from pytest_llmfault._analysis.results import is_plain_text
from pytest_llmfault._analysis.wording import describe_failure, excerpt
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import StreamBreak
from pytest_llmfault._model.findings import Finding, Impact, Level
from pytest_llmfault._specs.rules import Rule

BAD_REPLY_ACCEPTED = Rule(
    "bad-reply-accepted",
    "A cut-off or empty reply came back as if it were whole.",
    "Check that the reply has content and a normal finish reason: a stream can end early without"
    " an error. Otherwise retry, raise, or mark the result as partial.",
    impact="high",
    points_at="reply reader",
    is_met_by_a_mark=True,
    reads_one_result=True,
    may_be_sdk_default=True,
)
DUPLICATED_OUTPUT = Rule(
    "duplicated-output",
    "The start of a failed reply was joined to the reply that replaced it.",
    "Discard what a failed stream gave before you retry. Once text has reached the user, do not"
    " start again without saying so.",
    impact="high",
    points_at="second reply",
    reads_one_result=True,
)
WRONG_ANSWER = Rule(
    "wrong-answer",
    "A call returned the reply to another prompt.",
    "Key the cache on the whole prompt, and share no reply between calls. If similar prompts may"
    ' share answers, say so with specs.Degradation(..., cache="similar").',
    impact="high",
    points_at="shared state",
)
RULES = (BAD_REPLY_ACCEPTED, DUPLICATED_OUTPUT, WRONG_ANSWER)
# A request that holds this many characters from the end of a fragment asks for the rest of it.
_QUOTED_END = 20


def check(analysis: Analysis) -> Iterator[Finding]:
    for traced in analysis.provenance:
        # A result that is not plain text may hold more than the user is shown.
        level: Level = "error" if traced.result.is_text else "warning"
        if doubled := _doubled(traced, analysis):
            yield DUPLICATED_OUTPUT.broken(
                doubled,
                expected=f"the reply to #{doubled[1].number} alone",
                observed=f"it follows what {describe_failure(doubled[0])} had sent:"
                f" {excerpt(traced.result.text)}",
                level=level,
            )
        elif bad := _passed_off(traced, analysis):
            mark = mark_of(traced, analysis)
            if mark == "marked":
                continue
            if analysis.samples(traced.call) and is_cut_off(bad):
                level = "error"  # the control shows that nothing else in the result differs
            what = f"the fragment {excerpt(text_of(bad))}" if is_cut_off(bad) else "no text"
            yield BAD_REPLY_ACCEPTED.broken(
                (bad,),
                expected=f"a retry, an error or a sign of trouble after {describe_failure(bad)}",
                observed=f"call {traced.call.number} returned {what}, unmarked",
                call=traced.call,
                level="warning" if mark == "maybe" else level,
                impact=_impact_of_accepting(bad),
            )
        elif source := analysis.provenance.answer_to_another_prompt(traced):
            yield misdelivered(WRONG_ANSWER, traced, source, level)
        elif source := _answer_to_a_neighbour(traced, analysis):
            yield WRONG_ANSWER.broken(
                (source,),
                expected=f"an answer to {excerpt(' '.join(traced.arguments))}",
                observed=f"call {traced.call.number} sent another call's prompt in"
                f" #{source.number}, {excerpt(last_prompt_of(source))}, and returned the reply",
                call=traced.call,
                level=level,
            )


def _answer_to_a_neighbour(traced: TracedResult, analysis: Analysis) -> Attempt | None:
    if traced.call.number not in all_overlapping(analysis):
        return None
    return analysis.provenance.answer_to_a_neighbour(traced)


def with_doubt_about_marks(finding: Finding, analysis: Analysis) -> Finding:
    """With no control, a field that we cannot read may mark the result, so the finding says so."""
    if not finding.about_call or finding.call is None:
        return finding
    traced = analysis.provenance.by_call[finding.call]
    if traced.failed or analysis.samples(traced.call):
        return finding
    control = "make a healthy call inside `with llmfault.control():`"
    if not is_readable(traced, analysis):
        advice = (
            "This result is not text, so one of its fields may already tell of the trouble. To"
            f" find out, {control}, or pass `answer=` to say what the user sees."
        )
        observed = finding.observed.replace(", unmarked", ", perhaps unmarked")
        return replace(finding, level="warning", observed=observed, fix=f"{advice} {finding.fix}")
    if not is_plain_text(traced.call) and not traced.call.snapshot.is_none:
        advice = f"If a field that `answer=` leaves out tells of the trouble, {control}."
        return replace(finding, fix=f"{finding.fix} {advice}")
    return finding


def _impact_of_accepting(bad: Attempt) -> Impact:
    """A reader notices an empty answer, and may expect one that met the token limit."""
    if not bad.reply or not is_cut_off(bad):
        return "low"
    return "medium" if bad.reply.finish == "length" else "high"


def misdelivered(rule: Rule, traced: TracedResult, source: Attempt, level: Level) -> Finding:
    own = traced.call.attempts[-1:]
    asked = last_prompt_of(own[0]) if own else " ".join(traced.arguments)
    return rule.broken(
        (source, *own),
        expected=f"an answer to {excerpt(asked)}",
        observed=f"call {traced.call.number} returned the reply that #{source.number} got for"
        f" {excerpt(last_prompt_of(source))}",
        call=traced.call,
        level=level,
    )


def _doubled(traced: TracedResult, analysis: Analysis) -> tuple[Attempt, Attempt] | None:
    spoke = [attempt for attempt in traced.call.attempts if text_of(attempt).strip()]
    if len(spoke) < 2 or has_printed_a_notice(traced, analysis):
        return None
    spoke.sort(key=analysis.conversation_number)
    fresh = {attempt.number for attempt in traced.fresh}
    text = squeeze(traced.result.text)
    for broken, again in pairwise(spoke):
        is_retry = analysis.conversation_number(broken) == analysis.conversation_number(again)
        # A synthetic fragment carries markers, so it is in the result only if it was traced there.
        may_show = broken.source != "synthetic" or broken.number in fresh
        if not (is_retry and may_show and broken.stream and broken.outcome != "ok"):
            continue
        if _runs_on(text, broken, again):
            return broken, again
    return None


def _runs_on(text: str, broken: Attempt, again: Attempt) -> bool:
    """Whether one reply follows the other as chunk follows chunk, with no notice of a restart."""
    before, after = chunks_of(broken), chunks_of(again)
    joints = {""}
    if len(after) > 1:  # the application may frame each chunk, as server-sent events do
        joint, found, _ = text.rpartition(after[0])[2].partition(after[1])
        joints.add(joint if found else "")
    return any(joint.join(before + after) in text for joint in joints)


def _passed_off(traced: TracedResult, analysis: Analysis) -> Attempt | None:
    """The attempt whose cut-off or empty reply the call returned as if it were whole."""
    attempts = traced.call.attempts
    if traced.failed or not attempts:
        return None
    if is_empty(attempts[-1]) and not traced.fresh and not traced.reused:
        if traced.call.snapshot.is_none and _made_the_sdk_raise(attempts[-1]):
            return None  # None is then how the application says that it failed
        if may_be_blank(traced, analysis):
            # An application may hand on no reply even when it has a whole one.
            healthy = analysis.samples(traced.call)
            return None if any(is_blank(s, analysis.healthy) for s in healthy) else attempts[-1]
        if not any(map(may_be_whole, attempts)):
            around_nothing = {("".join(usual.gaps),) for usual in usual_frames(analysis)} - {("",)}
            readings = frame_of(traced, analysis.noise).readings(traced)
            if any(reading.gaps in around_nothing for reading in readings):
                return attempts[-1]
    return _fragment_passed_off(traced, analysis) if any(map(is_cut_off, attempts)) else None


def _fragment_passed_off(traced: TracedResult, analysis: Analysis) -> Attempt | None:
    result, attempts = traced.result, traced.call.attempts
    frame, pieces = frame_of(traced, analysis.noise), set(map(squeeze, result.pieces))
    held = {source.number: source for source in (*traced.fresh, *frame.replies)}
    sequels, readings = _Sequels(held.values()), frame.readings(traced)
    for source in filter(is_cut_off, attempts):
        if source.number not in held:
            continue
        following = _Sequels(filter(None, [analysis.next_in_call(source)]))
        if following.go_on_from(source) or sequels.go_on_from(source):
            continue
        # In a list of strings, a stream's fragment may be one chunk, with a notice in the next.
        if squeeze(text_of(source)) in pieces and not (source.stream and result.is_text):
            return source
        usual = usual_frames(analysis)
        if any(_gives_no_notice(each, source, usual) for each in readings):
            return source
    return None


class _Sequels:
    """Requests that may ask the model to go on from a fragment, by its text or by its id.

    A call may have a thousand of each, so the requests are searched as one text.
    """

    def __init__(self, attempts: Iterable[Attempt]) -> None:
        in_order = sorted(attempts, key=lambda attempt: attempt.number)
        self._numbers = [attempt.number for attempt in in_order]
        texts = [
            "".join(f"{turn.content}\0" for turn in each.request.messages) for each in in_order
        ]
        self._text = "".join(texts)
        self._starts = [0, *accumulate(map(len, texts))]
        self._last_with_value = {
            value: attempt.number
            for attempt in in_order
            for value in attempt.request.body.values()
            if isinstance(value, str) and value
        }

    def go_on_from(self, fragment: Attempt) -> bool:
        assert fragment.reply is not None
        start = self._starts[bisect_right(self._numbers, fragment.number)]
        quotations = trace_of(fragment), fragment.reply.text.strip()[-_QUOTED_END:]
        if any(self._text.find(each, start) >= 0 for each in quotations):
            return True
        return self._last_with_value.get(fragment.reply.id, 0) > fragment.number


def _gives_no_notice(frame: ResultFrame, fragment: Attempt, usual: list[ResultFrame]) -> bool:
    """Whether the result holds the fragment, and nothing that whole replies do not come with."""
    after = frame.gaps_after.get(fragment.number)
    if not after:
        return False
    if not any(frame.gaps):
        return True
    if any(frame.ends == each.ends and frame.joints <= each.joints for each in usual):
        return True
    # No healthy call shows how replies are joined. Punctuation is taken for a joint, unless it
    # follows the fragment, where it may be an ellipsis.
    if any(each.joints for each in usual) or any(frame.ends) or all(after):
        return False
    return not any(joint.strip(punctuation) for joint in frame.joints)


def _made_the_sdk_raise(attempt: Attempt) -> bool:
    match attempt.fault and attempt.fault.effect:
        case StreamBreak(form=form):
            return not attempt.stream or form != "truncated"
    return False
