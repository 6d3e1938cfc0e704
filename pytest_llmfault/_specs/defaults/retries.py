"""Default rules on retries."""

from collections.abc import Hashable, Iterator
from typing import Any

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import (
    Destination,
    fault_met,
    resend_advice,
    retry_after_of,
    stalls,
)
from pytest_llmfault._analysis.steps import Resend, RetrySequence
from pytest_llmfault._analysis.wording import count, describe_failure, seconds
from pytest_llmfault._model.events import Attempt, Call
from pytest_llmfault._model.faults import ErrorStatus, Fault, NoResponse, has_trait
from pytest_llmfault._model.findings import Cause, Finding
from pytest_llmfault._model.services import is_write
from pytest_llmfault._specs.defaults.behaviour import NEVER_GOT_THERE
from pytest_llmfault._specs.rules import Rule

_STORM = 10

RETRY_AFTER_IGNORED = Rule(
    "retry-after-ignored",
    "A request was resent sooner than the provider's Retry-After allows.",
    "Wait for at least the response's Retry-After header. If that is too long, give up or fall"
    " back instead of retrying.",
    points_at="retry wait",
    may_be_sdk_default=True,
)
PERMANENT_RETRIED = Rule(
    "permanent-retried",
    "The application resent a request that cannot succeed unchanged.",
    "Retry only transient errors. Tell them apart by status and error code: an exhausted quota"
    " is a 429 too.",
    points_at="retry decision",
)
RETRY_STORM = Rule(
    "retry-storm",
    "One request was sent to one target too many times.",
    "Limit the attempts, and retry in one layer only: the SDK's own retries multiply yours."
    " If this many are meant, say so with specs.Retry(max_attempts=...).",
    explained_by=(Cause(PERMANENT_RETRIED.id),),
    points_at="retry decision",
)
NO_BACKOFF = Rule(
    "no-backoff",
    "The application retried without waiting.",
    "Wait before each retry, longer each time, with some jitter.",
    "warning",
    explained_by=(Cause(RETRY_AFTER_IGNORED.id),),
    points_at="retry decision",
)
STACKED_RETRIES = Rule(
    "stacked-retries",
    "Both the application and the SDK retry, so their attempts multiply.",
    "Build the client with max_retries=0, or leave the retries to the SDK.",
    "warning",
    explained_by=(Cause(RETRY_STORM.id),),
    points_at="retry decision",
)
SDK_RETRIED_PERMANENT = Rule(
    "sdk-retried-permanent",
    "The SDK resent a request that cannot succeed unchanged.",
    "The SDK retries every 429, whatever its cause. To stop that, build the client with"
    " max_retries=0 and retry in the application.",
    "warning",
    explained_by=(Cause(PERMANENT_RETRIED.id),),
    impact="low",
    points_at="retry decision",
    may_be_sdk_default=True,
)
TRANSIENT_UNHANDLED = Rule(
    "transient-unhandled",
    "A transient fault got no retry and no fallback, although similar faults do.",
    "Decide by the status, or catch the base class: an SDK may have an exception of its own for"
    " one status, as Anthropic's has for 529. If this is meant, list the others in on=.",
    "warning",
    explained_by=(
        *NEVER_GOT_THERE,
        *(
            Cause(rule, scope)
            for rule in ("retry-missing", "fallback-missing")
            for scope in ("call", "search")
        ),
    ),
    points_at="handler",
)
RULES = (
    RETRY_STORM,
    TRANSIENT_UNHANDLED,
    RETRY_AFTER_IGNORED,
    PERMANENT_RETRIED,
    NO_BACKOFF,
    STACKED_RETRIES,
    SDK_RETRIED_PERMANENT,
)


def check(analysis: Analysis) -> Iterator[Finding]:
    for sequence in analysis.all_sequences:
        if sequence.resends:
            resends = list(sequence.sure_resends())
            yield from _retry_after(resends, analysis)
            yield from _futile(resends)
            yield from _too_eager(sequence, resends, analysis)
    yield from _handled_inconsistently(analysis)


def family_of(fault: Fault) -> str | None:
    """Faults of one family mean the same to a caller, so a policy should treat them alike."""
    if fault.resend != "expected" or fault.retry_after or has_trait(fault, "custom"):
        return None
    match fault.effect:
        case ErrorStatus(status=status):
            return "server" if status >= 500 else "limit"
        case NoResponse(ending=ending):
            return "timeout" if ending in ("stall", "unreachable") else "connection"
    return None


