"""Each provider's errors, and their way back to a fault."""

import json
import re
from datetime import UTC, datetime

import pytest
import time_machine

from pytest_llmfault import _wire, faults
from pytest_llmfault._model.catalogue import KINDS, plain_faults
from pytest_llmfault._model.faults import ErrorStatus, Fault
from tests.wire.support import PLACES, STAMP, body_of, dumped, events_of, readopted, request_for

AZURE, DEEPSEEK, OPENROUTER = "a.openai.azure.com", "api.deepseek.com", "openrouter.ai"
GEMINI = PLACES["gemini"][0]
DIALECTS = [
    *[(api, None) for api in PLACES],
    *[("chat", host) for host in (AZURE, DEEPSEEK, OPENROUTER, "api.groq.com")],
    ("responses", AZURE),
    ("messages", DEEPSEEK),
]
ERRORS = [fault.kind for fault in plain_faults() if isinstance(fault.effect, ErrorStatus)]
each_dialect = pytest.mark.parametrize(("api", "host"), DIALECTS)


def fail(api, host, fault, **options):
    return _wire.apply(request_for(api, host=host, **options), fault, None, STAMP)


@each_dialect
@pytest.mark.parametrize("retry_after", [None, 0, 0.125, 30, 86400])
def test_every_error_is_classified_as_what_it_was(api, host, retry_after):
    # Gemini blocks a prompt with a 200, which reads as a refusal.
    kinds = [kind for kind in ERRORS if (api, kind) != ("gemini", "content_filter")]
    injected = [KINDS[kind](retry_after=retry_after) for kind in kinds]
    for stream in (False, True):
        request = request_for(api, host=host, stream=stream)
        responses = [_wire.apply(request, fault, None, STAMP) for fault in injected]
        assert [readopted(request, response).fault for response in responses] == injected


@each_dialect
def test_a_new_kind_needs_no_edit_here(api, host, monkeypatch):
    def teapot(*, retry_after=None):
        return Fault("teapot", "permanent", "wrong", ErrorStatus(418, "A {teapot}", retry_after))

    monkeypatch.setitem(KINDS, "teapot", teapot)
    response = fail(api, host, teapot())
    assert response.status == 418
    assert json.loads(body_of(response))["error"]["message"] == "A {teapot}"
    assert readopted(request_for(api, host=host), response).fault.kind == "teapot"


@each_dialect
def test_no_wait_is_named_unless_asked_for(api, host):
    for kind in ERRORS:
        response = fail(api, host, KINDS[kind]())
        sent = repr(response.headers).encode() + body_of(response)
        assert not re.search(rb"(?i)retry-after|retryDelay|(again|retry) (in|after) \d", sent)


@pytest.mark.parametrize(
    ("api", "host", "kind", "status", "fields"),
    [
        ("chat", AZURE, "rate_limit", 429, {"code": "RateLimitReached"}),
        ("chat", AZURE, "auth_error", 401, {"code": "401"}),
        ("chat", AZURE, "content_filter", 400, {"code": "content_filter", "type": None}),
        ("responses", AZURE, "model_not_found", 404, {"code": "DeploymentNotFound"}),
        ("chat", DEEPSEEK, "quota_exhausted", 402, {"message": "Insufficient Balance"}),
        ("chat", DEEPSEEK, "auth_error", 401, {"type": "authentication_error"}),
        ("chat", OPENROUTER, "quota_exhausted", 402, {"code": 402}),
        ("chat", OPENROUTER, "content_filter", 403, {"code": 403}),
        ("chat", "api.groq.com", "auth_error", 401, {"code": "invalid_api_key"}),
        ("chat", GEMINI, "auth_error", 401, {"code": "invalid_api_key"}),
        ("messages", DEEPSEEK, "overloaded", 529, {"type": "overloaded_error"}),
        ("embeddings", None, "context_overflow", 400, {"code": None}),
        ("gemini", None, "auth_error", 400, {"status": "INVALID_ARGUMENT"}),
        ("gemini", None, "rate_limit", 429, {"status": "RESOURCE_EXHAUSTED"}),
    ],
)
def test_each_provider_fails_in_its_own_way(api, host, kind, status, fields):
    response = fail(api, host, KINDS[kind]())
    assert response.status == status
    assert json.loads(body_of(response))["error"].items() >= fields.items()


def test_a_fractional_wait_keeps_retry_after_whole():
    response = fail("chat", None, faults.rate_limit(retry_after=90.5))
    assert {("retry-after", "91"), ("retry-after-ms", "90500")} <= set(response.headers)
    assert b"Please try again in 1m30.5s." in body_of(response)


