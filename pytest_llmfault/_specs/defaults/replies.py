"""Default rules on what a call's result holds."""

from collections.abc import Iterator
from itertools import pairwise

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.attempts import (
    is_cut_off,
    is_empty,
    last_prompt_of,
    may_be_whole,
    text_of,
)
from pytest_llmfault._analysis.marks import is_blank, mark_of
from pytest_llmfault._analysis.provenance import Served, quotes, squeeze
from pytest_llmfault._analysis.wording import describe_failure, excerpt
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import StreamBreak
from pytest_llmfault._specs.rules import Breach, Level, Rule

BAD_REPLY_ACCEPTED = Rule(
    "bad-reply-accepted",
    "A cut-off or empty reply came back as if it were whole.",
    "Check that the reply has content and a normal finish reason: a stream can end early without"
    " an error. Otherwise retry, raise, or mark the result as partial.",
)
DUPLICATED_OUTPUT = Rule(
    "duplicated-output",
    "The start of a failed reply was joined to the reply that replaced it.",
    "Discard what a failed stream gave before you retry. Once text has reached the user, do not"
    " start again without saying so.",
)
WRONG_ANSWER = Rule(
    "wrong-answer",
    "A call returned the reply to another prompt.",
    "Key the cache on the whole prompt, and share no reply between calls. If similar prompts may"
    ' share answers, say so with specs.Degradation(..., cache="similar").',
)
RULES = (BAD_REPLY_ACCEPTED, DUPLICATED_OUTPUT, WRONG_ANSWER)


def check(analysis: Analysis) -> Iterator[Breach]:
    for served in analysis.provenance:
        # A result that is not plain text may hold more than the user is shown.
        level: Level = "error" if served.result.is_text else "warning"
        if doubled := _doubled(served, analysis):
            yield DUPLICATED_OUTPUT.broken(
                doubled,
                expected=f"the reply to #{doubled[1].number} alone",
                observed=f"it follows what {describe_failure(doubled[0])} had sent:"
                f" {excerpt(served.result.text)}",
                level=level,
            )
        elif bad := _passed_off(served, analysis):
            mark = mark_of(served, analysis)
            if mark == "marked":
                continue
            if analysis.samples(served.call) and is_cut_off(bad):
                level = "error"  # the control shows that nothing else in the result differs
            what = f"the fragment {excerpt(text_of(bad))}" if is_cut_off(bad) else "no text"
            yield BAD_REPLY_ACCEPTED.broken(
                (bad,),
                expected=f"a retry, an error or a sign of trouble after {describe_failure(bad)}",
                observed=f"call {served.call.number} returned {what}, unmarked",
                call=served.call,
                level="warning" if mark == "maybe" else level,
            )
        elif source := analysis.provenance.answer_to_another_prompt(served):
            yield misdelivered(WRONG_ANSWER, served, source, level)
        elif source := analysis.provenance.answer_to_a_neighbour(served):
            yield WRONG_ANSWER.broken(
                (source,),
                expected=f"an answer to {excerpt(' '.join(served.arguments))}",
                observed=f"call {served.call.number} sent another call's prompt in"
                f" #{source.number}, {excerpt(last_prompt_of(source))}, and returned the reply",
                call=served.call,
                level=level,
            )


def misdelivered(rule: Rule, served: Served, source: Attempt, level: Level) -> Breach:
    own = served.call.attempts[-1:]
    asked = last_prompt_of(own[0]) if own else " ".join(served.arguments)
    return rule.broken(
        (source, *own),
        expected=f"an answer to {excerpt(asked)}",
        observed=f"call {served.call.number} returned the reply that #{source.number} got for"
        f" {excerpt(last_prompt_of(source))}",
        call=served.call,
        level=level,
    )


def _doubled(served: Served, analysis: Analysis) -> tuple[Attempt, Attempt] | None:
    spoke = [attempt for attempt in served.call.attempts if text_of(attempt).strip()]
    if len(spoke) < 2:
        return None
    spoke.sort(key=analysis.topic_of)
    fresh = {attempt.number for attempt in served.fresh}
    text = squeeze(served.result.text)
    for broken, again in pairwise(spoke):
        is_retry = analysis.topic_of(broken) == analysis.topic_of(again)
        # A synthetic fragment carries markers, so it is in the result only if it was traced there.
        may_show = broken.source != "synthetic" or broken.number in fresh
        if not (is_retry and may_show and broken.stream and broken.outcome != "ok"):
            continue
        if _runs_on(text, broken, again):
            return broken, again
    return None


def _chunks(attempt: Attempt) -> list[str]:
    return [part for part in map(squeeze, attempt.reply.parts if attempt.reply else ()) if part]


def _runs_on(text: str, broken: Attempt, again: Attempt) -> bool:
    """Whether one reply follows the other as chunk follows chunk, with no notice of a restart."""
    before, after = _chunks(broken), _chunks(again)
    joints = {""}
    if len(after) > 1:  # the application may frame each chunk, as server-sent events do
        joint, found, _ = text.rpartition(after[0])[2].partition(after[1])
        joints.add(joint if found else "")
    return any(joint.join(before + after) in text for joint in joints)


def _passed_off(served: Served, analysis: Analysis) -> Attempt | None:
    """The attempt whose cut-off or empty reply the call returned as if it were whole."""
    result, attempts = served.result, served.call.attempts
    if served.failed or not attempts:
        return None
    if is_empty(attempts[-1]) and not served.fresh and not served.reused:
        if served.call.value is None and _made_the_sdk_raise(attempts[-1]):
            return None  # None is then how the application says that it failed
        if is_blank(served, analysis):
            # An application may hand on no reply even when it has a whole one.
            healthy = analysis.samples(served.call)
            return None if any(is_blank(s, analysis.healthy) for s in healthy) else attempts[-1]
        if not any(map(may_be_whole, attempts)) and squeeze(result.text) in _frames(analysis):
            return attempts[-1]
    fragments = [source for source in served.fresh if is_cut_off(source)]
    pieces = set(map(squeeze, result.pieces)) if fragments else set()
    for source in fragments:
        fragment, later = squeeze(text_of(source)), analysis.next_in_call(source)
        if later and quotes(later, source):
            continue  # the application asked the model to go on
        # In a list of strings, a stream's fragment may be one chunk, with a notice in the next.
        if fragment in pieces and not (source.stream and result.is_text):
            return source
        if len(served.fresh) == 1:
            frame = _frame(served, source)
            if frame == "" or frame in _frames(analysis):
                return source
    return None


def _made_the_sdk_raise(attempt: Attempt) -> bool:
    match attempt.fault and attempt.fault.effect:
        case StreamBreak(form=form):
            return not attempt.stream or form != "truncated"
    return False


def _frame(served: Served, source: Attempt) -> str | None:
    """The text that the application added before and after the reply, or its chunks."""
    text, parts = squeeze(served.result.text), _chunks(source)
    joint = text.partition(parts[0])[2].partition(parts[1])[0] if len(parts) > 1 else ""
    before, found, after = text.partition(joint.join(parts)) if parts else ("", "", "")
    return before + after if found else None


@cached
def _frames(analysis: Analysis) -> set[str]:
    """What the application puts around whole replies, and so is no sign of trouble."""
    results = (*analysis.provenance, *analysis.healthy.provenance)
    whole = (s for s in results if len(s.fresh) == 1 and s.fresh[0].outcome == "ok")
    return {frame for served in whole if (frame := _frame(served, served.fresh[0]))}
