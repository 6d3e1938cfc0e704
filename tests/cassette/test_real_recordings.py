"""Third parties' recordings, through the real SDKs.

What each should yield is what the SDK makes of the recorded bytes with no harness in between.
"""

import contextlib
import csv
import gzip
import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import anthropic
import brotli
import openai
import pytest
import yaml
from hypothesis import given, settings

from pytest_llmfault import LLMFault, faults, strategies
from pytest_llmfault._cassette.documents import read_document
from pytest_llmfault._cassette.layouts import read_interactions
from tests.sdks import httpx

FOLDER = Path(__file__).parents[3] / "shared" / "cassettes"
pytestmark = pytest.mark.usefixtures("real_cassettes")


def names():
    if not FOLDER.is_dir():
        return ["absent"]
    rows = csv.DictReader((FOLDER / "MANIFEST.tsv").read_text().splitlines(), delimiter="\t")
    return [
        pytest.param(row["file"], marks=[pytest.mark.current_sdks] * ("responses" in row["api"]))
        for row in rows
        if "bedrock" not in row["api"]  # tests/frameworks replays it through boto3.
    ]


class Recorded(NamedTuple):
    url: str
    request: dict
    status: int
    body: bytes


class Loader(yaml.SafeLoader):
    pass


Loader.add_multi_constructor("tag:yaml.org,2002:python/", lambda _, __, node: node.value[0].value)
ENDPOINTS = ("/chat/completions", "/responses", "/embeddings", "/v1/messages")


def body_of(message):
    if "parsed_body" in message:
        return json.dumps(message["parsed_body"]).encode()
    body = message.get("content") or message["body"]
    body = body["string"] if isinstance(body, dict) else body
    if isinstance(body, str):
        return body.encode()
    return gzip.decompress(body) if body.startswith(b"\x1f\x8b") else brotli.decompress(body)


@cache
def recorded(name):
    document = yaml.load((FOLDER / name).read_bytes(), Loader)
    calls = []
    for one in document.get("interactions", [document]):
        request, response = one["request"], one["response"]
        url = (request.get("uri") or request["url"]).partition("?")[0]
        if url.endswith((*ENDPOINTS, "enerateContent")):
            status = response.get("status_code") or response["status"]["code"]
            calls.append(Recorded(url, json.loads(body_of(request)), status, body_of(response)))
    assert calls
    return calls


@cache
def real_client():
    return httpx.Client()


def send(call, http=None, **changes):
    """What the SDK returns, or the error that it raises, as plain data."""
    http, body = http or real_client(), call.request | changes
    endpoint = next((path for path in ENDPOINTS if call.url.endswith(path)), None)
    if endpoint is None:  # Gemini, whose SDK is tried with the frameworks
        response = http.post(call.url + "?alt=sse" * ("stream" in call.url), json=body)
        return response.status_code, response.text.replace("\r\n", "\n")
    options = {"base_url": call.url.removesuffix(endpoint), "http_client": http, "max_retries": 0}
    if endpoint == "/v1/messages":
        resource, required = anthropic.Anthropic(**options).messages, {"messages", "max_tokens"}
    elif endpoint == "/chat/completions":
        resource, required = openai.OpenAI(**options).chat.completions, {"messages"}
    else:
        resource, required = getattr(openai.OpenAI(**options), endpoint[1:]), {"input"}
    named = {key: body[key] for key in body.keys() & {*required, "stream", "encoding_format"}}
    items = []
    try:
        result = resource.create(model=body.get("model", ""), **named, extra_body=body, timeout=30)
        for item in result if body.get("stream") else [result]:
            items.append(item.model_dump(warnings=False))
    except (openai.APIError, anthropic.APIError) as error:
        return getattr(error, "status_code", type(error).__name__), error.body, items
    return 200, items


@cache
def expected(name):
    def direct(call):
        kind = {"content-type": "application/json"}
        answer = httpx.Response(call.status, content=call.body, headers=kind)
        return send(call, httpx.Client(transport=httpx.MockTransport(lambda _: answer)))

    return [direct(call) for call in recorded(name)]


