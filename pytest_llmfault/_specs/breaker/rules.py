"""The rules of the `Breaker` spec."""

from pytest_llmfault._model.findings import Cause
from pytest_llmfault._specs.rules import Rule

_COUNTS = 'If the breaker sits inside the retries, say so with counts="sdk_calls".'

OPENED_LATE = Rule(
    "breaker-opened-late",
    "Requests went on after fail_max failures in a row.",
    "Keep one breaker for each provider across calls, let every transient error reach it, and"
    " open it at fail_max, not after. Around a coroutine it must await the result.",
)
NEVER_OPENED = Cause(OPENED_LATE.id, "search")
OPENED_EARLY = Rule(
    "breaker-opened-early",
    "The target was shut out before fail_max failures in a row.",
    f"Reset the count on a success, and count no other provider's failures. {_COUNTS}",
)
PROBE_MISSING = Rule(
    "breaker-probe-missing",
    "The breaker let no request through after reset_timeout.",
    "Go half-open once reset_timeout has passed. A refused call must not restart the timer, and"
    " a probe that ends in any way must make room for the next.",
    impact="high",
)
NOT_REOPENED = Rule(
    "breaker-not-reopened",
    "Requests went on after a failed probe.",
    "Open again on the first failure while half-open, and restart the timer.",
    explained_by=(NEVER_OPENED,),
)
NEVER_REOPENED = Cause(NOT_REOPENED.id, "search")
CLOSED_EARLY = Rule(
    "breaker-closed-early",
    "The breaker closed before success_threshold probes had succeeded.",
    "Stay half-open until success_threshold successes in a row, counted afresh each time.",
    explained_by=(NEVER_OPENED, NEVER_REOPENED),
)
ALREADY_CLOSED = Cause(CLOSED_EARLY.id, "search")
PROBED_EARLY = Rule(
    "breaker-probed-early",
    "A request was sent while the breaker was open.",
    "Send nothing until reset_timeout has passed since the breaker last opened.",
    explained_by=(NEVER_OPENED, NEVER_REOPENED, ALREADY_CLOSED),
)
CLOSED_LATE = Rule(
    "breaker-closed-late",
    "The breaker had not closed after success_threshold probes had succeeded.",
    "Close on the success that reaches success_threshold, and reset the count of failures then.",
)
TOO_MANY_PROBES = Rule(
    "breaker-too-many-probes",
    "Too many requests were out at once while the breaker was half-open.",
    "Count a probe as out before you send it, refuse other calls until it has ended, and make room"
    " in a `finally`. A request from before the breaker opened must not make room.",
    explained_by=(NEVER_OPENED,),
)
BLOCKS_OTHERS = Rule(
    "breaker-blocks-others",
    "While the breaker was open, a healthy provider was not tried either.",
    "Give each provider a breaker of its own, and treat an open one as a reason to fall back.",
)
COUNTS_CALLER_ERROR = Rule(
    "breaker-counts-caller-error",
    "Errors of the caller's opened the breaker, which shuts out a healthy provider.",
    "Exclude bad requests, overflows and content filters from the count.",
    "warning",
)
RULES = (
    OPENED_LATE,
    OPENED_EARLY,
    PROBED_EARLY,
    PROBE_MISSING,
    NOT_REOPENED,
    CLOSED_EARLY,
    CLOSED_LATE,
    TOO_MANY_PROBES,
    BLOCKS_OTHERS,
    COUNTS_CALLER_ERROR,
)
