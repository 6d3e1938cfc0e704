"""For every fault, API and mode, the real SDK sees the same in process as through the socket."""

import anthropic
import openai
import pytest

from pytest_llmfault import _wire, faults
from tests.transports.server.oracle import FAULTS, observe
from tests.wire.support import BODIES, TOOLS, Way, request_for

WAYS = [
    Way(api, stream, is_async)
    for api in ("chat", "responses", "embeddings", "messages")
    for stream in (False, True)
    for is_async in (False, True)
    if not (stream and api == "embeddings")
]
QUICK_WAYS = [Way("chat", stream=True), Way("messages", is_async=True)]
QUICK_FAULTS = [
    faults.ok(),
    faults.rate_limit(retry_after=7),
    faults.connect_error(),
    faults.connection_reset(),
    faults.stream_cut(),
    faults.stream_error(),
    faults.stream_stall(),
    faults.stream_truncated(),
    faults.trickle(0.02),
]


def cases():
    for way in WAYS:
        request = request_for(way.api, stream=way.stream, with_tools=way.api in TOOLS)
        for fault in FAULTS:
            if _wire.why_inapplicable(request, fault) is None:
                marks = [] if way in QUICK_WAYS and fault in QUICK_FAULTS else [pytest.mark.slow]
                marks += [pytest.mark.current_sdks] if way.api == "responses" else []
                yield pytest.param(way, fault, marks=marks, id=f"{way}-{fault!r}")


def asker(way):
    fields = BODIES[way.api] | ({"tools": TOOLS[way.api]} if way.api in TOOLS else {})
    fields |= {"stream": True} if way.stream else {}
    clients = {
        openai: (openai.OpenAI, openai.AsyncOpenAI),
        anthropic: (anthropic.Anthropic, anthropic.AsyncAnthropic),
    }

    def connect(url, timeout):
        url = f"{url}/v1" if url and way.sdk is openai else url
        return clients[way.sdk][way.is_async](base_url=url, timeout=timeout, max_retries=0)

    def create(client):
        resource = client.chat.completions if way.api == "chat" else getattr(client, way.api)
        return resource.create(**fields)

    def ask(url, timeout, delivered):
        with connect(url, timeout) as client:
            result = create(client)
            delivered.extend(result if way.stream else [result])

    async def ask_async(url, timeout, delivered):
        async with connect(url, timeout) as client:
            result = await create(client)
            if way.stream:
                async for event in result:
                    delivered.append(event)
            else:
                delivered.append(result)

    return ask_async if way.is_async else ask


@pytest.mark.parametrize(("way", "fault"), list(cases()))
def test_the_sdk_sees_the_same_both_ways(way, fault):
    ask = asker(way)
    assert observe(ask, fault, served=True) == observe(ask, fault, served=False)


def test_the_comparison_tells_faults_apart():
    ask = asker(Way("chat", stream=True))
    chosen = (
        faults.ok(),
        faults.rate_limit(retry_after=7),
        faults.stream_cut(),
        faults.stream_error(),
    )
    healthy, limited, cut, errored = (observe(ask, fault, served=True) for fault in chosen)
    assert healthy.exception is None
    assert (limited.exception, limited.headers["retry-after"]) == (openai.RateLimitError, "7")
    assert 0 < len(cut.delivered) < len(healthy.delivered)
    assert errored.exception is openai.APIError is not cut.exception
