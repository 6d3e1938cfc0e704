"""Classifies an error that we did not inject as one of the kinds of fault."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

from pytest_llmfault import faults
from pytest_llmfault._model.catalogue import KINDS, plain_faults
from pytest_llmfault._model.faults import ErrorStatus, Fault

_REJECTED = (400, 413, 422)
# The first row that matches wins. A status alone says too little: a 429 may be permanent, and a 400
# may mean that the account has no credit.
_PHRASES = [
    (kind, statuses, re.compile(pattern, re.IGNORECASE))
    for kind, statuses, pattern in (
        ("exceeds_token_limit", (413, 429), r"request too large for|must be reduced"),
        (
            "quota_exhausted",
            (400, 403, 429),
            r"insufficient_quota|credit.balance|spend_limit|usage.limit|billing_not_active"
            r"|quotaId\W+\w*PerDay|too many tokens per day|requires billing",
        ),
        # Gemini uses the same words for a limit per minute as OpenAI does for an account with no
        # credit.
        ("quota_exhausted", (429,), r"(?s)\A(?!.*RESOURCE_EXHAUSTED).*exceeded your current quota"),
        (
            "token_rate_limit",
            (429,),
            r"tokens.?per.?min|token rate limit|tokens\w*PerMinute|too many tokens",
        ),
        (
            "context_overflow",
            _REJECTED,
            r"context_length_exceeded|maximum context length|exceeds the maximum number of tokens"
            r"|exceeds? (the )?context (window|limit|length)|(prompt|input) (is )?too long"
            r"|too_many_(prompt_)?tokens|too many tokens:|input tokens exceeded",
        ),
        ("request_too_large", (400,), r"max_tokens_per_request|payload size exceeds"),
        (
            "content_filter",
            (400, 403),
            r"content.filter|content.policy|content management policy|was flagged",
        ),
        ("auth_error", (400,), r"api key not valid|api_key_invalid|incorrect api key"),
        ("auth_error", (403,), r"security token included in the request is invalid"),
        (
            "model_not_found",
            (400,),
            r"model_not_found|model not exist|(not a |in)valid model|model identifier is invalid",
        ),
        ("model_not_found", (404,), r"model|deployment"),
        ("gateway_timeout", (408,), r"model has timed out"),
        ("overloaded", (500, 503), r"overloaded|high demand|server busy|bedrock is unable"),
    )
]
_STATUSES = {
    400: "bad_request",
    401: "auth_error",
    402: "quota_exhausted",
    403: "permission_denied",
    413: "request_too_large",
    429: "rate_limit",
    500: "server_error",
    502: "bad_gateway",
    503: "unavailable",
    504: "gateway_timeout",
    529: "overloaded",
}
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"([\d.]+)s"')
_SEARCHED_CHARACTERS = 8192


def classify(status: int, headers: Mapping[str, str], body: bytes) -> Fault:
    """`headers` has its names in lower case."""
    text = body[:_SEARCHED_CHARACTERS].decode(errors="replace")
    retry_after = retry_after_in(headers, text)
    if kind := _in_our_words(status, text) or _by_phrase(status, text) or _STATUSES.get(status):
        return KINDS[kind](retry_after=retry_after)
    return faults.http(min(max(status, 200), 599), retry_after=retry_after)


def lasting_fault(error: object) -> Fault | None:
    """The fault of an error inside a 200, if sending the request again cannot succeed."""
    text = str(error)[:_SEARCHED_CHARACTERS]
    kind = _by_phrase(400, text) or _by_phrase(429, text)
    fault = KINDS[kind]() if kind else None
    return fault if fault and fault.resend == "wrong" else None


def _in_our_words(status: int, text: str) -> str | None:
    for fault in plain_faults():
        error = fault.effect
        if isinstance(error, ErrorStatus) and error.status == status and error.message in text:
            return fault.kind
    return None


def _by_phrase(status: int, text: str) -> str | None:
    fitting = (kind for kind, codes, phrase in _PHRASES if status in codes and phrase.search(text))
    return next(fitting, None)


def retry_after_in(headers: Mapping[str, str], text: str) -> float | None:
    """Reads the headers in the SDKs' order, so that their waits are never judged too short."""
    if (milliseconds := _number(headers.get("retry-after-ms", ""))) is not None:
        return _tidy(milliseconds / 1000)
    if (given := headers.get("retry-after")) is not None:
        seconds = _number(given)
        return _tidy(_seconds_until(given) if seconds is None else seconds)
    delay = _RETRY_DELAY.search(text)
    return _tidy(_number(delay[1])) if delay else None


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _seconds_until(date: str) -> float | None:
    # A client counts from the current time. A recording's date is long past, so it means no wait.
    try:
        return parsedate_to_datetime(date).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None


def _tidy(seconds: float | None) -> float | None:
    if seconds is None or not 0 <= seconds < math.inf:
        return None
    return int(seconds) if seconds % 1 == 0 else seconds
