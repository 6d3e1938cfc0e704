"""What the real SDKs raise for each fault, or that they raise nothing."""

import json
from pathlib import Path

import anthropic
import openai
import pytest

from pytest_llmfault import faults
from pytest_llmfault._model.catalogue import plain_faults
from pytest_llmfault._model.markers import find_markers
from tests.wire.support import BODIES, TOOLS, Way, seen, ways

TEXT = ("chat", "responses", "messages")
every_way = ways()
text_ways = ways(apis=TEXT)
streamed = ways(stream=[True])
plain = ways(stream=[False])
current_sdks = pytest.mark.current_sdks

# kind: the class and status of openai's error, and those of anthropic's
ERRORS = {
    "rate_limit": ("RateLimitError", 429, "RateLimitError", 429),
    "token_rate_limit": ("RateLimitError", 429, "RateLimitError", 429),
    "exceeds_token_limit": ("RateLimitError", 429, "RateLimitError", 429),
    "quota_exhausted": ("RateLimitError", 429, "BadRequestError", 400),
    "server_error": ("InternalServerError", 500, "InternalServerError", 500),
    "bad_gateway": ("InternalServerError", 502, "InternalServerError", 502),
    "unavailable": ("InternalServerError", 503, "ServiceUnavailableError", 503),
    "gateway_timeout": ("InternalServerError", 504, "GatewayTimeoutError", 504),
    "overloaded": ("InternalServerError", 503, "OverloadedError", 529),
    "context_overflow": ("BadRequestError", 400, "BadRequestError", 400),
    "request_too_large": ("APIStatusError", 413, "ContentTooLargeError", 413),
    "content_filter": ("BadRequestError", 400, "BadRequestError", 400),
    "auth_error": ("AuthenticationError", 401, "AuthenticationError", 401),
    "permission_denied": ("PermissionDeniedError", 403, "PermissionDeniedError", 403),
    "bad_request": ("BadRequestError", 400, "BadRequestError", 400),
    "model_not_found": ("NotFoundError", 404, "NotFoundError", 404),
}
# kind: the class, and the simulated seconds that each attempt takes
NO_RESPONSE = {
    "connect_error": ("APIConnectionError", 0),
    "connection_reset": ("APIConnectionError", 0),
    "connect_timeout": ("APITimeoutError", 30),
    "hang": ("APITimeoutError", 30),
}
# kind: how the reply says that it ended, in Chat Completions, Responses and Messages
FINISHES = {
    "empty_reply": ("stop", "completed", "end_turn"),
    "filtered_reply": ("content_filter", "content_filter", "refusal"),
    "refusal": ("stop", "completed", "refusal"),
}


def raised(harness, way, fault, received=None, **fields):
    harness.outage(fault)
    with pytest.raises(Exception) as caught:  # noqa: PT011 (each test pins the exact class)
        way.call(received, **fields)
    return caught.value


def silent(harness, way, fault, **fields):
    harness.outage(fault)
    result = way.call(**fields)
    assert len(harness.history.attempts) == 1
    return result


def test_every_fault_on_a_request_has_an_outcome_here():
    source = Path(__file__).read_text()
    missing = [
        fault.kind
        for fault in plain_faults()
        if fault.severity and f'"{fault.kind}"' not in source and f".{fault.kind}(" not in source
    ]
    assert [kind for kind in missing if not kind.startswith("tool_")] == []


@every_way
@pytest.mark.parametrize("kind", ERRORS)
def test_an_http_error_raises_the_class_of_its_status(harness, way, kind):
    error = raised(harness, way, kind)

    if kind == "context_overflow" and way.api == "responses" and way.stream:
        assert (type(error), error.code) == (openai.APIError, "context_length_exceeded")
        return
    name, status = ERRORS[kind][2:] if way.api == "messages" else ERRORS[kind][:2]
    before_it_had_one = way.sdk.InternalServerError if status >= 500 else way.sdk.APIStatusError
    assert type(error) is getattr(way.sdk, name, before_it_had_one)
    assert error.status_code == status
    assert "retry-after" not in error.response.headers
    assert len(harness.history.attempts) == (3 if status == 429 or status >= 500 else 1)


@every_way
@pytest.mark.parametrize(("status", "requests"), [(402, 1), (408, 3), (409, 3), (422, 1), (520, 3)])
def test_any_other_status(harness, way, status, requests):
    error = raised(harness, way, faults.http(status))
    assert isinstance(error, way.sdk.APIStatusError)
    assert (error.status_code, len(harness.history.attempts)) == (status, requests)


