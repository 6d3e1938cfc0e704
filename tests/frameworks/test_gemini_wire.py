"""What google-genai raises for each fault, or that it raises nothing."""

import asyncio
import enum
import json

import pydantic
import pytest

from pytest_llmfault import LLMFault, ToolCall, faults
from pytest_llmfault._model.markers import find_markers
from tests.wire.support import body_of, events_of, healthy, request_for

httpx2 = pytest.importorskip("httpx2")
genai = pytest.importorskip("google.genai")

QUESTION = {"model": "gemini-test", "contents": "What is the weather in Oslo?"}
CITY = {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}, "required": ["city"]}
TOOLS = [{"function_declarations": [{"name": "weather", "parameters": CITY}]}]
STATUSES = {
    "rate_limit": 429,
    "token_rate_limit": 429,
    "exceeds_token_limit": 429,
    "quota_exhausted": 429,
    "server_error": 500,
    "bad_gateway": 502,
    "unavailable": 503,
    "overloaded": 503,
    "gateway_timeout": 504,
    "context_overflow": 400,
    "request_too_large": 413,
    "auth_error": 400,
    "permission_denied": 403,
    "bad_request": 400,
    "model_not_found": 404,
}


@pytest.fixture(scope="module")
def client():
    # Left to itself, the async client takes aiohttp if that is installed, and raises its errors.
    options = {"timeout": 30_000, "httpx_async_client": httpx2.AsyncClient()}
    return genai.Client(api_key="dummy", http_options=options)


@pytest.fixture
def harness():
    with LLMFault() as active:
        yield active


@pytest.fixture(params=[False, True], ids=["plain", "stream"])
def stream(request):
    return request.param


@pytest.fixture(params=["sync", "async"])
def ask(request, client, stream):
    """Returns the list of responses: one, or a stream's."""

    def ask_sync(**config):
        if stream:
            return list(client.models.generate_content_stream(**QUESTION, config=config))
        return [client.models.generate_content(**QUESTION, config=config)]

    async def ask_async(**config):
        if stream:
            chunks = await client.aio.models.generate_content_stream(**QUESTION, config=config)
            return [chunk async for chunk in chunks]
        return [await client.aio.models.generate_content(**QUESTION, config=config)]

    return ask_sync if request.param == "sync" else lambda **c: asyncio.run(ask_async(**c))


def text_of(responses):
    return "".join(response.text or "" for response in responses)


def finish_of(responses):
    return responses[-1].candidates[0].finish_reason


def test_a_healthy_reply(harness, ask):
    responses = ask()
    assert (len(find_markers(text_of(responses))), finish_of(responses)) == (4, "STOP")
    assert responses[-1].usage_metadata.prompt_token_count == 10


@pytest.mark.parametrize(("kind", "status"), STATUSES.items())
def test_an_http_error_is_raised_and_not_retried(harness, ask, kind, status):
    harness.inject(kind)
    with pytest.raises(
        genai.errors.ServerError if status >= 500 else genai.errors.ClientError
    ) as e:
        ask()
    assert (e.value.code, len(harness.history.attempts)) == (status, 1)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("connect_error", "ConnectError"),
        ("connect_timeout", "ConnectTimeout"),
        ("connection_reset", "ReadError"),
        ("hang", "ReadTimeout"),
        ("stream_cut", "RemoteProtocolError"),
        ("stream_stall", "ReadTimeout"),
        ("stream_error", "ServerError"),
    ],
)
def test_a_broken_connection_raises(harness, ask, kind, name):
    harness.inject(kind)
    assert type(harness.run(ask).error).__name__ == name


@pytest.mark.parametrize("kind", ["stream_corrupt", "malformed_body", "html_body"])
def test_what_is_not_json_raises(harness, ask, kind):
    harness.inject(kind)
    with pytest.raises((json.JSONDecodeError, genai.errors.UnknownApiResponseError)):
        ask()


