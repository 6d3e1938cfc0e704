"""google-genai sees the same in process as through the socket, and finds the server by itself."""

import os
from unittest import mock

import pytest

from pytest_llmfault import _wire
from tests.sdks import httpx
from tests.transports.server.oracle import FAULTS, observe
from tests.wire.support import request_for

genai = pytest.importorskip("google.genai")

AFTER_CONNECTING = {httpx.ConnectError: httpx.ReadError, httpx.ConnectTimeout: httpx.ReadTimeout}
TOOLS = [{"function_declarations": [{"name": "weather", "parameters": {"type": "OBJECT"}}]}]
QUESTION = {"model": "gemini-test", "contents": "Hi", "config": {"tools": TOOLS}}
APPLICABLE = [
    fault
    for fault in FAULTS
    if _wire.why_inapplicable(request_for("gemini", with_tools=True), fault) is None
]


def asker(stream, is_async):
    def connect(url, timeout):
        return genai.Client(http_options={"base_url": url, "timeout": int(timeout * 1000)})

    def content(response):
        return response.model_dump(exclude={"sdk_http_response"}, exclude_none=True)

    def ask(url, timeout, delivered):
        with connect(url, timeout) as client:
            if stream:
                delivered.extend(map(content, client.models.generate_content_stream(**QUESTION)))
            else:
                delivered.append(content(client.models.generate_content(**QUESTION)))

    async def ask_async(url, timeout, delivered):
        owner = connect(url, timeout)  # closes its connections when it is collected
        async with owner.aio as client:
            if stream:
                async for response in await client.models.generate_content_stream(**QUESTION):
                    delivered.append(content(response))
            else:
                delivered.append(content(await client.models.generate_content(**QUESTION)))

    return ask_async if is_async else ask


@pytest.mark.slow
@pytest.mark.parametrize("fault", APPLICABLE, ids=repr)
@pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_the_sdk_sees_the_same_both_ways(monkeypatch, is_async, stream, fault):
    # On aiohttp it tries a lost connection again, after a random 1 to 10 seconds.
    monkeypatch.setattr("random.randint", min)
    ask = asker(stream, is_async)
    expected = observe(ask, fault, served=False)
    # It passes httpx's errors on, and a socket's faults all come after the connect.
    expected.exception = AFTER_CONNECTING.get(expected.exception, expected.exception)
    assert observe(ask, fault, served=True) == expected


def test_the_environment_points_it_at_the_server(llmfault):
    llmfault.reply(lambda request: request.host)
    with (
        llmfault.serve() as server,
        mock.patch.dict(os.environ, server.env),
        genai.Client() as client,
    ):
        assert server.url == f"http://{client.models.generate_content(**QUESTION).text}"
