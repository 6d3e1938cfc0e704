"""OpenAI's errors, and those of the providers that depart from them in places."""

from dataclasses import replace

from pytest_llmfault._wire.apis.base import CREATED
from pytest_llmfault._wire.dialects.base import EDGE, MODEL, ORPHAN, Dialect, Shape, page
from pytest_llmfault._wire.documents import Json

_TRY_AGAIN = " Please try again in {wait}."
_CONTEXT = "This model's maximum context length is {limit} tokens. However, "


def _openai_body(shape: Shape, request_id: str) -> Json:
    usual = "server_error" if shape.status >= 500 else "invalid_request_error"
    error = {"message": shape.message, "type": shape.type or usual, "param": shape.param}
    return {"error": {**error, "code": shape.code, **shape.extra}}


def _azure_body(shape: Shape, request_id: str) -> Json:
    if shape.bare:  # from the gateway, and not from the model behind it
        return {"error": {"code": shape.code, "message": shape.message}}
    return _openai_body(shape, request_id)


def _openrouter_body(shape: Shape, request_id: str) -> Json:
    return {"error": {"code": shape.status, "message": shape.message, **shape.extra}}


OPENAI = Dialect(
    apis=("chat", "responses", "embeddings"),
    body=_openai_body,
    model_list={
        "object": "list",
        "data": [{"id": MODEL, "object": "model", "created": CREATED, "owned_by": "system"}],
    },
    shapes={
        **EDGE,
        "rate_limit": Shape(
            429,
            "Rate limit reached for {model} on requests per min (RPM): "
            "Limit {limit}, Used {used}, Requested {requested}.",
            "requests",
            "rate_limit_exceeded",
            wait=_TRY_AGAIN,
        ),
        "token_rate_limit": Shape(
            429,
            "Rate limit reached for {model} on tokens per min (TPM): "
            "Limit {limit}, Used {used}, Requested {requested}.",
            "tokens",
            "rate_limit_exceeded",
            wait=_TRY_AGAIN,
        ),
        "exceeds_token_limit": Shape(
            429,
            "Request too large for {model} on tokens per min (TPM): Limit {limit}, Requested "
            "{requested}. The input or output tokens must be reduced in order to run successfully.",
            "tokens",
            "rate_limit_exceeded",
        ),
        "quota_exhausted": Shape(
            429,
            "You exceeded your current quota, please check your plan and billing details.",
            "insufficient_quota",
            "insufficient_quota",
        ),
        "server_error": Shape(500, "The server had an error while processing your request."),
        "gateway_timeout": page(504, "Gateway time-out"),
        "overloaded": Shape(
            503,
            "Our servers are currently overloaded. Please try again later.",
            "service_unavailable_error",
            "server_is_overloaded",
        ),
        "context_overflow": Shape(
            400,
            _CONTEXT + "your messages resulted in {requested} tokens.",
            code="context_length_exceeded",
            param="messages",
        ),
        "context_overflow/responses": Shape(
            400,
            "Your input exceeds the context window of this model.",
            code="context_length_exceeded",
            param="input",
            in_stream=True,
        ),
        "context_overflow/embeddings": Shape(400, _CONTEXT + "you requested {requested} tokens."),
        "content_filter": Shape(
            400,
            "Invalid prompt: your prompt was flagged as potentially violating our usage policy.",
            code="invalid_prompt",
        ),
        "auth_error": Shape(401, "Incorrect API key provided.", code="invalid_api_key"),
        "permission_denied": Shape(
            403,
            "Country, region, or territory not supported",
            "request_forbidden",
            "unsupported_country_region_territory",
        ),
        "bad_request": Shape(400, "Invalid value for a parameter.", code="invalid_value"),
        "model_not_found": Shape(
            404,
            "The model `{model}` does not exist or you do not have access to it.",
            code="model_not_found",
        ),
        "model_not_found/responses": Shape(
            404,
            "The requested model '{model}' does not exist.",
            code="model_not_found",
            param="model",
        ),
        ORPHAN: Shape(
            400,
            "An assistant message with 'tool_calls' must be followed by tool messages responding "
            "to each 'tool_call_id'. The following tool_call_ids did not have response messages: "
            "{ids}",
            param="messages",
        ),
        f"{ORPHAN}/responses": Shape(
            400, "No tool output found for function call {ids}.", param="input"
        ),
    },
)


def _azure_limit(what: str) -> Shape:
    message = f"Your requests to {{model}} have exceeded {what} of {{limit}} per minute."
    wait = " Please retry after {seconds} seconds."
    return Shape(429, message, code="RateLimitReached", wait=wait, bare=True)


AZURE = replace(
    OPENAI,
    body=_azure_body,
    id_header="apim-request-id",
    shapes={
        **{key: shape for key, shape in OPENAI.shapes.items() if "model_not_found" not in key},
        "rate_limit": _azure_limit("rate limit"),
        "token_rate_limit": _azure_limit("token rate limit"),
        "content_filter": Shape(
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
        "auth_error": Shape(
            401, "Access denied due to invalid subscription key.", code="401", bare=True
        ),
        "model_not_found": Shape(
            404,
            "The API deployment for this resource does not exist.",
            code="DeploymentNotFound",
            bare=True,
        ),
    },
)

_INVALID = "invalid_request_error"

DEEPSEEK = replace(
    OPENAI,
    shapes={
        **OPENAI.shapes,
        "quota_exhausted": Shape(402, "Insufficient Balance", "unknown_error", _INVALID),
        "auth_error": Shape(401, "Authentication Fails", "authentication_error", _INVALID),
        "context_overflow": Shape(
            400,
            _CONTEXT + "you requested {requested} tokens.",
            code=_INVALID,
            content_type="application/octet-stream",
        ),
    },
)


def _upstream(status: int, raw: str) -> Shape:
    metadata = {"raw": raw, "provider_name": "Simulated"}
    return Shape(status, "Provider returned error", extra={"metadata": metadata})


OPENROUTER = replace(
    OPENAI,
    body=_openrouter_body,
    event_shapes={"chat": "in_chunk"},
    shapes={
        **{key: shape for key, shape in OPENAI.shapes.items() if "/" not in key},
        "rate_limit": _upstream(429, "The model is temporarily rate-limited upstream."),
        "server_error": _upstream(500, "Internal server error"),
        "unavailable": Shape(503, "No provider is available for {model}."),
        "quota_exhausted": Shape(402, "Insufficient credits."),
        "content_filter": Shape(403, "{model} requires moderation. Your input was flagged."),
        "context_overflow": Shape(
            400,
            "This endpoint's maximum context length is {limit} tokens. "
            "However, you requested about {requested} tokens.",
        ),
    },
)
