"""Which traffic is intercepted, which is left alone, and which is refused."""

import socket
import sys

import anthropic
import fastapi
import httpx as old_httpx
import openai
import pytest
from fastapi.testclient import TestClient

from pytest_llmfault import LLMFault, faults
from tests.sdks import achat, chat, claude, completion, httpx, user

AT_IMPORT_TIME = openai.OpenAI()


def statuses(harness):
    return [attempt.status for attempt in harness.history.attempts]


@pytest.mark.parametrize(
    "make_client",
    [
        lambda: AT_IMPORT_TIME,
        lambda: AT_IMPORT_TIME.with_options(timeout=3),
        lambda: openai.OpenAI(http_client=httpx.Client()),
        lambda: openai.OpenAI(http_client=old_httpx.Client()),
    ],
)
def test_any_client_is_intercepted(llmfault, make_client):
    llmfault.inject("unavailable")
    assert chat(client=make_client())
    assert statuses(llmfault) == [503, 200]


@pytest.mark.current_sdks
def test_the_sdks_aiohttp_transport(llmfault):
    async def ask():
        async with openai.AsyncOpenAI(http_client=openai.DefaultAioHttpClient()) as client:
            return await achat(client=client)

    llmfault.inject("unavailable")
    assert llmfault.run(ask).result()
    assert statuses(llmfault) == [503, 200]


def test_event_hooks_see_the_faults(llmfault):
    seen = []
    client = httpx.Client(event_hooks={"response": [lambda r: seen.append(r.status_code)]})
    llmfault.inject("unavailable")
    chat(http_client=client)
    assert seen == [503, 200]


def test_a_local_service_is_untouched(server, llmfault):
    client = httpx.Client(base_url=server.url)
    client.post("/orders", json={"model": "T", "messages": []}).raise_for_status()
    client.post("/v1/messages", json={"to": "support", "text": "Hi"}).raise_for_status()
    client.get("/models").raise_for_status()
    assert (server.seen, statuses(llmfault)) == (["/orders", "/v1/messages", "/models"], [])


def test_an_application_that_serves_the_api_itself_is_untouched(llmfault):
    app = fastapi.FastAPI()
    app.post("/v1/chat/completions")(lambda: completion(chat().upper()))
    body = {"model": "gateway", "messages": user("Hi")}
    call = llmfault.run(TestClient(app).post, "/v1/chat/completions", json=body)
    assert call.result().status_code == 200
    assert [attempt.model for attempt in call.attempts] == ["gpt-4o"]


def test_live_replies_take_faults_too(server):
    with LLMFault(upstream="live") as harness:
        harness.inject("unavailable", faults.stream_cut())
        assert chat(base_url=server.url, timeout=5) == "from the server"
    assert server.seen == ["/chat/completions"]
    assert harness.history.attempts[-1].source == "live"


@pytest.mark.parametrize("sdk", [openai.OpenAI, anthropic.Anthropic])
def test_what_cannot_be_simulated_is_refused_even_if_swallowed(sdk, provider):
    def upload():
        try:
            sdk(base_url=provider.url).get("/v1/files", cast_to=object)
        except Exception:
            return

    with pytest.raises(AssertionError, match=f"Refused GET {provider.host}/v1/files"), LLMFault():
        upload()
    assert provider.seen == []


@pytest.mark.current_sdks
def test_token_counts_and_model_lists_get_plain_answers(llmfault):
    count = anthropic.Anthropic().messages.count_tokens(model="claude-x", messages=user("Hi"))
    assert count.input_tokens > 0
    assert openai.OpenAI().models.list().data
    assert statuses(llmfault) == []


def test_every_patch_is_undone_after_a_failure():
    def patched():
        return (
            httpx.Client._send_single_request,
            old_httpx.AsyncClient._send_single_request,
            sys.modules[f"{httpx.__name__}._transports.default"].create_ssl_context,
            socket.getaddrinfo,
            socket.socket.connect,
        )

    before = patched()
    with pytest.raises(ZeroDivisionError), LLMFault():  # noqa: PT012
        assert not set(patched()) & set(before)
        _ = 1 / 0
    assert patched() == before


def test_the_innermost_harness_answers(llmfault):
    llmfault.reply("outer")
    with LLMFault() as inner:
        inner.reply("inner")
        assert claude() == "inner"
    assert claude() == "outer"


class Retrying(httpx.BaseTransport):
    def __init__(self):
        self.wrapped = httpx.HTTPTransport()

    def handle_request(self, request):
        response = self.wrapped.handle_request(request)
        return self.wrapped.handle_request(request) if response.is_error else response


class RetryingThroughSuper(httpx.HTTPTransport):
    def handle_request(self, request):
        response = super().handle_request(request)
        return super().handle_request(request) if response.is_error else response


class RetryingThroughClient(httpx.BaseTransport):
    def __init__(self):
        self.client = httpx.Client()

    def handle_request(self, request):
        response = self.client.send(request)
        return self.client.send(request) if response.is_error else response


@pytest.mark.parametrize("make", [Retrying, RetryingThroughSuper, RetryingThroughClient])
def test_retries_inside_a_custom_transport_are_seen(make):
    transport = make()
    for _ in range(2):
        with LLMFault() as harness:
            harness.inject("unavailable")
            assert chat(http_client=httpx.Client(transport=transport), max_retries=0)
        assert statuses(harness) == [503, 200]
    assert type(transport) is make


def test_retries_inside_an_async_transport_are_seen(llmfault):
    class Transport(httpx.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            response = await super().handle_async_request(request)
            return await super().handle_async_request(request) if response.is_error else response

    llmfault.inject("unavailable")
    client = httpx.AsyncClient(transport=Transport())
    assert llmfault.run(achat, http_client=client, max_retries=0).result()
    assert statuses(llmfault) == [503, 200]


@pytest.mark.parametrize(
    ("ask", "client", "transport"),
    [
        (chat, httpx.Client, httpx.HTTPTransport),
        (achat, httpx.AsyncClient, httpx.AsyncHTTPTransport),
    ],
)
def test_a_standard_transport_retries_failed_connects_only(llmfault, ask, client, transport):
    options = {"http_client": client(transport=transport(retries=3)), "max_retries": 0}
    llmfault.inject("connect_timeout", faults.connect_error(times=3), "connection_reset")
    assert [len(llmfault.run(ask, **options).attempts) for _ in range(2)] == [4, 1]
    assert llmfault.history.waits == [0, 0.5, 1]


def test_a_transport_that_cannot_be_seen_into_is_named(llmfault):
    class Sealed(httpx.BaseTransport):
        def handle_request(self, request):
            pytest.fail("this could have reached the provider")

    llmfault.inject("unavailable")
    assert chat(http_client=httpx.Client(transport=Sealed()))
    assert "Sealed" in llmfault.history.timeline()