@pytest.mark.parametrize("name", names())
def test_it_replays_clean_and_after_a_429(name):
    calls, answers = recorded(name), expected(name)
    with LLMFault(cassette=FOLDER / name):
        assert [send(call) for call in calls] == answers
    with LLMFault(cassette=FOLDER / name) as llm:
        for call, answer in zip(calls, answers, strict=True):
            llm.inject(faults.rate_limit())
            assert [send(call)[0], send(call)] == [429, answer]


@pytest.mark.parametrize(
    "fault",
    [
        faults.stream_cut(after=1),
        *(
            pytest.param(getattr(faults, kind)(), marks=pytest.mark.slow)
            for kind in ("stream_error", "stream_truncated", "max_tokens", "refusal", "model_drift")
        ),
    ],
    ids=repr,
)
@pytest.mark.parametrize("name", names())
def test_a_damaged_reply_differs_and_its_retry_is_whole(name, fault):
    calls, answers = recorded(name), expected(name)
    with LLMFault(cassette=FOLDER / name, allow_unfired=True) as llm:
        for call, answer in zip(calls, answers, strict=True):
            if answer[0] == 200 and "embeddings" not in call.url:
                llm.inject(fault)
                with contextlib.suppress(httpx.TransportError, json.JSONDecodeError):
                    assert send(call) != answer
                assert llm.history.attempts[-1].fault == fault
                if fault.kind == "model_drift":  # a whole reply, which uses up its recording
                    continue
            assert send(call) == answer


@pytest.mark.parametrize("name", names())
def test_recorded_errors_are_classified_and_whole_replies_are_not(name):
    kinds = {401: "auth_error", 404: "model_not_found"}
    answers = expected(name)
    with LLMFault(cassette=FOLDER / name) as llm:
        for call, answer in zip(recorded(name), answers, strict=True):
            send(call)
            fault = llm.history.attempts[-1].fault
            if answer[0] != 200:
                assert fault.severity
                assert fault.kind == kinds.get(answer[0], fault.kind)
            else:
                assert fault is None or fault.severity == "degraded"


@pytest.mark.parametrize(
    "name",
    [
        "simonw__llm/test_tool_use_basic.yaml",
        "posit-dev__chatlas/test_anthropic_simple_request.yaml",
    ],
)
def test_a_persistent_caller_gets_the_recording_under_any_plan(name):
    calls, answers = recorded(name), expected(name)

    @settings(max_examples=25, deadline=None, database=None, derandomize=True)
    @given(strategies.plans(kinds=["transient"]))
    def example(plan):
        with LLMFault(cassette=FOLDER / name) as llm:
            llm.inject(plan)
            for call, answer in zip(calls, answers, strict=True):
                for _ in range(5):
                    if (outcome := llm.run(send, call)).attempts[0].fault is None:
                        break
                else:
                    llm.heal()
                    outcome = llm.run(send, call)
                assert outcome.result() == answer

    example()


def test_a_streamed_recording_answers_a_plain_request():
    name = "simonw__llm/test_tool_use_basic.yaml"
    _, chunks = expected(name)[1]
    text = "".join(c["delta"]["content"] or "" for chunk in chunks for c in chunk["choices"])
    with LLMFault(cassette=FOLDER / name):
        first, second = (send(call, stream=False)[1][0]["choices"][0] for call in recorded(name))
    assert first["message"]["tool_calls"][0]["function"]["name"] == "multiply"
    assert second["message"]["content"] == text != ""


def test_gzipped_parallel_lists_are_read():
    path = FOLDER / "langchain-ai__langchain-aws" / "test_agent_loop[v1].yaml.gz"
    reasons = [json.loads(one.body)["stopReason"] for one in read_interactions(read_document(path))]
    assert reasons == ["tool_use", "end_turn"]
