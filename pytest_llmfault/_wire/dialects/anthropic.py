"""Anthropic's errors."""

from pytest_llmfault._wire.dialects.base import EDGE, ORPHAN, Dialect, Wording
from pytest_llmfault._wire.documents import Json

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def _anthropic_body(wording: Wording, request_id: str) -> Json:
    usual = "api_error" if wording.status >= 500 else "invalid_request_error"
    error = {"type": _ANTHROPIC_TYPES.get(wording.status, usual), "message": wording.message}
    if wording.bare:
        return {"error": error}
    return {"type": "error", "error": error, "request_id": request_id}


_WOULD_EXCEED = "This request would exceed the rate limit for your organization of {limit} "

ANTHROPIC = Dialect(
    apis=("messages",),
    body=_anthropic_body,
    id_header="request-id",
    stream_error="overloaded",
    says_should_retry=True,
    limit_headers="anthropic",
    wordings={
        **EDGE,
        "rate_limit": Wording(429, _WOULD_EXCEED + "requests per minute."),
        "token_rate_limit": Wording(429, _WOULD_EXCEED + "input tokens per minute."),
        "exceeds_token_limit": Wording(
            429,
            _WOULD_EXCEED + "input tokens per minute. Its {requested} tokens must be reduced.",
        ),
        "quota_exhausted": Wording(
            400, "Your credit balance is too low to access the Anthropic API."
        ),
        "server_error": Wording(500, "Internal server error"),
        "overloaded": Wording(529, "Overloaded"),
        "context_overflow": Wording(
            400, "prompt is too long: {requested} tokens > {limit} maximum"
        ),
        "request_too_large": Wording(413, "Request exceeds the maximum size", bare=True),
        "content_filter": Wording(400, "Output blocked by content filtering policy"),
        "auth_error": Wording(401, "invalid x-api-key"),
        "model_not_found": Wording(404, "model: {model}"),
        ORPHAN: Wording(
            400, "`tool_use` ids were found without `tool_result` blocks immediately after: {ids}."
        ),
    },
)
