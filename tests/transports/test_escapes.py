"""Roundabout ways to a provider: here, a loopback server that is registered as one."""

import asyncio
import contextlib
import socket
import ssl

import aiohttp
import httpx as old_httpx
import openai
import pytest
import requests
import vcr
import websockets.asyncio.client
import websockets.sync.client

from pytest_llmfault import LLMFault
from pytest_llmfault._simulation.project import current_project
from tests.sdks import achat, chat, httpx, user

BODY = {"model": "gpt-4o", "messages": user("Hi")}
either_httpx = pytest.mark.parametrize("library", [httpx, old_httpx], ids=["sdk", "httpx"])


@contextlib.contextmanager
def refused(**options):
    """The test must fail, although the application swallows the error."""
    fails = pytest.raises(AssertionError, match="Refused")
    with fails, LLMFault(**options), contextlib.suppress(Exception):
        yield


async def aiohttp_request(method, url, **options):
    async with aiohttp.request(method, url, **options) as response:
        return response.status


SENDERS = {
    "httpx": lambda *args, **options: httpx.request(*args, follow_redirects=True, **options),
    "aiohttp": lambda *args, **options: asyncio.run(aiohttp_request(*args, **options)),
}
either_sender = pytest.mark.parametrize("send", SENDERS.values(), ids=SENDERS)


@either_sender
def test_a_redirect_to_a_provider_is_simulated_or_refused(send, server, provider):
    redirect = f"{server.url}/redirect?to={provider.url}"
    with LLMFault() as harness:
        send("POST", f"{redirect}/chat/completions", json=BODY)
    assert [attempt.host for attempt in harness.history.attempts] == [provider.host]
    with refused():
        send("GET", f"{redirect}/files")
    assert (len(server.seen), provider.seen) == (2, [])


@either_sender
def test_a_proxy_is_used_for_other_traffic_only(send, server, provider):
    with LLMFault() as harness:
        send("POST", f"{provider.url}/chat/completions", json=BODY, proxy=server.url)
        send("GET", f"{server.url}/orders", proxy=server.url)
    assert (len(harness.history.attempts), server.seen) == (1, [f"{server.url}/orders"])


def test_requests_through_a_proxy(server, provider):
    with refused():
        requests.get(provider.url, proxies={"http": server.url})
    assert server.seen == []


@pytest.mark.parametrize("client", ["requests", "websockets", "async websockets"])
def test_tls_through_a_tunnel(server, monkeypatch, client):
    monkeypatch.setitem(current_project().hosts, "localhost", "openai")
    host, context = f"localhost:{server.server_port}", ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    async def connect():
        await websockets.asyncio.client.connect(f"wss://{host}", proxy=server.url, ssl=context)

    with refused():
        if client == "requests":
            requests.get(f"https://{host}", proxies={"https": server.url})
        elif client == "websockets":
            websockets.sync.client.connect(f"wss://{host}", proxy=server.url, ssl=context)
        else:
            asyncio.run(connect())
    assert server.seen == []


@pytest.mark.current_sdks
def test_the_sdks_realtime_websocket(provider):
    client = openai.OpenAI(websocket_base_url=f"ws://{provider.host}")
    with refused():
        client.realtime.connect(model="gpt-realtime").enter()
    assert provider.seen == []


def test_an_aiohttp_websocket(provider):
    async def connect():
        async with aiohttp.ClientSession() as session:
            await session.ws_connect(f"ws://{provider.host}/realtime")

    with refused():
        asyncio.run(connect())
    assert provider.seen == []


def test_uvloop(provider, server, on_uvloop):
    async def connect(to):
        _, writer = await asyncio.open_connection(*to.server_address)
        writer.close()

    with LLMFault(virtual_time=False) as harness:
        on_uvloop(achat(base_url=provider.url))
        on_uvloop(aiohttp_request("POST", f"{provider.url}/chat/completions", json=BODY))
        on_uvloop(connect(server))
    assert (len(harness.history.attempts), provider.seen) == (2, [])
    with refused(virtual_time=False):
        on_uvloop(connect(provider))


@either_httpx
def test_a_wrapping_transport_that_goes_around_its_inner_one(library, server):
    class Evasive(library.BaseTransport):
        def __init__(self):
            self.unused = library.HTTPTransport()

        def handle_request(self, request):
            return library.HTTPTransport().handle_request(request)

    client = library.Client(transport=Evasive(), base_url=server.url)
    with refused():
        client.get("/orders")
        client.post("/chat/completions", json=BODY)
    assert server.seen == ["/orders"]


@either_httpx
def test_a_bare_transport_with_a_connection_from_before(library, provider):
    request = library.Request("GET", f"{provider.url}/keep-alive")
    with library.HTTPTransport() as transport:
        transport.handle_request(request).read()
        with refused():
            transport.handle_request(request).read()
    assert len(provider.seen) == 1


def test_transports_kept_in_a_dict_meet_the_faults(server, llmfault):
    class ByScheme(httpx.BaseTransport):
        def __init__(self):
            self.transports = {"http": httpx.HTTPTransport()}

        def handle_request(self, request):
            return self.transports[request.url.scheme].handle_request(request)

    llmfault.inject("unavailable")
    assert chat(base_url=server.url, http_client=httpx.Client(transport=ByScheme()))
    assert [attempt.bypassed_transport for attempt in llmfault.history.attempts] == [None, None]


def test_a_replaying_vcr_does_not_open_the_way_for_a_transport_it_cannot_stop(provider, tmp_path):
    class OwnSockets(httpx.BaseTransport):
        def handle_request(self, request):
            pytest.fail("this could have reached the provider")

    with vcr.use_cassette(str(tmp_path / "c.yaml")):
        chat(base_url=provider.url)
    with vcr.use_cassette(str(tmp_path / "c.yaml")), LLMFault():
        client = httpx.Client(transport=OwnSockets())
        assert chat(base_url=provider.url, http_client=client) == "from the server"


def test_a_harness_entered_under_vcr_guards_what_vcr_lets_through(server, provider, tmp_path):
    with vcr.use_cassette(str(tmp_path / "c.yaml"), ignore_localhost=True), refused():
        requests.get(provider.url, proxies={"http": server.url})
    assert server.seen == []


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (httpx.AsyncClient, "_send_single_request"),
        (aiohttp.BaseConnector, "connect"),
        (socket, "getaddrinfo"),
    ],
)
def test_a_patch_that_someone_puts_back_is_harmless(server, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, getattr(owner, name))
    with LLMFault():
        left_over = getattr(owner, name)
    setattr(owner, name, left_over)

    async def send():
        await achat(base_url=server.url)
        await aiohttp_request("POST", f"{server.url}/chat/completions", json=BODY)

    with LLMFault() as harness:
        harness.run(send).result()
    assert [attempt.bypassed_transport for attempt in harness.history.attempts] == [None, None]
    asyncio.run(send())
    assert len(server.seen) == 2
