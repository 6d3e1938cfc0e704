"""OpenAI's errors, and those of the providers that depart from them in places."""

from dataclasses import replace

from pytest_llmfault._wire.dialects.base import EDGE, ORPHAN, Dialect, Wording, page
from pytest_llmfault._wire.documents import Json

_TRY_AGAIN = " Please try again in {wait}."
_CONTEXT = "This model's maximum context length is {limit} tokens. However, "


def _openai_body(wording: Wording, request_id: str) -> Json:
    usual = "server_error" if wording.status >= 500 else "invalid_request_error"
    error = {"message": wording.message, "type": wording.type or usual, "param": wording.param}
    return {"error": {**error, "code": wording.code, **wording.extra}}


def _azure_body(wording: Wording, request_id: str) -> Json:
    if wording.bare:  # The gateway answers, and not the model behind it.
        return {"error": {"code": wording.code, "message": wording.message}}
    return _openai_body(wording, request_id)


def _openrouter_body(wording: Wording, request_id: str) -> Json:
    return {"error": {"code": wording.status, "message": wording.message, **wording.extra}}


OPENAI = Dialect(
    apis=("chat", "responses", "embeddings"),
    body=_openai_body,
    wordings={
        **EDGE,
        "rate_limit": Wording(
            429,
            "Rate limit reached for {model} on requests per min (RPM): "
            "Limit {limit}, Used {used}, Requested {requested}.",
            "requests",
            "rate_limit_exceeded",
            wait=_TRY_AGAIN,
        ),
        "token_rate_limit": Wording(
            429,
            "Rate limit reached for {model} on tokens per min (TPM): "
            "Limit {limit}, Used {used}, Requested {requested}.",
            "tokens",
            "rate_limit_exceeded",
            wait=_TRY_AGAIN,
        ),
        "exceeds_token_limit": Wording(
            429,
            "Request too large for {model} on tokens per min (TPM): Limit {limit}, Requested "
            "{requested}. The input or output tokens must be reduced in order to run successfully.",
            "tokens",
            "rate_limit_exceeded",
        ),
        "quota_exhausted": Wording(
            429,
            "You exceeded your current quota, please check your plan and billing details.",
            "insufficient_quota",
            "insufficient_quota",
        ),
        "server_error": Wording(500, "The server had an error while processing your request."),
        "gateway_timeout": page(504, "Gateway time-out"),
        "overloaded": Wording(
            503,
            "Our servers are currently overloaded. Please try again later.",
            "service_unavailable_error",
            "server_is_overloaded",
        ),
        "context_overflow": Wording(
            400,
            _CONTEXT + "your messages resulted in {requested} tokens.",
            code="context_length_exceeded",
            param="messages",
        ),
        "context_overflow/responses": Wording(
            400,
            "Your input exceeds the context window of this model.",
            code="context_length_exceeded",
            param="input",
            in_stream=True,
        ),
        "context_overflow/embeddings": Wording(400, _CONTEXT + "you requested {requested} tokens."),
        "content_filter": Wording(
            400,
            "Invalid prompt: your prompt was flagged as potentially violating our usage policy.",
            code="invalid_prompt",
        ),
        "auth_error": Wording(401, "Incorrect API key provided.", code="invalid_api_key"),
        "permission_denied": Wording(
            403,
            "Country, region, or territory not supported",
            "request_forbidden",
            "unsupported_country_region_territory",
        ),
        "bad_request": Wording(400, "Invalid value for a parameter.", code="invalid_value"),
        "model_not_found": Wording(
            404,
            "The model `{model}` does not exist or you do not have access to it.",
            code="model_not_found",
        ),
        "model_not_found/responses": Wording(
            404,
            "The requested model '{model}' does not exist.",
            code="model_not_found",
            param="model",
        ),
        ORPHAN: Wording(
            400,
            "An assistant message with 'tool_calls' must be followed by tool messages responding "
            "to each 'tool_call_id'. The following tool_call_ids did not have response messages: "
            "{ids}",
            param="messages",
        ),
        f"{ORPHAN}/responses": Wording(
            400, "No tool output found for function call {ids}.", param="input"
        ),
    },
)


def _azure_limit(what: str) -> Wording:
    message = f"Your requests to {{model}} have exceeded {what} of {{limit}} per minute."
    wait = " Please retry after {seconds} seconds."
    return Wording(429, message, code="RateLimitReached", wait=wait, bare=True)