def test_gemini_names_the_wait_in_the_body_only():
    response = fail("gemini", None, faults.rate_limit(retry_after=48))
    assert json.loads(body_of(response))["error"]["details"][-1]["retryDelay"] == "48s"
    assert "retry-after" not in dict(response.headers)


def test_openrouter_puts_a_streams_error_in_a_chunk():
    response = fail("chat", OPENROUTER, faults.stream_error(), stream=True)
    last = events_of(response)[-1]
    assert (last["object"], last["error"]["code"]) == ("chat.completion.chunk", 500)
    assert body_of(response).endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("body", "content_type", "sent"),
    [
        ({"detail": "no"}, "application/json", b'{"detail":"no"}'),
        ("upstream {error}", "text/plain", b"upstream {error}"),
        (b"<h1>No</h1>", "text/html", b"<h1>No</h1>"),
        ("", "text/plain", b""),
    ],
)
def test_a_given_body_is_sent_as_it_is(body, content_type, sent):
    response = fail("chat", None, faults.http(503, body=body, headers={"X-Request-ID": "mine"}))
    assert body_of(response) == sent
    assert sorted(response.headers) == [("content-type", content_type), ("x-request-id", "mine")]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "1", "retry-after-ms": "0"}, 0),
        ({"Retry-After": "Tue, 01 Jan 2030 00:00:20 GMT"}, 20),
        ({"Retry-After": "Mon, 01 Jan 2024 00:00:20 GMT"}, None),
        *[({"Retry-After": junk}, None) for junk in ("soon", "-1", "nan", "inf", "")],
    ],
)
def test_a_recorded_retry_after(headers, seconds):
    with time_machine.travel(datetime(2030, 1, 1, tzinfo=UTC), tick=False):
        response = _wire.adopt(request_for("chat"), 429, list(headers.items()), b"")
    assert response.fault == faults.rate_limit(retry_after=seconds)


@pytest.mark.parametrize(
    ("status", "error", "fault"),
    [
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, "quota_exhausted()"),
        (429, {"code": "credit_balance_exhausted"}, "quota_exhausted()"),
        (429, {"message": "You exceeded your current quota"}, "quota_exhausted()"),
        (429, {"code": "slow_down"}, "rate_limit()"),
        (400, {"code": "max_tokens_per_request"}, "request_too_large()"),
        (400, {"message": "Unsupported parameter: 'max_tokens'"}, "bad_request()"),
        (404, {"message": "Unknown URL"}, "http(404)"),
        (524, {}, "http(524)"),
    ],
)
def test_errors_that_we_do_not_send_ourselves(status, error, fault):
    response = _wire.adopt(request_for("chat"), status, [], dumped({"error": error}))
    assert repr(response.fault) == f"faults.{fault}"


@each_dialect
@pytest.mark.parametrize("kind", ["rate_limit", "token_rate_limit", "exceeds_token_limit"])
def test_an_earned_error_is_the_fault_that_it_says(api, host, kind):
    request = request_for(api, host=host)
    response = _wire.over_limit(request, kind, limit=977, used=970, requested=12, retry_after=2.5)
    assert response.fault == readopted(request, response).fault == KINDS[kind](retry_after=2.5)
    assert b"977" in body_of(response) + repr(response.headers).encode()


def test_an_earned_error_quotes_the_true_numbers():
    response = _wire.over_limit(
        request_for("chat"), "token_rate_limit", limit=100, used=95, requested=12, retry_after=4
    )
    assert b"Limit 100, Used 95, Requested 12. Please try again in 4s." in body_of(response)
    assert ("x-ratelimit-remaining-tokens", "5") in response.headers
    response = _wire.over_limit(
        request_for("messages"), "context_overflow", limit=8, used=0, requested=10, retry_after=None
    )
    assert b"prompt is too long: 10 tokens > 8 maximum" in body_of(response)


def test_limit_headers():
    def headers(api):
        allowances = {"requests": (60, 59, 0.006), "tokens": (900, 0, 90)}
        return dict(_wire.limit_headers(request_for(api), **allowances, wall_now=0))

    assert headers("chat") == {
        "x-ratelimit-limit-requests": "60",
        "x-ratelimit-remaining-requests": "59",
        "x-ratelimit-reset-requests": "6ms",
        "x-ratelimit-limit-tokens": "900",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "1m30s",
    }
    assert headers("messages")["anthropic-ratelimit-tokens-reset"] == "1970-01-01T00:01:30Z"
    assert headers("gemini") == {}
