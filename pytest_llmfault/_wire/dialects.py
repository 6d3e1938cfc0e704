"""How each provider words and shapes its errors. docs/providers.md says how well each is known.

A message may hold {model}, {limit}, {used}, {requested} and {ids}. A kind that a dialect does not
list gets the status and the message of its entry in the catalogue.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pytest_llmfault._model.messages import Request
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.apis.base import CREATED
from pytest_llmfault._wire.documents import Json

ORPHAN = "orphaned_tool_call"  # not a fault, but worded like one


@dataclass(frozen=True)
class Shape:
    status: int
    message: str
    type: str | None = None  # None: the dialect's usual one for the status
    code: str | None = None
    param: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)  # more fields of the error object
    content_type: str = "application/json"
    wait: str = ""  # ends the message if the client is told to {wait} some {seconds}
    bare: bool = False  # the error object has nothing beside it
    in_stream: bool = False  # a streamed request gets a 200 and an error event


@dataclass(frozen=True, kw_only=True)
class Dialect:
    apis: tuple[str, ...]
    shapes: Mapping[str, Shape]  # by "kind", or by "kind/api" where an API differs
    body: Callable[[Shape, str], Json]  # given the request's id
    model_list: Json
    id_header: str = "x-request-id"
    stream_error: str = "server_error"  # the kind that breaks off a stream
    retry_after: Literal["header", "body"] = "header"
    says_should_retry: bool = False
    limit_headers: Literal["openai", "anthropic"] | None = "openai"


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


def _anthropic_body(shape: Shape, request_id: str) -> Json:
    usual = "api_error" if shape.status >= 500 else "invalid_request_error"
    error = {"type": _ANTHROPIC_TYPES.get(shape.status, usual), "message": shape.message}
    if shape.bare:
        return {"error": error}
    return {"type": "error", "error": error, "request_id": request_id}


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


def _gemini_body(shape: Shape, request_id: str) -> Json:
    usual = "INTERNAL" if shape.status >= 500 else "INVALID_ARGUMENT"
    status = _GOOGLE_STATUSES.get(shape.status, usual)
    error = {"code": shape.status, "message": shape.message, "status": status}
    return {"error": {**error, **shape.extra}}


def _page(status: int, title: str) -> Shape:
    page = (
        f"<html>\r\n<head><title>{status} {title}</title></head>\r\n<body>\r\n"
        f"<center><h1>{status} {title}</h1></center>\r\n<hr><center>cloudflare</center>\r\n"
        "</body>\r\n</html>\r\n"
    )
    return Shape(status, page, content_type="text/html")


_EDGE = {"bad_gateway": _page(502, "Bad Gateway")}
_MODEL = "simulated-model"
_TRY_AGAIN = " Please try again in {wait}."
_CONTEXT = "This model's maximum context length is {limit} tokens. However, "

OPENAI = Dialect(
    apis=("chat", "responses", "embeddings"),
    body=_openai_body,
    model_list={
        "object": "list",
        "data": [{"id": _MODEL, "object": "model", "created": CREATED, "owned_by": "system"}],
    },
    shapes={
        **_EDGE,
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
        "gateway_timeout": _page(504, "Gateway time-out"),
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

_WOULD_EXCEED = "This request would exceed the rate limit for your organization of {limit} "

ANTHROPIC = Dialect(
    apis=("messages",),
    body=_anthropic_body,
    id_header="request-id",
    stream_error="overloaded",
    says_should_retry=True,
    limit_headers="anthropic",
    model_list={
        "data": [
            {
                "type": "model",
                "id": _MODEL,
                "display_name": "Simulated model",
                "created_at": "2026-01-01T00:00:00Z",
                "lifecycle": "active",
            }
        ],
        "has_more": False,
        "first_id": _MODEL,
        "last_id": _MODEL,
    },
    shapes={
        **_EDGE,
        "rate_limit": Shape(429, _WOULD_EXCEED + "requests per minute."),
        "token_rate_limit": Shape(429, _WOULD_EXCEED + "input tokens per minute."),
        "exceeds_token_limit": Shape(
            429,
            _WOULD_EXCEED + "input tokens per minute. Its {requested} tokens must be reduced.",
        ),
        "quota_exhausted": Shape(
            400, "Your credit balance is too low to access the Anthropic API."
        ),
        "server_error": Shape(500, "Internal server error"),
        "overloaded": Shape(529, "Overloaded"),
        "context_overflow": Shape(400, "prompt is too long: {requested} tokens > {limit} maximum"),
        "request_too_large": Shape(413, "Request exceeds the maximum size", bare=True),
        "content_filter": Shape(400, "Output blocked by content filtering policy"),
        "auth_error": Shape(401, "invalid x-api-key"),
        "model_not_found": Shape(404, "model: {model}"),
        ORPHAN: Shape(
            400, "`tool_use` ids were found without `tool_result` blocks immediately after: {ids}."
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


def _google_detail(kind: str, **fields: object) -> Json:
    return {"details": [{"@type": f"type.googleapis.com/google.rpc.{kind}", **fields}]}


def _google_quota(quota_id: str, more: str = "") -> Shape:
    return Shape(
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
    model_list={
        "models": [{"name": f"models/{_MODEL}", "supportedGenerationMethods": ["generateContent"]}],
        **OPENAI.model_list,  # for its OpenAI-compatible endpoint
    },
    shapes={
        **_EDGE,
        "rate_limit": _google_quota("GenerateRequestsPerMinutePerProjectPerModel"),
        "token_rate_limit": _google_quota(_GOOGLE_TOKENS),
        "exceeds_token_limit": _google_quota(
            _GOOGLE_TOKENS, " The request's {requested} tokens must be reduced."
        ),
        "quota_exhausted": _google_quota("GenerateRequestsPerDayPerProjectPerModel"),
        "overloaded": Shape(503, "The model is overloaded. Please try again later."),
        "context_overflow": Shape(
            400,
            "The input token count ({requested}) exceeds the maximum number of tokens allowed "
            "({limit}).",
        ),
        "request_too_large": Shape(413, "Request payload size exceeds the limit."),
        "auth_error": Shape(
            400,
            "API key not valid. Please pass a valid API key.",
            extra=_google_detail("ErrorInfo", reason="API_KEY_INVALID", domain="googleapis.com"),
        ),
        "model_not_found": Shape(404, "models/{model} is not found for API version v1beta."),
        ORPHAN: Shape(
            400,
            "Please ensure that the number of function response parts is equal to the number of "
            "function call parts of the function call turn.",
        ),
    },
)

_DIALECTS = {
    "openai": OPENAI,
    "anthropic": ANTHROPIC,
    "azure": AZURE,
    "deepseek": DEEPSEEK,
    "openrouter": OPENROUTER,
    "gemini": GEMINI,
}


def dialect_named(provider: str) -> Dialect:
    return _DIALECTS.get(provider, OPENAI)


def dialect_of(request: Request) -> Dialect:
    """The provider's own, or that of the API's owner where it only imitates the API."""
    dialect = dialect_named(request.provider)
    return dialect if request.api in dialect.apis else dialect_named(APIS[request.api].owner)
