"""Streams in AWS's frames and in lines of JSON, whole and damaged."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_llmfault import _wire, faults
from tests.wire.support import QUESTION, STAMP, dumped, healthy, readopted

BEDROCK = "bedrock-runtime.us-east-1.amazonaws.com"
ARN = "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-x"
STREAMS = {
    "converse": (
        BEDROCK,
        f"/model/{ARN}/converse-stream",
        {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]},
    ),
    "invoke": (BEDROCK, f"/model/{ARN}/invoke-with-response-stream", {"messages": QUESTION}),
    "ollama-chat": ("localhost:11434", "/api/chat", {"model": ARN, "messages": QUESTION}),
    "cohere-chat": (
        "api.cohere.com",
        "/v2/chat",
        {"model": ARN, "messages": QUESTION, "stream": True},
    ),
    "cohere-chat-v1": (
        "api.cohere.com",
        "/v1/chat",
        {"model": ARN, "message": "Hi", "stream": True},
    ),
}
each_api = pytest.mark.parametrize("api", STREAMS)


def request_to(api):
    host, path, body = STREAMS[api]
    return _wire.recognize("POST", host, path, dumped(body), _wire.Hosts())


@each_api
def test_a_stream_reads_back_as_it_was_written(api):
    request = request_to(api)
    assert (request.api, request.model, request.stream) == (api, ARN, True)
    sent = healthy(request)
    read = readopted(request, sent)
    assert (read.fault, read.reply.parts, read.reply.usage) == (
        None,
        sent.reply.parts,
        sent.reply.usage,
    )


@each_api
@pytest.mark.parametrize("kind", ["stream_error", "stream_truncated", "stream_corrupt"])
def test_a_broken_stream_is_classified_as_what_it_was(api, kind):
    request, fault = request_to(api), getattr(faults, kind)(after=2)
    assert readopted(request, _wire.apply(request, fault, healthy(request), STAMP)).fault == fault


@each_api
@given(st.data())
def test_any_damage_is_read_without_an_error(api, data):
    request = request_to(api)
    whole = healthy(request).body
    cut = data.draw(st.integers(0, len(whole)))
    body = (
        whole[:cut]
        + data.draw(st.binary(max_size=20))
        + whole[data.draw(st.integers(cut, len(whole))) :]
    )
    assert _wire.adopt(request, 200, [], body).body == body


def test_drift_shows_inside_invokes_frames():
    request = request_to("invoke")
    drifted = _wire.apply(request, faults.model_drift(), healthy(request), STAMP)
    assert readopted(request, drifted).reply.model == "drifted-model"


@pytest.mark.parametrize(
    "host",
    [
        "api.cohere.com",
        "api.cerebras.ai",
        "api.perplexity.ai",
        "router.huggingface.co",
        "claude.googleapis.com",
        "us-central1-aiplatform.mtls.googleapis.com",
        "bedrock-runtime-fips.us-east-1.api.aws",
        "aws-external-anthropic.us-east-1.api.aws",
        "vpce-1.bedrock-runtime.us-east-1.vpce.amazonaws.com",
    ],
)
def test_model_hosts_are_guarded(host):
    assert _wire.Hosts().is_guarded(host)


@pytest.mark.parametrize("host", ["huggingface.co", "s3.amazonaws.com", "storage.googleapis.com"])
def test_their_neighbours_are_not(host):
    assert not _wire.Hosts().is_guarded(host)


@each_api
@pytest.mark.parametrize(
    "kind",
    [
        "rate_limit",
        "overloaded",
        "context_overflow",
        "auth_error",
        "quota_exhausted",
        "model_not_found",
    ],
)
def test_an_error_is_classified_as_what_it_was(api, kind):
    request, fault = request_to(api), getattr(faults, kind)()
    assert readopted(request, _wire.apply(request, fault, None, STAMP)).fault == fault
