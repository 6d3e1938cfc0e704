"""Bedrock's errors. The body has only a message, and a header names the exception."""

from pytest_llmfault._wire.dialects.anthropic import ANTHROPIC
from pytest_llmfault._wire.dialects.base import EDGE, ORPHAN, Dialect, Wording

_FROM_THE_MODEL = "The model returned the following errors: "
_NAMES = {
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "ModelTimeoutException",
    424: "ModelErrorException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}


def _headers(wording: Wording) -> dict[str, str]:
    usual = "InternalServerException" if wording.status >= 500 else "ValidationException"
    name = wording.type or _NAMES.get(wording.status, usual)
    return {"x-amzn-errortype": f"{name}:http://internal.amazon.com/coral/com.amazon.bedrock/"}


def _throttled(what: str) -> Wording:
    return Wording(429, f"Too many {what}, please wait before trying again.")


BEDROCK = Dialect(
    apis=("converse", "invoke"),
    body=lambda wording, request_id: {"message": wording.message},
    headers=_headers,
    id_header="x-amzn-requestid",
    stream_error="overloaded",
    retry_after=None,
    limit_headers=None,
    wordings={
        **EDGE,
        "rate_limit": _throttled("requests"),
        "token_rate_limit": _throttled("tokens"),
        "exceeds_token_limit": _throttled("tokens"),
        "quota_exhausted": _throttled("tokens per day"),
        "gateway_timeout": Wording(408, "Model has timed out in processing the request."),
        "overloaded": Wording(503, "Bedrock is unable to process your request."),
        "context_overflow": Wording(
            400, _FROM_THE_MODEL + "Input is too long for requested model."
        ),
        "content_filter": Wording(
            400, _FROM_THE_MODEL + "Output blocked by content filtering policy"
        ),
        "auth_error": Wording(
            403,
            "The security token included in the request is invalid.",
            "UnrecognizedClientException",
        ),
        "model_not_found": Wording(400, "The provided model identifier is invalid."),
        ORPHAN: Wording(400, "Expected toolResult blocks at messages for the following Ids: {ids}"),
        f"{ORPHAN}/invoke": ANTHROPIC.wordings[ORPHAN],
    },
)