@every_way
@pytest.mark.parametrize("kind", NO_RESPONSE)
def test_no_response(harness, way, kind):
    name, seconds = NO_RESPONSE[kind]
    assert type(raised(harness, way, kind, timeout=30)) is getattr(way.sdk, name)
    assert [a.ended - a.started for a in harness.history.attempts] == pytest.approx([seconds] * 3)


@ways(stream=[False], apis=["chat", "messages"])
@pytest.mark.parametrize("seconds", [0.25, 1.5, 30])
def test_the_sdk_waits_exactly_as_told(harness, way, seconds):
    harness.inject(faults.rate_limit(retry_after=seconds))
    way.call()
    assert harness.history.waits == pytest.approx([seconds], abs=1e-6)


@streamed
@current_sdks
@pytest.mark.parametrize(
    ("kind", "name"), [("stream_cut", "APIConnectionError"), ("stream_stall", "APITimeoutError")]
)
def test_a_broken_stream_raises_and_is_not_retried(harness, way, kind, name):
    received = []
    error = raised(harness, way, getattr(faults, kind)(after=2), received)
    assert type(error) is getattr(way.sdk, name)
    assert len(find_markers(seen(way, received).text)) == 2
    assert len(harness.history.attempts) == 1


@streamed
@pytest.mark.parametrize("after", [0, 1])
def test_an_error_event(harness, way, after):
    received = []
    error = raised(harness, way, faults.stream_error(after=after), received)
    if way.api == "messages":
        assert (type(error), error.status_code) == (anthropic.APIStatusError, 200)
        assert error.body["error"]["type"] == "overloaded_error"
    else:
        assert (type(error), error.type) == (openai.APIError, "server_error")
    assert len(find_markers(seen(way, received).text)) == after
    assert len(harness.history.attempts) == 1


@ways(stream=[True], apis=["responses"])
@pytest.mark.parametrize(("shape", "last"), [("flat", "error"), ("failed", "response.failed")])
def test_the_other_shapes_of_error_are_silent(harness, way, shape, last):
    events = silent(harness, way, faults.stream_error(shape=shape))
    assert events[-1].type == last
    assert [event.sequence_number for event in events] == list(range(len(events)))


@ways(stream=[False], apis=["responses"])
def test_a_failed_plain_response_is_silent(harness, way):
    response = silent(harness, way, faults.stream_error(shape="failed"))
    assert (response.status, response.error.code) == ("failed", "server_error")


@streamed
@pytest.mark.parametrize(("after", "parts"), [(0, 0), (2, 2), (99, 4)])
def test_a_truncated_stream_is_silent(harness, way, after, parts):
    view = seen(way, silent(harness, way, faults.stream_truncated(after=after)))
    assert (len(find_markers(view.text)), view.finish) == (parts, None)


@every_way
@pytest.mark.parametrize("kind", ["stream_corrupt", "malformed_body"])
def test_broken_json_raises_the_decoders_own_error(harness, way, kind):
    assert isinstance(raised(harness, way, kind), json.JSONDecodeError)
    assert len(harness.history.attempts) == 1


@plain
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("stream_cut", "APIConnectionError"),
        ("stream_stall", "APITimeoutError"),
        ("stream_error", "InternalServerError"),
    ],
)
def test_a_break_in_a_plain_request_is_retried(harness, way, kind, name):
    assert type(raised(harness, way, kind)) is getattr(way.sdk, name)
    assert len(harness.history.attempts) == 3


@plain
@pytest.mark.parametrize("fault", [faults.stream_truncated(), faults.trickle(20)], ids=repr)
def test_a_plain_body_that_ends_early_is_not_json(harness, way, fault):
    assert isinstance(raised(harness, way, fault, timeout=5), json.JSONDecodeError)
    assert len(harness.history.attempts) == 1


@streamed
@pytest.mark.parametrize("kind", ["html_body", "error_body"])
def test_a_stream_that_is_none_yields_nothing(harness, way, kind):
    assert silent(harness, way, kind) == []


@streamed
def test_a_trickle_outlasts_the_read_timeout(harness, way):
    assert silent(harness, way, faults.trickle(20.5), timeout=5) == []
    assert harness.clock.now == pytest.approx(20.5)


@ways(stream=[False], apis=TEXT)
def test_a_page_comes_back_as_a_string(harness, way):
    assert silent(harness, way, "html_body").startswith("<!DOCTYPE html>")


@ways(stream=[False], apis=TEXT)
def test_an_error_inside_a_200_is_silent(harness, way):
    field = {"chat": "choices", "responses": "output", "messages": "content"}[way.api]
    assert getattr(silent(harness, way, "error_body"), field) is None


