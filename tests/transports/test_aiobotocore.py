"""aiobotocore pins botocore, so it is tested only in an environment that has it."""

import asyncio

import pytest

from pytest_llmfault import faults

aiobotocore_session = pytest.importorskip("aiobotocore.session")
exceptions = pytest.importorskip("botocore.exceptions")

ASKED = {
    "modelId": "amazon.nova-lite-v1:0",
    "messages": [{"role": "user", "content": [{"text": "Hi"}]}],
}


async def ask(stream):
    async with aiobotocore_session.get_session().create_client("bedrock-runtime") as client:
        if not stream:
            return (await client.converse(**ASKED))["output"]["message"]["content"][0]["text"]
        events = (await client.converse_stream(**ASKED))["stream"]
        deltas = [event.get("contentBlockDelta") async for event in events]
        return "".join(delta["delta"]["text"] for delta in deltas if delta)


@pytest.mark.parametrize("stream", [False, True])
def test_its_retries_are_the_sdks(llmfault, stream):
    llmfault.inject("rate_limit", "hang")
    assert "and ends" in asyncio.run(ask(stream))
    assert [attempt.sdk_retry for attempt in llmfault.history.attempts] == [0, 1, 2]


def test_errors(llmfault):
    llmfault.inject("context_overflow", faults.stream_error(after=2))
    with pytest.raises(exceptions.ClientError, match="Input is too long"):
        asyncio.run(ask(False))
    with pytest.raises(exceptions.EventStreamError, match="serviceUnavailableException"):
        asyncio.run(ask(True))
