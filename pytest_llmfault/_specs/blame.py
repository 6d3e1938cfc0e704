"""Gives each breach its impact, its owner and the line to mend."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.conversations import all_overlapping
from pytest_llmfault._analysis.steps import Resend
from pytest_llmfault._model.code import Frame, Site
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._specs.rules import Rule

_Path = tuple[Frame, ...]


class _Place(NamedTuple):
    path: _Path  # It ends at the line to mend.
    is_default: bool = False  # The SDK did this by itself.


def attributed(breach: Finding, rule: Rule, analysis: Analysis) -> Finding:
    path, is_by_the_sdk = _place(breach, rule, analysis)
    is_default = is_by_the_sdk and rule.may_be_sdk_default
    shown = [frame for frame in path if frame.role in ("application", "library")]
    owner = shown[-1].package if shown else ""
    sites = [frame.site for frame in shown]
    if owner and rule.is_about_retries:
        breach = replace(
            breach,
            message=breach.message.replace("he application", "he library"),
            observed=breach.observed.replace("the application", owner),
        )
    return replace(
        breach,
        impact="low" if is_default else breach.impact,
        owner="sdk" if is_default else owner or "application",
        path=tuple(dict.fromkeys(reversed(sites)))[::-1],
    )


def _place(breach: Finding, rule: Rule, analysis: Analysis) -> _Place:
    record = analysis.record
    if rule.points_at == "blocking call":
        blocks = (each for each in record.blocked_loops if each.site == breach.site)
        return _Place(next((each.path for each in blocks if each.call == breach.call), ()))
    if rule.points_at == "raise" and (raised := _raised(breach, analysis)):
        return _Place(raised, is_default=raised[-1].role == "sdk")
    if not breach.attempts or breach.site not in [each.site for each in breach.attempts]:
        return _Place(())  # The rule has chosen a line of its own.
    is_by_a_retry = rule.is_about_retries or rule.points_at == "second reply"
    if is_by_a_retry and (resends := list(_resends(breach, analysis))):
        if own := [resend for resend in resends if not resend.by_sdk]:
            return _Place(_retrying(own[0], rule.points_at == "retry wait", analysis))
        return _Place(resends[0].attempt.path, is_default=True)
    if rule.points_at == "handler":
        return _Place(_handling(_last_path(breach.attempts[0]), analysis))
    return _of_request(breach, rule, breach.attempts[-1], analysis)


def _of_request(breach: Finding, rule: Rule, attempt: Attempt, analysis: Analysis) -> _Place:
    if rule.points_at == "request content":
        cause = analysis.trouble_before(attempt.start_order)
        if isinstance(cause, Attempt) and cause.reader_path and cause.call != attempt.call:
            return _Place(_last_path(cause))  # Whoever read that stream kept half of a turn.
    if rule.points_at == "turn loop":
        return _Place(_looping(attempt, analysis))
    if rule.points_at == "shared state" and breach.call in all_overlapping(analysis):
        # The cause is an object that the application shares between its calls.
        return _Place(_to_the_application(attempt.path))
    if rule.points_at == "reply reader":
        return _accepting(attempt, analysis)
    return _Place(attempt.path)


def _raised(breach: Finding, analysis: Analysis) -> _Path:
    """The way to the raise, for a rule that pointed at the call's exception."""
    call = analysis.calls.get(breach.call or 0)
    error = call.raised if call else None
    while error and error.members:
        error = next((each for each in error.members if each.site == breach.site), error.members[0])
    return error.path if error else ()


def _resends(breach: Finding, analysis: Analysis) -> Iterator[Resend]:
    """The retries among the evidence."""
    numbers = {attempt.number for attempt in breach.attempts[1:]}
    legs = [*analysis.legs, *(analysis.services.legs if analysis.record.service_attempts else ())]
    return (each for leg in legs for each in leg.resends if each.attempt.number in numbers)


def _last_path(attempt: Attempt) -> _Path:
    """Where its failure arrived. One function may open a stream, and another read it."""
    is_known = any(frame.role != "sdk" for frame in attempt.reader_path)
    return attempt.reader_path if is_known else attempt.path


def _sdk_of(attempt: Attempt) -> str:
    return next((frame.package for frame in attempt.path if frame.role == "sdk"), "")


