"""The SDKs' own parsers, accumulators and types, on healthy and on damaged replies."""

import datetime
import decimal
import enum
import ipaddress
import json
import math
import uuid
from typing import Annotated, Literal

import anthropic
import openai
import pydantic
import pytest
from pydantic import BaseModel, Field

from pytest_llmfault import ToolCall, _wire, faults
from pytest_llmfault._model.markers import find_markers
from tests.wire.support import (
    BODIES,
    STAMP,
    TOOLS,
    Way,
    body_of,
    client_for,
    events_of,
    healthy,
    request_for,
    resource_for,
    seen,
)

pytestmark = pytest.mark.current_sdks

TEXT = ("chat", "responses", "messages")
FORMAT = {"chat": "response_format", "responses": "text_format", "messages": "output_format"}


class Sky(enum.Enum):
    CLEAR = "clear"
    RAIN = "rain"


class Region(BaseModel):
    name: str
    within: "Region | None"
    parts: list["Region"]


class Forecast(BaseModel):
    summary: str
    sky: Sky
    unit: Literal["C"]
    region: Region
    day: datetime.date
    issued: datetime.datetime
    valid_for: datetime.timedelta
    id: uuid.UUID
    source: ipaddress.IPv4Address
    price: decimal.Decimal
    chance: float = Field(gt=0, lt=1, description="Of rain")
    pressure: int = Field(ge=870, le=1085, multiple_of=25)
    station: str = Field(pattern=r"^[A-Z]{3}-\d{4}$")
    code: str = Field(min_length=2, max_length=3)
    hours: Annotated[list[int], Field(min_length=3)]


def parsed(api):
    result = resource_for(api).parse(**BODIES[api], **{FORMAT[api]: Forecast})
    if api == "chat":
        return result.choices[0].message.parsed
    return result.output_parsed if api == "responses" else result.parsed_output


def final(api, **fields):
    getter = {"chat": "completion", "responses": "response", "messages": "message"}[api]
    with resource_for(api).stream(**BODIES[api], **fields) as stream:
        return getattr(stream, f"get_final_{getter}")()


@pytest.mark.parametrize("api", TEXT)
def test_parse_gets_a_valid_and_marked_value(harness, api):
    assert find_markers(parsed(api).summary)


@pytest.mark.parametrize("api", TEXT)
def test_a_stream_accumulates_to_structured_output(harness, api):
    text = seen(Way(api), final(api, **{FORMAT[api]: Forecast})).text
    assert Forecast.model_validate_json(text).unit == "C"


@pytest.mark.parametrize("api", TEXT)
def test_a_stream_accumulates_to_a_tool_call(harness, api):
    harness.reply(ToolCall("weather", {"city": "Tromsø", "days": 2}))
    view = seen(Way(api), final(api, tools=TOOLS[api]))
    assert view.tool == "weather"
    assert json.loads(view.arguments) == {"city": "Tromsø", "days": 2}


@pytest.mark.parametrize(
    ("api", "kind", "error"),
    [
        ("chat", "max_tokens", "LengthFinishReasonError"),
        ("chat", "filtered_reply", "ContentFilterFinishReasonError"),
        ("responses", "max_tokens", "ValidationError"),
        ("messages", "max_tokens", "ValidationError"),
        *[
            (api, k, "ValidationError")
            for api in TEXT
            for k in ("invalid_json", "schema_violation")
        ],
    ],
)
def test_what_parse_raises(harness, api, kind, error):
    harness.inject(kind)
    assert type(harness.run(parsed, api).error).__name__ == error


@pytest.mark.parametrize("api", TEXT)
@pytest.mark.parametrize("kind", ["refusal", "empty_reply"])
def test_parse_is_silent_without_an_answer(harness, api, kind):
    harness.inject(kind)
    assert parsed(api) is None


@pytest.mark.parametrize(
    ("api", "fault", "error"),
    [
        ("chat", faults.max_tokens(), "LengthFinishReasonError"),
        ("chat", faults.filtered_reply(), "ContentFilterFinishReasonError"),
        ("chat", faults.html_body(), "AssertionError"),
        ("messages", faults.html_body(), "AssertionError"),
        ("responses", faults.html_body(), "RuntimeError"),
        ("responses", faults.max_tokens(), "RuntimeError"),
        ("responses", faults.stream_truncated(), "RuntimeError"),
        ("responses", faults.stream_error(shape="flat"), "RuntimeError"),
        ("responses", faults.stream_error(shape="failed"), "RuntimeError"),
    ],
    ids=str,
)
def test_what_the_final_result_raises(harness, api, fault, error):
    harness.inject(fault)
    assert type(harness.run(final, api).error).__name__ == error


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_the_final_result_of_a_truncated_stream_is_partial(harness, api):
    harness.inject(faults.stream_truncated(after=2))
    view = seen(Way(api), final(api))
    assert (len(find_markers(view.text)), view.finish) == (2, None)


def test_embeddings_are_the_same_unit_vectors_in_both_encodings(harness):
    def embed(**options):
        data = client_for("embeddings").embeddings.create(
            model="text-embedding-3-large", input=["a", "b", "a"], **options
        )
        return [item.embedding for item in data.data]

    first, second, again = vectors = embed()  # the SDK asks for base64
    assert vectors == embed(encoding_format="float")
    assert first == again != second
    assert (len(first), math.hypot(*first)) == (3072, pytest.approx(1))


def test_token_counts_and_model_lists_are_answered_and_are_no_attempts(harness):
    claude, gpt = client_for("messages"), client_for("chat")
    question = {"model": "claude-test", "messages": BODIES["messages"]["messages"]}
    assert claude.messages.count_tokens(**question).input_tokens == 10
    assert gpt.responses.input_tokens.count(**BODIES["responses"]).input_tokens == 10
    assert claude.models.list().data[0].id == gpt.models.list().data[0].id == "simulated-model"
    assert not harness.history.attempts


def test_several_choices(harness):
    assert [choice.index for choice in Way("chat").call(n=3).choices] == [0, 1, 2]
    assert len(final("chat", n=3).choices) == 3


def test_legacy_functions_are_answered_in_kind(harness):
    functions = [TOOLS["chat"][0]["function"]]
    (choice,) = Way("chat").call(functions=functions, function_call={"name": "weather"}).choices
    assert (choice.message.function_call.name, choice.finish_reason) == ("weather", "function_call")


def sdk_type(api, stream):
    plain, streamed = {
        "chat": (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
        "responses": (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
        "messages": (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    }[api]
    return pydantic.TypeAdapter(streamed if stream else plain)


@pytest.mark.parametrize("api", TEXT)
@pytest.mark.parametrize("stream", [False, True])
def test_replies_validate_strictly_against_the_sdks_types(api, stream):
    request = request_for(
        api, stream=stream, with_tools=True, stream_options={"include_usage": True}
    )
    edits = ["empty_reply", "filtered_reply", "refusal", "max_tokens", "bad_tool_arguments"]
    responses = [healthy(request), healthy(request, call_tool=True)]
    responses += [_wire.apply(request, getattr(faults, kind)(), None, STAMP) for kind in edits]
    adapter = sdk_type(api, stream)
    for response in responses:
        documents = events_of(response) if stream else [json.loads(body_of(response))]
        assert documents
        for document in documents:
            if document != {"type": "ping"}:  # The SDK drops it, and has no type for it.
                adapter.validate_python(document, strict=True)


def test_embeddings_validate_strictly():
    body = body_of(healthy(request_for("embeddings")))
    response = openai.types.CreateEmbeddingResponse.model_validate_json(body, strict=True)
    assert len(response.data[0].embedding) == 8