def test_a_clean_early_end(harness, ask, stream):
    harness.inject(faults.stream_truncated(after=99), faults.trickle(5))
    truncated, trickled = harness.run(ask), harness.run(ask)
    if stream:
        assert len(find_markers(text_of(truncated.result()))) == 4
        assert (finish_of(truncated.result()), trickled.result()) == (None, [])
    else:
        assert isinstance(truncated.error, json.JSONDecodeError)
        assert isinstance(trickled.error, json.JSONDecodeError)


def test_an_error_inside_a_200(harness, ask, stream):
    harness.inject("error_body")
    call = harness.run(ask)
    assert call.error.code == 503 if stream else call.result()[0].candidates is None


@pytest.mark.parametrize(
    ("kind", "markers", "finish"),
    [
        ("empty_reply", 0, "STOP"),
        ("filtered_reply", 0, "SAFETY"),
        ("max_tokens", 2, "MAX_TOKENS"),
        ("invalid_json", 4, "STOP"),
        ("model_drift", 4, "STOP"),
        ("bad_tool_arguments", 0, "MALFORMED_FUNCTION_CALL"),
    ],
)
def test_bad_content_is_silent(harness, ask, kind, markers, finish):
    harness.inject(kind)
    responses = ask(tools=TOOLS)
    assert (len(find_markers(text_of(responses))), finish_of(responses)) == (markers, finish)
    assert (responses[-1].model_version == "drifted-model") == (kind == "model_drift")


def test_a_refusal_is_a_blocked_prompt(harness, ask):
    harness.inject("refusal")
    (response,) = ask()
    assert (response.text, response.prompt_feedback.block_reason) == (None, "PROHIBITED_CONTENT")


@pytest.mark.parametrize(
    ("kind", "name", "keys"),
    [
        ("tool_loop", "weather", ["city"]),
        ("unknown_tool", "no_such_tool", ["city"]),
        ("schema_violation", "weather", ["unexpected"]),
    ],
)
def test_a_wrong_tool_call_is_silent(harness, ask, kind, name, keys):
    harness.inject(kind)
    (call,) = ask(tools=TOOLS)[-1].function_calls
    assert (call.name, list(call.args)) == (name, keys)


class Sky(enum.Enum):
    CLEAR = "clear"


class Forecast(pydantic.BaseModel):
    summary: str | None
    sky: Sky
    hours: list[int] = pydantic.Field(min_length=3)
    code: str = pydantic.Field(max_length=2)
    chance: float = pydantic.Field(ge=0.1, le=0.2)


def test_structured_output(harness, ask):
    text = text_of(ask(response_mime_type="application/json", response_schema=Forecast))
    assert find_markers(Forecast.model_validate_json(text).summary)
    assert text_of(ask(response_mime_type="text/x.enum", response_schema=Sky)) == "clear"


def test_automatic_function_calling(harness, client):
    def weather(city: str) -> str:
        return f"Rain in {city}"

    harness.reply(ToolCall("weather", {"city": "Oslo"}), lambda asked: asked.messages[-1].content)
    assert client.models.generate_content(**QUESTION, config={"tools": [weather]}).text == (
        "Rain in Oslo"
    )


def test_token_counts_and_the_model_list(harness, client):
    assert client.models.count_tokens(**QUESTION).total_tokens == 10
    listed = [model.name for model in client.models.list()]
    assert listed[0] == "models/simulated-model"
    assert "models/gemini-2.5-flash" in listed


@pytest.mark.parametrize("call_tool", [False, True])
def test_replies_validate_against_the_sdks_types(stream, call_tool):
    response = healthy(request_for("gemini", stream=stream, with_tools=True), call_tool=call_tool)
    for document in events_of(response) if stream else [json.loads(body_of(response))]:
        assert genai.types.GenerateContentResponse.model_validate(document).candidates


def test_a_blocked_prompt_is_a_200(harness, ask):
    harness.inject("content_filter")
    (reply,) = ask()
    assert (reply.text, bool(reply.prompt_feedback.block_reason)) == (None, True)
