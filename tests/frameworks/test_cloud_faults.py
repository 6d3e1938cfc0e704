"""What the clients of Bedrock, Vertex, Ollama and Cohere make of every fault.

An outcome is one for plain and streamed requests, or a pair. None: the fault does not apply.
"""

import pytest

from pytest_llmfault import HarnessError, faults
from pytest_llmfault._model.catalogue import KINDS, plain_faults
from tests.frameworks import clients
from tests.frameworks.clients import outcome

NOT_JSON, NOTHING, PART = "JSONDecodeError", "no text, None", "part, None"
THROTTLES = "rate_limit token_rate_limit exceeds_token_limit"


def table(*bases, **changes):
    """Each argument maps some kinds, named in one string, to their outcome."""
    return {
        kind: seen
        for base in (*bases, changes)
        for kinds, seen in base.items()
        for kind in kinds.split()
    }


def endings(stop, length):
    return {
        "ok invalid_json model_drift": f"whole, {stop}",
        "empty_reply": f"no text, {stop}",
        "max_tokens": f"part, {length}",
    }


def statuses(name, **others):
    usual = {
        THROTTLES: 429,
        "server_error": 500,
        "bad_gateway": 502,
        "unavailable overloaded": 503,
        "gateway_timeout": 504,
        "context_overflow content_filter bad_request": 400,
        "request_too_large": 413,
        "auth_error": 401,
        "permission_denied": 403,
        "quota_exhausted": 402,
        "model_not_found": 404,
    }
    return {kind: f"{name(status)} {status}" for kind, status in table(usual, others).items()}


HTTPX = {
    "connect_error": "ConnectError",
    "connection_reset": "ReadError",
    "connect_timeout": "ConnectTimeout",
    "hang stream_stall": "ReadTimeout",
    "stream_cut": "RemoteProtocolError",
}
JSON_BODY = {"stream_truncated": (NOT_JSON, PART), "trickle": (NOT_JSON, NOTHING)}
BAD_BYTES = "stream_corrupt malformed_body html_body"
BOTOCORE = {
    f"{THROTTLES} quota_exhausted": "ThrottlingException",
    "server_error": "InternalServerException",
    "bad_gateway": "ClientError 502",
    "unavailable overloaded": "ServiceUnavailableException",
    "gateway_timeout": "ModelTimeoutException",
    "context_overflow request_too_large content_filter": "ValidationException",
    "bad_request model_not_found": "ValidationException",
    "auth_error": "ClientError UnrecognizedClientException",
    "permission_denied": "AccessDeniedException",
    "connect_error": "EndpointConnectionError",
    "connection_reset": "ConnectionClosedError",
    "connect_timeout": "ConnectTimeoutError",
    "hang stream_stall": "ReadTimeoutError",
    "stream_error": ("InternalServerException", "EventStreamError serviceUnavailableException"),
    "error_body": (NOTHING, "ChecksumMismatch"),
}
CLAUDE = table(
    endings("end_turn", "max_tokens"), JSON_BODY, {"filtered_reply refusal": "no text, refusal"}
)
ANTHROPIC = {
    "connect_error connection_reset stream_cut": "APIConnectionError",
    "connect_timeout hang stream_stall": "APITimeoutError",
}
ANTHROPIC_CLASSES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    408: "RequestTimeoutError",
    413: "ContentTooLargeError",
    429: "RateLimitError",
    503: "ServiceUnavailableError",
    504: "GatewayTimeoutError",
    529: "OverloadedError",
}
COHERE_CLASSES = {
    400: "BadRequestError",
    401: "UnauthorizedError",
    403: "ForbiddenError",
    404: "NotFoundError",
    429: "TooManyRequestsError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
    504: "GatewayTimeoutError",
}
UNFLAGGED = {"filtered_reply refusal": None}
NO_TEXT = {"filtered_reply refusal max_tokens invalid_json": None}
OLLAMA = table(
    HTTPX,
    statuses(lambda status: "ResponseError"),
    endings("stop", "length"),
    UNFLAGGED,
    {f"{BAD_BYTES} trickle": NOT_JSON},
    connect_error=("ConnectionError", "ConnectError"),
    stream_error=("ResponseError 500", "ResponseError -1"),
    stream_truncated=(NOT_JSON, PART),
    error_body=("ValidationError", "ResponseError -1"),
)
COHERE = table(
    HTTPX,
    statuses(lambda status: COHERE_CLASSES.get(status, "ApiError")),
    endings("COMPLETE", "MAX_TOKENS"),
    UNFLAGGED,
    {
        "stream_truncated stream_corrupt": ("ApiError 200", PART),
        "trickle malformed_body html_body": ("ApiError 200", NOTHING),
    },
    stream_error=("InternalServerError 500", "part, ERROR"),
    model_drift=None,
)