def _moved(path: Sequence[Frame], index: int, line: int | None) -> _Path:
    """The path as far as one frame, and to another line of its function."""
    frame = path[index]
    return *path[:index], frame._replace(site=frame.site._replace(line=line or frame.site.line))


def _to_the_application(path: _Path) -> _Path:
    own = [index for index, frame in enumerate(path) if frame.role == "application"]
    return path[: own[-1] + 1] if own else path


def _inside_out(path: _Path) -> Iterator[tuple[int, Site]]:
    own = ((i, frame.site) for i, frame in enumerate(path) if frame.role != "sdk")
    return reversed(list(own))


def _retrying(resend: Resend, wants_wait: bool, analysis: Analysis) -> _Path:
    """The retry went through a second line of some function, or else round a loop."""
    before, path, around = resend.failed.path, resend.attempt.path, analysis.record.surroundings
    pairs = enumerate(zip(before, path, strict=False))
    parted = next((i for i, (one, other) in pairs if one != other and other.role != "sdk"), None)
    if parted is not None and path[parted].role != "retrier":
        found = around(path[parted].site)
        return _moved(path, parted, found.wait if wants_wait and found.wait else found.handling)
    for index, site in _still_running_first(resend.attempt):
        if path[index].role == "retrier":
            if any(frame.role == "sdk" for frame in path[:index]):
                continue
            return _retrier_set_up(path, index, analysis)
        if (found := around(site)).loop and (found.loop_handler or found.wait):
            choices = found.loop_handler, found.wait
            return _moved(path, index, next(filter(None, choices[:: -1 if wants_wait else 1])))
    return _looping(resend.attempt, analysis)


def _still_running_first(attempt: Attempt) -> list[tuple[int, Site]]:
    """A library may have several loops. The one that went round was running at the last fault."""
    older = len(attempt.path) - attempt.new_frames
    return sorted(_inside_out(attempt.path), key=lambda pair: pair[0] >= older)


def _looping(attempt: Attempt, analysis: Analysis) -> _Path:
    """The innermost loop, and if possible one that does not merely retry."""
    path = attempt.path
    found = [(i, analysis.record.surroundings(site)) for i, site in _still_running_first(attempt)]
    loops = [(i, each) for i, each in found if each.loop and path[i].role != "retrier"]
    loops.sort(key=lambda pair: bool(pair[1].loop_handler and pair[1].wait))
    return _moved(path, loops[0][0], loops[0][1].loop) if loops else path


def _retrier_set_up(path: _Path, index: int, analysis: Analysis) -> _Path:
    """The decorator of the function that a retrier calls, or else the line that calls it."""
    called = path[index + 1 : index + 2]
    if called and called[0].role != "sdk":
        line = analysis.record.surroundings(called[0].site).decorator
        return _moved(path, index + 1, line) if line else path[:index]
    return path[:index]


def _handling(path: _Path, analysis: Analysis) -> _Path:
    """The innermost `except` that ends the failure. One that may raise or retry is less likely."""
    found = [(i, analysis.record.surroundings(site)) for i, site in _inside_out(path)]
    found = [(i, each) for i, each in found if each.handler and path[i].role != "retrier"]
    found.sort(key=lambda pair: not pair[1].handler_ends_it)
    return _moved(path, found[0][0], found[0][1].handler) if found else path


def _accepting(attempt: Attempt, analysis: Analysis) -> _Place:
    """A library is at fault if it read a broken stream, or its result was handed on untouched.

    Otherwise its result may have held a finish reason, which the application dropped.
    """
    path, around = _last_path(attempt), analysis.record.surroundings
    own = [index for index, frame in enumerate(path) if frame.role == "application"]
    has_library = any(frame.role == "library" for frame in path[own[-1] if own else 0 :])
    if has_library and attempt.stream and not (attempt.reply and attempt.reply.finish):
        return _Place(path)
    if not all(around(path[index].site).returns_whole for index in own):
        return _Place(_to_the_application(path))
    is_bare = bool(_sdk_of(attempt)) and not has_library
    call = analysis.call_of(attempt)
    return _Place(path, is_bare and call is not None and call.snapshot.text is None)