@ways(apis=["embeddings"])
@current_sdks
@pytest.mark.parametrize(
    ("kind", "error"),
    [("html_body", AttributeError), ("error_body", ValueError), ("empty_reply", ValueError)],
)
def test_embeddings_without_data(harness, way, kind, error):
    assert type(raised(harness, way, kind)) is error


@text_ways
@pytest.mark.parametrize("kind", FINISHES)
def test_a_reply_without_an_answer_is_silent(harness, way, kind):
    view = seen(way, silent(harness, way, kind))
    assert (view.text, view.finish) == ("", FINISHES[kind][TEXT.index(way.api)])
    assert bool(view.refusal) == (kind == "refusal" and way.api != "messages")


@text_ways
def test_the_token_limit_is_silent(harness, way):
    view = seen(way, silent(harness, way, "max_tokens"))
    assert len(find_markers(view.text)) == 2
    assert view.finish == ("length", "max_output_tokens", "max_tokens")[TEXT.index(way.api)]


@text_ways
def test_invalid_json_is_silent(harness, way):
    harness.reply({"city": "Oslo", "days": 3})
    text = seen(way, silent(harness, way, "invalid_json")).text
    assert text.startswith('{"city"')
    with pytest.raises(json.JSONDecodeError):
        json.loads(text)


@text_ways
@pytest.mark.parametrize(
    ("kind", "tool", "keys"),
    [
        ("schema_violation", "weather", ["unexpected"]),
        ("unknown_tool", "no_such_tool", ["city", "days"]),
        ("tool_loop", "weather", ["city", "days"]),
    ],
)
def test_a_wrong_tool_call_is_silent(harness, way, kind, tool, keys):
    view = seen(way, silent(harness, way, kind, tools=TOOLS[way.api]))
    assert (view.text, view.tool, list(json.loads(view.arguments))) == ("", tool, keys)


@text_ways
def test_broken_arguments_are_silent(harness, way):
    view = seen(way, silent(harness, way, "bad_tool_arguments", tools=TOOLS[way.api]))
    assert view.tool == "weather"
    if way.api == "messages" and not way.stream:
        assert list(json.loads(view.arguments)) == ["INVALID_JSON"]
    else:
        with pytest.raises(json.JSONDecodeError):
            json.loads(view.arguments)


@every_way
@pytest.mark.parametrize("kind", ["ok", "model_drift"])
def test_which_model_answers(harness, way, kind):
    harness.inject(kind)
    result = way.call()
    model = result.model if way.api == "embeddings" else seen(way, result).model
    assert model == (BODIES[way.api]["model"] if kind == "ok" else "drifted-model")


@pytest.mark.parametrize(
    ("kind", "code", "phrase"),
    [
        ("rate_limit", "rate_limit_exceeded", "requests per min (RPM)"),
        ("token_rate_limit", "rate_limit_exceeded", "tokens per min (TPM)"),
        ("exceeds_token_limit", "rate_limit_exceeded", "Request too large for"),
        ("quota_exhausted", "insufficient_quota", "You exceeded your current quota"),
        ("context_overflow", "context_length_exceeded", "maximum context length is"),
        ("content_filter", "invalid_prompt", "flagged as potentially violating"),
        ("auth_error", "invalid_api_key", "Incorrect API key provided"),
        ("model_not_found", "model_not_found", "`gpt-4o` does not exist"),
        ("overloaded", "server_is_overloaded", "currently overloaded"),
    ],
)
def test_openai_errors_can_be_told_apart(harness, kind, code, phrase):
    error = raised(harness, Way("chat"), kind)
    assert error.code == code
    assert phrase in str(error)
    assert error.request_id.startswith("req_")


@pytest.mark.parametrize(
    ("kind", "type_", "phrase"),
    [
        ("token_rate_limit", "rate_limit_error", "input tokens per minute"),
        ("quota_exhausted", "invalid_request_error", "credit balance is too low"),
        ("context_overflow", "invalid_request_error", "prompt is too long"),
        ("request_too_large", "request_too_large", "Request exceeds the maximum size"),
        ("auth_error", "authentication_error", "invalid x-api-key"),
        ("model_not_found", "not_found_error", "model: claude-test"),
        ("overloaded", "overloaded_error", "Overloaded"),
    ],
)
def test_anthropic_errors_can_be_told_apart(harness, kind, type_, phrase):
    error = raised(harness, Way("messages"), kind)
    assert error.body["error"]["type"] == type_
    assert phrase in str(error)