def anthropic_class(status):
    return ANTHROPIC_CLASSES.get(status, "InternalServerError")


def vectors(unit):
    return NO_TEXT | {"ok": f"no text, 2 {unit}", "empty_reply": f"no text, 0 {unit}"}


EXPECTED = {
    clients.converse: table(
        BOTOCORE,
        endings("end_turn", "max_tokens"),
        {BAD_BYTES: (NOTHING, "ChecksumMismatch")},
        stream_cut=("ConnectionClosedError", "ProtocolError"),
        stream_truncated=(NOTHING, PART),
        trickle=NOTHING,
        filtered_reply="no text, content_filtered",
        refusal="other, guardrail_intervened",
        model_drift=None,
    ),
    clients.invoke: table(
        BOTOCORE,
        CLAUDE,
        {BAD_BYTES: (NOT_JSON, "ChecksumMismatch")},
        stream_cut=("ResponseStreamingError", "ProtocolError"),
    ),
    clients.anthropic_bedrock: table(
        ANTHROPIC,
        CLAUDE,
        statuses(
            anthropic_class,
            gateway_timeout=408,
            auth_error=403,
            quota_exhausted=429,
            model_not_found=400,
        ),
        {
            BAD_BYTES: (NOT_JSON, "ChecksumMismatch"),
            "html_body error_body": (NOTHING, "ChecksumMismatch"),
        },
        stream_error=("InternalServerError 500", "APIStatusError 200"),
    ),
    clients.anthropic_vertex: table(
        ANTHROPIC,
        CLAUDE,
        statuses(anthropic_class, overloaded=529, quota_exhausted=403),
        {BAD_BYTES: NOT_JSON, "html_body error_body": NOTHING},
        stream_error=("InternalServerError 500", "APIStatusError 200"),
    ),
    clients.gemini_vertex: table(
        HTTPX,
        JSON_BODY,
        endings("STOP", "MAX_TOKENS"),
        statuses(
            lambda status: "ClientError" if status < 500 else "ServerError", quota_exhausted=403
        ),
        {BAD_BYTES: (NOT_JSON, "UnknownApiResponseError"), "content_filter refusal": NOTHING},
        stream_error=("ServerError 500", "ServerError 503"),
        error_body=(NOTHING, "ServerError 503"),
        filtered_reply="no text, SAFETY",
    ),
    clients.ollama_chat: OLLAMA,
    clients.ollama_generate: table(OLLAMA, error_body=(NOTHING, "ResponseError -1")),
    clients.ollama_embed: table(OLLAMA, vectors("vectors"), model_drift="no text, 2 vectors"),
    clients.cohere_chat: table(
        COHERE, html_body=("ApiError 200", "SSEError"), error_body=("TypeError", "SSEError")
    ),
    clients.cohere_chat_v1: table(COHERE, error_body=(NOTHING, "AttributeError")),
    clients.cohere_embed: table(COHERE, vectors("vectors"), error_body="no text, 0 vectors"),
    clients.cohere_rerank: table(COHERE, vectors("ranks"), error_body="no text, 0 ranks"),
}
# test_cloud_clients.py has the faults that need tools or a schema.
FAULTS = [
    f.kind for f in plain_faults() if f.kind != "crash" and not getattr(f.effect, "needs", None)
]
each_way = pytest.mark.parametrize(
    ("client", "stream"),
    [
        pytest.param(client, stream, id=f"{client.__name__}-{'stream' if stream else 'plain'}")
        for client in EXPECTED
        for stream in (False, True)
        if client in clients.TEXT or not stream
    ],
)


def expected(client, stream, kinds):
    found = {kind: EXPECTED[client][kind] for kind in kinds}
    return {kind: seen[stream] if isinstance(seen, tuple) else seen for kind, seen in found.items()}


def met(llmfault, fault, *call):
    llmfault.inject(fault)
    try:
        return outcome(llmfault.run(*call))
    except HarnessError as error:
        if "cannot apply" not in str(error):
            raise
        llmfault.heal()
        return None


@each_way
def test_in_process(llmfault, client, stream):
    seen = {kind: met(llmfault, kind, client, None, stream, 30) for kind in FAULTS}
    assert seen == expected(client, stream, FAULTS)


@each_way
def test_through_the_server(llmfault, client, stream):
    # A socket can only reset or stay silent where a connection would have been turned down.
    kinds = [kind for kind in FAULTS if kind not in ("connect_error", "connect_timeout")]
    kinds = [kind for kind, seen in expected(client, stream, kinds).items() if seen]
    seen = {}
    with llmfault.serve() as server:
        for kind in kinds:
            fault = faults.trickle(0.02) if kind == "trickle" else KINDS[kind]()
            timeout = 0.3 if kind in ("hang", "stream_stall") else 60
            seen[kind] = met(llmfault, fault, client, server.url, stream, timeout)
    assert seen == expected(client, stream, kinds)
