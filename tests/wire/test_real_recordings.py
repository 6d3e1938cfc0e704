"""Real providers' responses, read and damaged."""

from functools import cache
from urllib.parse import unquote, urlsplit

import pytest

from pytest_llmfault import _wire, faults
from pytest_llmfault._cassette.documents import read_document
from pytest_llmfault._cassette.layouts import read_interactions
from tests.wire.support import STAMP, body_of, readopted

# The recordings that hold a failure. Every other response is healthy.
FAULTS = {
    "test_openrouter_stream_error.yaml": "stream_error",
    "test_anthropic_explicit_effort_xhigh_unsupported_model_errors.yaml": "bad_request",
    "test_tool_use_failed_error_with_text.yaml": "bad_request",
    "test_chat_completion_404.yaml": "model_not_found",
    "test_responses_create_api_error[content_mode0].yaml": "model_not_found",
    "test_chat_content_filtering.yaml": "filtered_reply",
    "test_chat_reasoning.yaml": "model_not_found",
    "test_error_status_code_and_exception_events_with_invalid_api_key.yaml": "auth_error",
    "response_stream_incomplete.yaml": "max_tokens",
    "anthropic_v1_messages_post_d65e09ee.yaml": "auth_error",
    "anthropic_completion_error.yaml": "bad_request",
    "TestAgentMultimodalGemini.test_video_file[gemini-gemini-2.0-flash].yaml": "rate_limit",
    "test_llm_call_when_stop_is_unsupported.yaml": "bad_request",
    "test_fallbacks_working[True].yaml": "auth_error",
}


@cache
def load(folder):
    found = []
    for row in (folder / "MANIFEST.tsv").read_text().splitlines()[1:]:
        path = folder / row.split("\t")[0]
        for exchange in read_interactions(read_document(path)):
            url, sent = urlsplit(exchange.url), exchange.request_body
            place = exchange.method, url.netloc, unquote(url.path)
            if request := _wire.recognize(*place, sent, _wire.Hosts()):
                plain = exchange.decompressed(10**8)
                response = _wire.adopt(request, plain.status, plain.headers, plain.body)
                assert body_of(response) == plain.body
                found.append((path.name, request, response))
    return found


@pytest.fixture
def recordings(real_cassettes):
    return load(real_cassettes)


@pytest.fixture
def healthy_ones(recordings):
    chosen = [recording for recording in recordings if recording[2].fault is None]
    assert len(chosen) > 40
    return chosen


def test_failures_are_found_and_nothing_else(recordings):
    found = {name: response.fault.kind for name, _, response in recordings if response.fault}
    assert found == FAULTS


def test_healthy_replies_are_read_and_their_requests_accepted(healthy_ones):
    for name, request, response in healthy_ones:
        reply = response.reply
        assert reply.text or reply.tool_calls or reply.opaque, name
        assert reply.model or request.api == "converse", name
        if request.tools:  # one recording has a tool call in reply to a request without tools
            assert all(call.name in request.tools for call in reply.tool_calls), name
        assert _wire.Validator(_wire.Hosts()).rejection(request) is None, name


@pytest.mark.parametrize("after", [0, 1, 999])
def test_a_stream_breaks_between_its_own_events(healthy_ones, after):
    for name, request, response in healthy_ones:
        if request.stream:
            broken = _wire.apply(request, faults.stream_truncated(after=after), response, STAMP)
            assert body_of(response).startswith(b"".join(c.data for c in broken.chunks[:-1])), name
            assert broken.reply.parts == response.reply.parts[:after], name
            assert not broken.chunks or readopted(request, broken).reply.finish is None, name


@pytest.mark.parametrize("kind", ["empty_reply", "refusal", "max_tokens", "model_drift"])
def test_an_edit_shows_on_the_wire(healthy_ones, kind):
    fault = getattr(faults, kind)()
    for name, request, response in healthy_ones:
        if _wire.why_inapplicable(request, fault) is None:
            edited = _wire.apply(request, fault, response, STAMP)
            heard = readopted(request, edited).reply
            assert edited.reply != edited.intact == response.reply, name
            assert heard.finish == edited.reply.finish, name
            assert heard.model == edited.reply.model or request.api == "converse", name
            assert kind == "refusal" or heard.text == edited.reply.text, name


def test_real_schemas_can_be_satisfied(healthy_ones):
    for name, request, _ in healthy_ones:
        if request.tools:
            assert _wire.synthesize(request, STAMP, call_tool=True).tool_calls, name
