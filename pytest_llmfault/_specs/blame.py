"""Gives each finding its impact, its owner and the line to fix."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.conversations import all_overlapping
from pytest_llmfault._analysis.steps import Resend
from pytest_llmfault._model.code import Frame, HandlerRun
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._specs.rules import Rule

_Path = tuple[Frame, ...]


class _Place(NamedTuple):
    path: _Path  # It ends at the line to fix.
    is_default: bool = False  # The SDK did this by itself.


def attributed(finding: Finding, rule: Rule, analysis: Analysis) -> Finding:
    path, is_by_the_sdk = _place(finding, rule, analysis)
    is_default = is_by_the_sdk and rule.may_be_sdk_default
    shown = [frame for frame in path if frame.role in ("application", "library")]
    library = shown[-1].package if shown else ""
    sites = [frame.site for frame in shown]
    if library and rule.is_about_retries and not is_by_the_sdk:
        finding = replace(finding, observed=f"{finding.observed}, through the library {library}")
    return replace(
        finding,
        impact="low" if is_default else finding.impact,
        owner="sdk" if is_default else library or "application",
        path=tuple(dict.fromkeys(reversed(sites)))[::-1],
    )


def needs_handlers(rule: Rule) -> bool:
    """Whether the line to fix can be told only from the handlers that were recorded."""
    return rule.is_about_retries or rule.points_at in ("second reply", "handler", "turn loop")


def _place(finding: Finding, rule: Rule, analysis: Analysis) -> _Place:
    record = analysis.record
    if rule.points_at == "blocking call":
        blocks = (block for block in record.blocked_loops if block.site == finding.site)
        return _Place(next((block.path for block in blocks if block.call == finding.call), ()))
    if rule.points_at == "raise" and (raised := _raised(finding, analysis)):
        return _Place(raised, is_default=raised[-1].role == "sdk")
    if not finding.attempts or finding.site not in [sent.site for sent in finding.attempts]:
        return _Place(())  # The rule has chosen a line of its own.
    is_by_a_retry = rule.is_about_retries or rule.points_at == "second reply"
    if is_by_a_retry and (resends := list(_resends(finding, analysis))):
        if own := [resend for resend in resends if not resend.by_sdk]:
            return _Place(_retrying(own[0], rule.points_at == "retry wait", analysis))
        return _Place(resends[0].attempt.path, is_default=True)
    if rule.points_at == "handler":
        return _Place(_handling(finding.attempts[0], analysis))
    return _of_request(finding, rule, finding.attempts[-1], analysis)


def _of_request(finding: Finding, rule: Rule, attempt: Attempt, analysis: Analysis) -> _Place:
    if rule.points_at == "request content":
        cause = analysis.trouble_before(attempt.start_order)
        if isinstance(cause, Attempt) and cause.reader_path and cause.call != attempt.call:
            return _Place(_last_path(cause))  # Whoever read that stream kept half of a turn.
    if rule.points_at == "turn loop":
        return _Place(_looping(attempt, analysis))
    if rule.points_at == "shared state" and finding.call in all_overlapping(analysis):
        # The cause is an object that the application shares between its calls.
        return _Place(_to_the_application(attempt.path))
    if rule.points_at == "reply reader":
        return _accepting(attempt, analysis)
    return _Place(attempt.path)


def _raised(finding: Finding, analysis: Analysis) -> _Path:
    """The way to the raise, for a rule that pointed at the call's exception."""
    call = analysis.calls.get(finding.call or 0)
    error = call.raised if call else None
    while error and error.members:
        error = next(
            (member for member in error.members if member.site == finding.site), error.members[0]
        )
    return error.path if error else ()


def _resends(finding: Finding, analysis: Analysis) -> Iterator[Resend]:
    """The retries among the evidence."""
    numbers = {attempt.number for attempt in finding.attempts[1:]}
    sequences = analysis.all_sequences
    return (
        resend
        for sequence in sequences
        for resend in sequence.resends
        if resend.attempt.number in numbers
    )


def _last_path(attempt: Attempt) -> _Path:
    """Where its failure arrived. One function may open a stream, and another read it."""
    is_known = any(frame.role != "sdk" for frame in attempt.reader_path)
    return attempt.reader_path if is_known else attempt.path


def _sdk_of(attempt: Attempt) -> str:
    return next((frame.package for frame in attempt.path if frame.role == "sdk"), "")


def _moved(path: Sequence[Frame], index: int, line: int) -> _Path:
    """The path as far as one frame, and to another line of its function."""
    return *path[:index], path[index].at_line(line)


def _to_the_application(path: _Path) -> _Path:
    own = [index for index, frame in enumerate(path) if frame.role == "application"]
    return path[: own[-1] + 1] if own else path


@cached
def _handlers_by_attempt(analysis: Analysis) -> dict[int | None, list[HandlerRun]]:
    found = defaultdict(list)
    for run in analysis.record.handlers:
        found[run.attempt].append(run)
    return dict(found)


