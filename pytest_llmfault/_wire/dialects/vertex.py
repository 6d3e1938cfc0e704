"""Vertex's errors. Its gateway answers in Google's form, and Claude behind it in Anthropic's."""

from dataclasses import replace

from pytest_llmfault._wire.dialects.anthropic import ANTHROPIC
from pytest_llmfault._wire.dialects.base import Wording
from pytest_llmfault._wire.dialects.gemini import GEMINI
from pytest_llmfault._wire.documents import Json


def _gateway(status: int, message: str) -> Wording:
    return Wording(status, message, bare=True)


_TOKENS = _gateway(
    429,
    "Quota exceeded for aiplatform.googleapis.com/input_tokens_per_minute_per_base_model with "
    "base model: {model}.",
)
_GATEWAY = {
    "rate_limit": _gateway(429, "Resource exhausted. Please try again later."),
    "token_rate_limit": _TOKENS,
    "exceeds_token_limit": _TOKENS,
    "quota_exhausted": _gateway(403, "This API method requires billing to be enabled."),
    "unavailable": _gateway(503, "The service is currently unavailable."),
    "auth_error": _gateway(401, "Request had invalid authentication credentials."),
    "permission_denied": _gateway(403, "Permission 'aiplatform.endpoints.predict' denied."),
    "model_not_found": _gateway(
        404, "Publisher Model `{model}` was not found or your project does not have access to it."
    ),
}

VERTEX = replace(GEMINI, retry_after=None, wordings={**GEMINI.wordings, **_GATEWAY})


def _claude_body(wording: Wording, request_id: str) -> Json:
    return (GEMINI if wording.bare else ANTHROPIC).body(wording, request_id)


VERTEX_CLAUDE = replace(
    ANTHROPIC,
    body=_claude_body,
    retry_after=None,
    says_should_retry=False,
    limit_headers=None,
    wordings={**ANTHROPIC.wordings, **_GATEWAY},
)