AZURE = replace(
    OPENAI,
    body=_azure_body,
    id_header="apim-request-id",
    wordings={
        **{
            key: wording for key, wording in OPENAI.wordings.items() if "model_not_found" not in key
        },
        "rate_limit": _azure_limit("rate limit"),
        "token_rate_limit": _azure_limit("token rate limit"),
        "content_filter": Wording(
            400,
            "The response was filtered due to the prompt triggering Azure OpenAI's content "
            "management policy.",
            code="content_filter",
            param="prompt",
            extra={
                "type": None,
                "status": 400,
                "innererror": {
                    "code": "ResponsibleAIPolicyViolation",
                    "content_filter_result": {"violence": {"filtered": True, "severity": "high"}},
                },
            },
        ),
        "auth_error": Wording(
            401, "Access denied due to invalid subscription key.", code="401", bare=True
        ),
        "model_not_found": Wording(
            404,
            "The API deployment for this resource does not exist.",
            code="DeploymentNotFound",
            bare=True,
        ),
    },
)

_INVALID = "invalid_request_error"


def _deepseek_body(wording: Wording, request_id: str) -> Json:
    is_uncoded = wording.status == 400 and wording.code is None
    return _openai_body(replace(wording, code=_INVALID) if is_uncoded else wording, request_id)


DEEPSEEK = replace(
    OPENAI,
    body=_deepseek_body,
    wordings={
        **OPENAI.wordings,
        "quota_exhausted": Wording(402, "Insufficient Balance", "unknown_error", _INVALID),
        ORPHAN: Wording(
            400,
            "An assistant message with 'tool_calls' must be followed by tool messages responding "
            "to each 'tool_call_id'. (insufficient tool messages following tool_calls message)",
        ),
        "auth_error": Wording(401, "Authentication Fails", "authentication_error", _INVALID),
        "context_overflow": Wording(
            400,
            _CONTEXT + "you requested {requested} tokens.",
            code=_INVALID,
            content_type="application/octet-stream",
        ),
    },
)


def _upstream(status: int, raw: str) -> Wording:
    metadata = {"raw": raw, "provider_name": "Simulated"}
    return Wording(status, "Provider returned error", extra={"metadata": metadata})


OPENROUTER = replace(
    OPENAI,
    body=_openrouter_body,
    event_shapes={"chat": "in_chunk"},
    wordings={
        **{key: wording for key, wording in OPENAI.wordings.items() if "/" not in key},
        "rate_limit": _upstream(429, "The model is temporarily rate-limited upstream."),
        "server_error": _upstream(500, "Internal server error"),
        "unavailable": Wording(503, "No provider is available for {model}."),
        "quota_exhausted": Wording(402, "Insufficient credits."),
        "content_filter": Wording(403, "{model} requires moderation. Your input was flagged."),
        "context_overflow": Wording(
            400,
            "This endpoint's maximum context length is {limit} tokens. "
            "However, you requested about {requested} tokens.",
        ),
    },
)

GROQ = replace(
    OPENAI,
    wordings={
        **OPENAI.wordings,
        "exceeds_token_limit": Wording(
            413,
            "Request too large for model `{model}` on tokens per minute (TPM): Limit {limit}, "
            "Requested {requested}, please reduce your message size and try again.",
            "tokens",
            "rate_limit_exceeded",
        ),
    },
)


def _xai_body(wording: Wording, request_id: str) -> Json:
    if wording.bare:
        return {"code": wording.code, "error": wording.message}
    return _openai_body(wording, request_id)


XAI = replace(
    OPENAI,
    body=_xai_body,
    wordings={
        **OPENAI.wordings,
        "auth_error": Wording(
            400, "Incorrect API key provided.", code="invalid-argument", bare=True
        ),
    },
)


def _mistral_body(wording: Wording, request_id: str) -> Json:
    if wording.bare:  # The gateway answers.
        return {"detail": wording.message}
    error: Json = _openai_body(wording, request_id)["error"]
    return {"object": "error", **error}


MISTRAL = replace(
    OPENAI,
    body=_mistral_body,
    wordings={
        **OPENAI.wordings,
        "auth_error": Wording(401, "Invalid API Key", bare=True),
        "model_not_found": Wording(400, "Invalid model: {model}", "invalid_model", "1500"),
        ORPHAN: Wording(400, "Not the same number of function calls and responses"),
    },
)