def _handlers_of(attempt: Attempt, analysis: Analysis) -> list[HandlerRun]:
    """In order. Recording may stop in a long history, and then a like attempt's serve."""
    recorded = _handlers_by_attempt(analysis)
    if attempt.number in recorded:
        return recorded[attempt.number]
    for other in analysis.record.all_attempts:
        if other.number in recorded and (other.path, other.fault) == (attempt.path, attempt.fault):
            return recorded[other.number]
    return []


def _retrying(resend: Resend, wants_wait: bool, analysis: Analysis) -> _Path:
    """The handler that asked again, or the sleep before the retry. Either serves if alone."""
    runs = _handlers_of(resend.failed, analysis)
    decision = next((run for run in reversed(runs) if run.outcome == "asked again"), None)
    # A later sleep may only be a throttle that every request passes.
    sleeps = (run for run in runs if run.kind == "sleep")
    wait = next((run for run in sleeps if not decision or run.order > decision.order), None)
    chosen = (wait or decision) if wants_wait else decision
    if chosen:
        return _outside_retriers(chosen.path, resend.attempt.path)
    if second_line := _to_second_line(resend):
        return second_line
    # No exception was raised, as when the code looks at a status or at the reply.
    if wait:
        return _outside_retriers(wait.path, resend.attempt.path)
    return _looping(resend.attempt, analysis, or_retrier=True)


def _to_second_line(resend: Resend) -> _Path:
    """The line of the retry, if the failed request was sent from another line of that function."""
    path = resend.attempt.path
    for index, (before, now) in enumerate(zip(resend.failed.path, path, strict=False)):
        if before != now and now.role != "sdk":
            return () if now.role == "retrier" else path[: index + 1]
    return ()


def _outside_retriers(path: _Path, request_path: _Path) -> _Path:
    """A retrier, such as tenacity, does as it was told, so the line to fix is where it was told."""
    index = len(path)
    while index and path[index - 1].role == "retrier":
        index -= 1
    if index == len(path):
        return path
    if [frame.site for frame in request_path[:index]] == [frame.site for frame in path[:index]]:
        return _retrier_set_up(request_path, index)
    return path[:index]


def _retrier_set_up(path: _Path, index: int) -> _Path:
    """The decorator of the function that a retrier calls, or else the line that calls it."""
    called = next((i for i in range(index, len(path)) if path[i].role != "retrier"), index)
    if called > index and (decorator := path[called].source.decorator):
        return _moved(path, called, decorator)
    while index and path[index - 1].role == "retrier":
        index -= 1
    return path[:index]


def _looping(attempt: Attempt, analysis: Analysis, *, or_retrier: bool = False) -> _Path:
    """The innermost loop that has gone round, and if possible one that does not merely retry."""
    path = attempt.path
    first_new = len(path) - attempt.new_frames
    # A handler that has asked again belongs to the loop of its function.
    retrying = {
        (run.site.file, run.site.function)
        for run in analysis.record.handlers
        if run.outcome == "asked again" and run.call == attempt.call
    }

    def least_likely(index: int) -> tuple[bool, bool]:
        site = path[index].site
        return index >= first_new, not or_retrier and (site.file, site.function) in retrying

    innermost_first = reversed(range(len(path)))
    for index in sorted(innermost_first, key=least_likely):
        if path[index].role == "retrier":
            if or_retrier and not any(frame.role == "sdk" for frame in path[:index]):
                return _retrier_set_up(path, index)
        elif loop := path[index].source.loop:
            return _moved(path, index, loop)
    return path


def _handling(attempt: Attempt, analysis: Analysis) -> _Path:
    """The handler that ended the failure. If none did, the innermost `except` that could have."""
    runs = [run for run in _handlers_of(attempt, analysis) if run.kind != "sleep"]
    own = [run for run in runs if run.path[-1].role != "retrier"]
    # An inner handler may end the exception only to raise it later, so the last has the last word.
    if ended := [run for run in own if run.outcome in ("ended", "asked again")]:
        takers = [run for run in ended if run.kind != "with"]
        return (takers or ended)[-1].path
    clauses = [run for run in own if run.kind == "except"]
    # The clause that has dealt with other failures is the one that lacks this one.
    useful = {run.site for run in analysis.record.handlers if run.outcome == "asked again"}
    clauses.sort(key=lambda run: (run.site not in useful, run.was_entered))
    return clauses[0].path if clauses else _last_path(attempt)


def _accepting(attempt: Attempt, analysis: Analysis) -> _Place:
    """A library is at fault if it read a broken stream, or its result was handed on untouched.

    Otherwise its result may have held a finish reason, which the application dropped.
    """
    path = _last_path(attempt)
    own = [index for index, frame in enumerate(path) if frame.role == "application"]
    has_library = any(frame.role == "library" for frame in path[own[-1] if own else 0 :])
    if has_library and attempt.stream and not (attempt.reply and attempt.reply.finish):
        return _Place(path)
    if not all(path[index].source.returns_whole for index in own):
        return _Place(_to_the_application(path))
    is_bare = bool(_sdk_of(attempt)) and not has_library
    call = analysis.call_of(attempt)
    return _Place(path, is_bare and call is not None and call.snapshot.text is None)
