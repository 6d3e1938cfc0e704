"""Default rules on what a call's result holds."""

from collections.abc import Iterator
from itertools import pairwise

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import is_cut_off, is_empty, may_be_whole, text_of
from pytest_llmfault._checks.analysis.provenance import Served, quotes, squeeze
from pytest_llmfault._checks.rules import Breach, Level, Rule, describe_failure, excerpt
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import StreamBreak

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
        # Any other result may hold more than the user is shown.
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
            what = f"the fragment {excerpt(text_of(bad))}" if is_cut_off(bad) else "no text"
            yield BAD_REPLY_ACCEPTED.broken(
                (bad,),
                expected=f"a retry, an error or a sign of trouble after {describe_failure(bad)}",
                observed=f"call {served.call.number} returned {what}, unmarked",
                level=level,
            )
        elif source := analysis.provenance.answer_to_another_prompt(served):
            yield misdelivered(WRONG_ANSWER, served, source, level)
        elif source := analysis.provenance.answer_to_a_neighbour(served):
            yield WRONG_ANSWER.broken(
                (source,),
                expected=f"an answer to {excerpt(' '.join(served.arguments))}",
                observed=f"call {served.call.number} sent another call's prompt in"
                f" #{source.number}, {excerpt(_last_words(source))}, and returned the reply",
                level=level,
            )


def misdelivered(rule: Rule, served: Served, source: Attempt, level: Level) -> Breach:
    own = served.call.attempts[-1:]
    asked = _last_words(own[0]) if own else " ".join(served.arguments)
    return rule.broken(
        (source, *own),
        expected=f"an answer to {excerpt(asked)}",
        observed=f"call {served.call.number} returned the reply that #{source.number} got for"
        f" {excerpt(_last_words(source))}",
        call=served.call,
        level=level,
    )


def _last_words(attempt: Attempt) -> str:
    turns = reversed(attempt.request.messages)
    return next((turn.content for turn in turns if turn.role == "user"), "")


def _doubled(served: Served, analysis: Analysis) -> tuple[Attempt, Attempt] | None:
    spoke = [attempt for attempt in served.call.attempts if text_of(attempt).strip()]
    if len(spoke) < 2:
        return None
    spoke.sort(key=analysis.topic_of)
    fresh = {attempt.number for attempt in served.fresh}
    text = squeeze(served.result.text)
    for broken, again in pairwise(spoke):
        if analysis.topic_of(broken) != analysis.topic_of(again):
            continue
        if broken.outcome == "ok" or not broken.stream:
            continue
        if broken.source == "synthetic" and broken.number not in fresh:
            continue
        if _runs_on(text, broken, again):
            return broken, again
    return None


def _runs_on(text: str, broken: Attempt, again: Attempt) -> bool:
    """Whether one reply follows the other as chunk follows chunk, with no notice of a restart."""
    assert broken.reply
    assert again.reply
    before = [part for part in map(squeeze, broken.reply.parts) if part]
    after = [part for part in map(squeeze, again.reply.parts) if part]
    joints = {""}
    if len(after) > 1:  # the application may frame each chunk, as server-sent events do
        joint, found, _ = text.rpartition(after[0])[2].partition(after[1])
        joints.add(joint if found else "")
    return any(joint.join(before + after) in text for joint in joints)


def _passed_off(served: Served, analysis: Analysis) -> Attempt | None:
    """The attempt whose flawed reply the result gives with nothing to tell it from a whole one."""
    result, attempts = served.result, served.call.attempts
    if served.failed or result.admits_flaw or not attempts:
        return None
    if is_empty(attempts[-1]) and not served.fresh and not served.reused:
        if served.call.value is None and _made_the_sdk_raise(attempts[-1]):
            return None  # None is then how the application says that it failed
        if result.is_empty:
            usual = analysis.memo(_returns_nothing, lambda: _returns_nothing(analysis))
            return None if usual else attempts[-1]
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
    """What the application put around the reply, which it may also have framed chunk by chunk."""
    text = squeeze(served.result.text)
    parts = [part for part in map(squeeze, source.reply.parts if source.reply else ()) if part]
    joint = text.partition(parts[0])[2].partition(parts[1])[0] if len(parts) > 1 else ""
    before, found, after = text.partition(joint.join(parts)) if parts else ("", "", "")
    return before + after if found else None


def _frames(analysis: Analysis) -> set[str]:
    """What the application puts around whole replies, and so is no sign of trouble."""

    def collect() -> set[str]:
        whole = (s for s in analysis.provenance if len(s.fresh) == 1 and s.fresh[0].outcome == "ok")
        return {frame for served in whole if (frame := _frame(served, served.fresh[0]))}

    return analysis.memo(_frames, collect)


def _returns_nothing(analysis: Analysis) -> bool:
    """Whether the application's result is empty even after a whole reply."""
    return any(
        served.result.is_empty and not served.failed and last.outcome == "ok" and text_of(last)
        for served in analysis.provenance
        for last in served.call.attempts[-1:]
    )
