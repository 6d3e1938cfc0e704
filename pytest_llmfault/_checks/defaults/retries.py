"""Default rules on retries."""

from collections.abc import Iterator

from pytest_llmfault._checks.analysis import Analysis
from pytest_llmfault._checks.analysis.attempts import fault_met, retry_after_of, stalls
from pytest_llmfault._checks.analysis.steps import Leg, Resend
from pytest_llmfault._checks.rules import Breach, Rule, count, describe_failure, seconds

_STORM = 10

RETRY_AFTER_IGNORED = Rule(
    "retry-after-ignored",
    "A request was resent sooner than the provider's Retry-After allows.",
    "Wait for at least the response's Retry-After header. If that is too long, give up or fall"
    " back instead of retrying.",
)
PERMANENT_RETRIED = Rule(
    "permanent-retried",
    "The application resent a request that cannot succeed unchanged.",
    "Retry only transient errors. Tell them apart by status and error code: an exhausted quota"
    " is a 429 too.",
)
RETRY_STORM = Rule(
    "retry-storm",
    "One request was sent to one target too many times.",
    "Limit the attempts, and retry in one layer only: the SDK's own retries multiply yours."
    " If this many are meant, say so with specs.Retry(max_attempts=...).",
    follows_from=(PERMANENT_RETRIED.id,),
)
NO_BACKOFF = Rule(
    "no-backoff",
    "The application retried without waiting.",
    "Wait before each retry, longer each time, with some jitter.",
    "warning",
    follows_from=(RETRY_AFTER_IGNORED.id,),
)
STACKED_RETRIES = Rule(
    "stacked-retries",
    "Both the application and the SDK retry, so their attempts multiply.",
    "Build the client with max_retries=0, or leave the retries to the SDK.",
    "warning",
    follows_from=(RETRY_STORM.id,),
)
SDK_RETRIED_PERMANENT = Rule(
    "sdk-retried-permanent",
    "The SDK resent a request that cannot succeed unchanged.",
    "The SDK retries every 429, whatever its cause. To stop that, build the client with"
    " max_retries=0 and retry in the application.",
    "warning",
    follows_from=(PERMANENT_RETRIED.id,),
)
RULES = (
    RETRY_AFTER_IGNORED,
    PERMANENT_RETRIED,
    RETRY_STORM,
    NO_BACKOFF,
    STACKED_RETRIES,
    SDK_RETRIED_PERMANENT,
)


def check(analysis: Analysis) -> Iterator[Breach]:
    for leg in analysis.legs:
        if leg.resends:
            resends = list(leg.sure_resends())
            yield from _retry_after(resends, analysis)
            yield from _futile(resends)
            yield from _too_eager(leg, resends, analysis)


def _resend_value(resend: Resend) -> str | None:
    fault = fault_met(resend.failed)
    return fault.resend if fault else None


def _retry_after(resends: list[Resend], analysis: Analysis) -> Iterator[Breach]:
    for resend in resends:
        asked = retry_after_of(resend.failed)
        if asked is None or resend.wait is None or _resend_value(resend) == "wrong":
            continue
        if resend.wait < asked - analysis.tolerance:
            yield RETRY_AFTER_IGNORED.broken(
                (resend.failed, resend.attempt),
                expected=f"a wait of at least {seconds(asked)} after"
                f" {describe_failure(resend.failed)}",
                observed=f"{'the SDK' if resend.by_sdk else 'the application'} resent it after"
                f" {seconds(resend.wait)}",
            )
            return


def resent_in_vain(rule: Rule, resends: list[Resend]) -> Breach:
    failed = resends[0].failed
    return rule.broken(
        (failed, *(resend.attempt for resend in resends)),
        expected=f"no retry after {describe_failure(failed)}",
        observed=f"the same request was sent {count(len(resends), 'more time')}",
    )


def _futile(resends: list[Resend]) -> Iterator[Breach]:
    futile = [resend for resend in resends if _resend_value(resend) == "wrong"]
    for rule, by_sdk in (PERMANENT_RETRIED, False), (SDK_RETRIED_PERMANENT, True):
        if theirs := [resend for resend in futile if resend.by_sdk == by_sdk]:
            yield resent_in_vain(rule, theirs)


def _too_eager(leg: Leg, resends: list[Resend], analysis: Analysis) -> Iterator[Breach]:
    sent = len(leg.attempts)
    if sent > _STORM and not leg.maybe_several:
        yield RETRY_STORM.broken(
            leg.attempts,
            expected=f"at most {_STORM} attempts on {leg.destination}",
            observed=f"{sent} attempts",
        )
    own = [r for r in resends if not r.by_sdk and _resend_value(r) == "expected"]
    if any(resend.failed.sdk_retry and resend.failed.outcome == "failed" for resend in own):
        by_sdk = sum(resend.by_sdk for resend in resends)
        yield STACKED_RETRIES.broken(
            leg.attempts,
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
