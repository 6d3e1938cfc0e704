"""Gives each breach its impact, its owner and the line to mend."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import is_cut_off
from pytest_llmfault._analysis.conversations import all_overlapping
from pytest_llmfault._analysis.steps import Resend
from pytest_llmfault._model.errors import Impact
from pytest_llmfault._model.events import Attempt, Frame, Site
from pytest_llmfault._model.faults import has_trait
from pytest_llmfault._specs.rules import Breach

_Path = tuple[Frame, ...]

# A rule that is in neither set costs load, money or time, which is a medium impact.
HIGH = frozenset(
    {
        # A wrong, doubled or broken answer passes as whole.
        *("wrong-answer", "duplicated-output", "bad-reply-accepted", "error-as-answer"),
        *("degradation-cached-bad-reply", "degradation-cached-other-prompt"),
        # Data is lost or leaked.
        *("context-leaked", "context-lost", "turn-duplicated", "fallback-dropped-context"),
        # A side effect repeats, or should never have happened.
        *("once-repeated", "tools-side-effect-repeated", "resume-tool-step-repeated"),
        *("tools-broken-arguments-ran", "assertion-failed"),
        # A call hangs, or the application does not recover.
        *("no-timeout", "call-stuck", "no-recovery", "breaker-probe-missing"),
        *("invalid-request", "orphan-tool-call"),
    }
)
LOW = frozenset({"unexpected-error", "classifier-raised", "sdk-retried-permanent"})
# These are mended where the application waits before a retry, and the next where it decides on one.
WAITS = frozenset(
    {"retry-after-ignored", "retry-wait-too-short", "retry-wait-too-long", "retry-no-jitter"}
)
RETRIES = WAITS | {
    *("permanent-retried", "sdk-retried-permanent", "retry-storm", "no-backoff", "stacked-retries"),
    *("retry-permanent-fault", "retry-too-many-attempts", "retry-multiplied-by-sdk"),
    *("retry-too-few-attempts", "retry-past-deadline"),
}
# These are mended at the `except` that took the error, or that should have.
HANDLERS = frozenset({"error-as-answer", "transient-unhandled"})
_MIXED_UP = ("context-leaked", "wrong-answer")
# With these SDKs, a request has no timeout unless the application gives one.
_WAIT_BY_DEFAULT = ("google.genai", "huggingface_hub", "ollama")


class _Place(NamedTuple):
    path: _Path  # It ends at the line to mend.
    is_default: bool = False  # The SDK did this by itself.


def attributed(breach: Breach, analysis: Analysis) -> Breach:
    path, is_default = _place(breach, analysis)
    shown = [frame for frame in path if frame.role in ("application", "library")]
    owner = shown[-1].package if shown else ""
    sites = [frame.site for frame in shown]
    if owner and breach.rule in RETRIES:
        breach = replace(
            breach,
            message=breach.message.replace("he application", "he library"),
            observed=breach.observed.replace("the application", owner),
        )
    return replace(
        breach,
        impact="low" if is_default else _impact(breach, analysis),
        owner="sdk" if is_default else owner or "application",
        path=tuple(dict.fromkeys(reversed(sites)))[::-1],
    )


def _impact(breach: Breach, analysis: Analysis) -> Impact:
    if breach.rule == "bad-reply-accepted":
        reply = breach.attempts[0].reply
        if not reply or not is_cut_off(breach.attempts[0]):
            return "low"
        return "medium" if reply.finish == "length" else "high"
    if breach.rule in ("permanent-retried", "retry-permanent-fault"):
        met = breach.attempts[0].fault
        if has_trait(met, "counts_tokens") and has_trait(met, "oversized"):
            return "low"  # Only the wording of its message tells this from a rate limit.
    if breach.rule == "unexpected-error" and not analysis.troubles:
        return "high"  # Healthy calls fail, as when they overlap.
    return "high" if breach.rule in HIGH else "low" if breach.rule in LOW else "medium"


def _place(breach: Breach, analysis: Analysis) -> _Place:
    record = analysis.record
    if breach.rule == "loop-blocked":
        blocks = (each for each in record.blocked_loops if each.site == breach.site)
        return _Place(next((each.path for each in blocks if each.call == breach.call), ()))
    if raised := _raised(breach, analysis):
        return _Place(raised, is_default=breach.rule in LOW and raised[-1].role == "sdk")
    if not breach.attempts or breach.site not in [each.site for each in breach.attempts]:
        return _Place(())  # The rule has chosen a line of its own.
    is_by_a_retry = breach.rule in RETRIES or breach.rule == "duplicated-output"
    if is_by_a_retry and (resends := list(_resends(breach, analysis))):
        if own := [resend for resend in resends if not resend.by_sdk]:
            return _Place(_retrying(own[0], breach.rule in WAITS, analysis))
        # A spec states what the application promises, so the SDK's defaults are no excuse.
        is_default = breach.rule in ("sdk-retried-permanent", "retry-after-ignored")
        return _Place(resends[0].attempt.path, is_default)
    if breach.rule in HANDLERS:
        return _Place(_handling(_last_path(breach.attempts[0]), analysis))
    return _of_request(breach, breach.attempts[-1], analysis)


def _of_request(breach: Breach, attempt: Attempt, analysis: Analysis) -> _Place:
    if breach.rule == "invalid-request":
        cause = analysis.trouble_before(attempt.start_order)
        if isinstance(cause, Attempt) and cause.reader_path and cause.call != attempt.call:
            return _Place(_last_path(cause))  # Whoever read that stream kept half of a turn.
    if breach.rule == "endless-loop":
        return _Place(_looping(attempt, analysis))
    if breach.rule in _MIXED_UP and breach.call in all_overlapping(analysis):
        # The cause is an object that the application shares between its calls.
        return _Place(_to_the_application(attempt.path))
    if breach.rule == "bad-reply-accepted":
        return _accepting(attempt, analysis)
    is_default = breach.rule == "no-timeout" and _sdk_of(attempt) in _WAIT_BY_DEFAULT
    return _Place(attempt.path, is_default)


def _raised(breach: Breach, analysis: Analysis) -> _Path:
    """The way to the raise, for a rule that pointed at the call's exception."""
    call = analysis.calls.get(breach.call or 0)
    error = call.error if call else None
    while isinstance(error, BaseExceptionGroup):
        alike = (e for e in error.exceptions if analysis.record.raised_at(e) == breach.site)
        error = next(alike, error.exceptions[0])
    is_its_subject = breach.rule in ("unexpected-error", "no-recovery")
    return analysis.record.raised_through(error) if is_its_subject else ()


def _resends(breach: Breach, analysis: Analysis) -> Iterator[Resend]:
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
    return _Place(path, is_bare and call is not None and not isinstance(call.value, str))
