"""An error response holds its connection until it is read or closed, as any other does."""

import asyncio

import aiohttp
import anthropic
import httpx
import httpx2
import openai
import pytest
import requests

from tests.specs.apps import found, user

URL = "https://api.openai.com/v1/chat/completions"
LEAKED = ["stream-leaked"]

any_request = pytest.mark.parametrize("stream", [True, False], ids=["events", "JSON"])
either_httpx = pytest.mark.parametrize("library", [httpx, httpx2], ids=["httpx", "httpx2"])


def body(stream=True):
    return {"model": "gpt-4o", "messages": user("Hi"), "stream": stream}


@any_request
@either_httpx
@pytest.mark.parametrize(("ending", "rules"), [(None, LEAKED), ("read", []), ("close", [])])
def test_httpx(llmfault, library, stream, ending, rules):
    client = library.Client()

    def ask():
        response = client.send(client.build_request("POST", URL, json=body(stream)), stream=True)
        if ending:
            getattr(response, ending)()
        return response.status_code

    llmfault.inject("rate_limit")
    assert llmfault.run(ask).result() == 429
    assert found(llmfault) == rules


@either_httpx
@pytest.mark.parametrize(("ending", "rules"), [(None, LEAKED), ("aread", []), ("aclose", [])])
def test_async_httpx(llmfault, library, ending, rules):
    client = library.AsyncClient()

    async def ask():
        response = await client.send(client.build_request("POST", URL, json=body()), stream=True)
        if ending:
            await getattr(response, ending)()
        return response.status_code

    llmfault.inject("unavailable")
    assert llmfault.run(ask).result() == 503
    assert found(llmfault) == rules


@any_request
@pytest.mark.parametrize(("ending", "rules"), [(None, LEAKED), ("json", []), ("close", [])])
def test_requests(llmfault, stream, ending, rules):
    def ask():
        response = requests.post(URL, json=body(stream), stream=True, timeout=30)
        if ending:
            getattr(response, ending)()
        response.raise_for_status()

    llmfault.inject("rate_limit")
    assert isinstance(llmfault.run(ask).error, requests.HTTPError)
    assert found(llmfault) == rules


def test_aiohttp_frees_the_connection_of_a_short_body_by_itself(llmfault):
    async def post():
        async with aiohttp.ClientSession() as session:
            call = await llmfault.arun(session.post, URL, json=body())
            assert (call.value.status, call.value.connection) == (429, None)
            assert found(llmfault) == []

    llmfault.inject("rate_limit")
    asyncio.run(post())


@pytest.mark.parametrize(
    "ask",
    [
        lambda: openai.OpenAI().chat.completions.create(**body()),
        lambda: openai.AsyncOpenAI().chat.completions.create(**body()),
        lambda: anthropic.Anthropic().messages.create(**body(), max_tokens=9),
        lambda: anthropic.AsyncAnthropic().messages.create(**body(), max_tokens=9),
    ],
    ids=["openai", "async openai", "anthropic", "async anthropic"],
)
def test_an_sdk_closes_each_error_that_it_retries_or_raises(llmfault, ask):
    llmfault.outage()
    assert len(llmfault.run(ask).attempts) == 3
    assert found(llmfault) == []