def _handled_inconsistently(analysis: Analysis) -> Iterator[Finding]:
    """Finds a fault that is given up on, although another of its family is retried or replaced.

    Only a call's first failure on a healthy model counts, since no budget or breaker explains that.
    """
    if len(analysis.troubles) < 2:
        return
    handled: dict[Hashable, Attempt] = {}
    unhandled: dict[Hashable, Attempt] = {}
    failing: set[Destination] = set()
    first_troubles = {(each.call, each.dependency): each for each in reversed(analysis.troubles)}
    for step in analysis.all_steps:
        sequence, call = step.sequences[0], analysis.call_of(step.sequences[0].first)
        fault, was_failing = fault_met(sequence.last), sequence.destination in failing
        met = fault_met(sequence.first)
        # It is right to resend a write after a 503, and not after a 504, which may have done it.
        if met and family_of(met) and call and not is_write(sequence.first.request):
            key: Hashable = (
                family_of(met),
                sequence.destination,
                analysis.noise.instructions_of(sequence.first),
                sequence.first.site,
            )
            is_first = (
                first_troubles.get((call.number, sequence.first.dependency)) is sequence.first
            )
            if len(step.sequences) > 1 or not all(resend.by_sdk for resend in sequence.resends):
                handled.setdefault(key, sequence.first)
            elif (
                fault == met
                and is_first
                and not was_failing
                and _was_given_up(sequence, call, analysis)
            ):
                unhandled.setdefault(key, sequence.last)
        for tried in step.sequences:
            if tried.last.outcome == "ok":
                failing.discard(tried.destination)
            else:
                failing.add(tried.destination)
    for key, attempt in unhandled.items():
        if (similar := handled.get(key)) and similar.fault != attempt.fault:
            yield TRANSIENT_UNHANDLED.broken(
                (attempt, similar),
                expected=f"a retry or a fallback, as after {describe_failure(similar)}",
                observed=f"none followed {describe_failure(attempt)}",
                site=attempt.site,
                call=attempt.call,
            )


def _was_given_up(sequence: RetrySequence, call: Call[Any], analysis: Analysis) -> bool:
    if analysis.was_interrupted(sequence) or analysis.next_in_call(sequence.last):
        return False
    return analysis.provenance.is_new(call)


def _retry_after(resends: list[Resend], analysis: Analysis) -> Iterator[Finding]:
    for resend in resends:
        asked = retry_after_of(resend.failed)
        if asked is None or resend.wait is None or resend_advice(resend.failed) == "wrong":
            continue
        if resend.wait < asked - analysis.tolerance:
            yield RETRY_AFTER_IGNORED.broken(
                (resend.failed, resend.attempt),
                expected=f"a wait of at least {seconds(asked)} after"
                f" {describe_failure(resend.failed)}",
                observed=f"{resend.sender} resent it after {seconds(resend.wait)}",
            )
            return


def resent_in_vain(rule: Rule, resends: list[Resend]) -> Finding:
    failed = resends[0].failed
    # Only the wording of its message tells a request that is too large from a rate limit.
    looks_transient = has_trait(failed.fault, "counts_tokens") and has_trait(
        failed.fault, "oversized"
    )
    return rule.broken(
        (failed, *(resend.attempt for resend in resends)),
        expected=f"no retry after {describe_failure(failed)}",
        observed=f"the same request was sent {count(len(resends), 'more time')}",
        impact="low" if looks_transient else None,
    )


def _futile(resends: list[Resend]) -> Iterator[Finding]:
    futile = [resend for resend in resends if resend_advice(resend.failed) == "wrong"]
    for rule, by_sdk in (PERMANENT_RETRIED, False), (SDK_RETRIED_PERMANENT, True):
        if theirs := [resend for resend in futile if resend.by_sdk == by_sdk]:
            yield resent_in_vain(rule, theirs)


def _too_eager(
    sequence: RetrySequence, resends: list[Resend], analysis: Analysis
) -> Iterator[Finding]:
    sent = len(sequence.attempts)
    if sent > _STORM and not sequence.maybe_several:
        yield RETRY_STORM.broken(
            sequence.attempts,
            expected=f"at most {_STORM} attempts on {sequence.destination}",
            observed=f"{sent} attempts",
        )
    own = [r for r in resends if not r.by_sdk and resend_advice(r.failed) == "expected"]
    if any(resend.failed.sdk_retry and resend.failed.outcome == "failed" for resend in own):
        by_sdk = sum(resend.by_sdk for resend in resends)
        yield STACKED_RETRIES.broken(
            sequence.attempts,
            expected="one layer of retries",
            observed=f"{sent} attempts: {sent - by_sdk} by the application, {by_sdk} by the SDK",
        )
    # A timeout has been a wait already, and many policies make the first retry at once.
    waits = [r.wait for r in own if r.wait is not None and not stalls(r.failed)]
    if waits and max(waits) <= analysis.instant:
        yield NO_BACKOFF.broken(
            (own[0].failed, *(resend.attempt for resend in own)),
            expected=f"a wait after {describe_failure(own[0].failed)}",
            observed=f"it was resent at once, {count(len(waits), 'time')}",
        )
