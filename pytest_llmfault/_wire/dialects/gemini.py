"""Gemini's errors."""

from pytest_llmfault._wire.dialects.base import EDGE, ORPHAN, Dialect, Wording
from pytest_llmfault._wire.documents import Json

_GOOGLE_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    429: "RESOURCE_EXHAUSTED",
    499: "CANCELLED",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def _gemini_body(wording: Wording, request_id: str) -> Json:
    usual = "INTERNAL" if wording.status >= 500 else "INVALID_ARGUMENT"
    status = _GOOGLE_STATUSES.get(wording.status, usual)
    error = {"code": wording.status, "message": wording.message, "status": status}
    return {"error": {**error, **wording.extra}}


def _google_detail(kind: str, **fields: object) -> Json:
    return {"details": [{"@type": f"type.googleapis.com/google.rpc.{kind}", **fields}]}


def _google_quota(quota_id: str, more: str = "") -> Wording:
    return Wording(
        429,
        "You exceeded your current quota, please check your plan and billing details. "
        "Quota exceeded for model: {model}, limit: {limit}." + more,
        extra=_google_detail("QuotaFailure", violations=[{"quotaId": quota_id}]),
        wait=" Please retry in {seconds}s.",
    )


_GOOGLE_TOKENS = "GenerateContentInputTokensPerModelPerMinute"

GEMINI = Dialect(
    apis=("gemini",),
    body=_gemini_body,
    stream_error="overloaded",
    retry_after="body",
    limit_headers=None,
    wordings={
        **EDGE,
        "rate_limit": _google_quota("GenerateRequestsPerMinutePerProjectPerModel"),
        "token_rate_limit": _google_quota(_GOOGLE_TOKENS),
        "exceeds_token_limit": _google_quota(
            _GOOGLE_TOKENS, " The request's {requested} tokens must be reduced."
        ),
        "quota_exhausted": _google_quota("GenerateRequestsPerDayPerProjectPerModel"),
        "overloaded": Wording(
            503,
            "This model is currently experiencing high demand. Spikes in demand are usually "
            "temporary. Please try again later.",
        ),
        "content_filter": Wording(200, "", as_blocked_reply=True),
        "context_overflow": Wording(
            400,
            "The input token count ({requested}) exceeds the maximum number of tokens allowed "
            "({limit}).",
        ),
        "request_too_large": Wording(413, "Request payload size exceeds the limit."),
        "auth_error": Wording(
            400,
            "API key not valid. Please pass a valid API key.",
            extra=_google_detail("ErrorInfo", reason="API_KEY_INVALID", domain="googleapis.com"),
        ),
        "model_not_found": Wording(404, "models/{model} is not found for API version v1beta."),
        ORPHAN: Wording(
            400,
            "Please ensure that the number of function response parts is equal to the number of "
            "function call parts of the function call turn.",
        ),
    },
)
