"""Requests made with aiohttp itself."""

import asyncio
import json
from contextlib import ExitStack, suppress

import aiohttp
import openai
import pytest
import vcr

from pytest_llmfault import LLMFault, SpecViolation, faults, specs
from pytest_llmfault._model.catalogue import plain_faults
from tests.sdks import achat, completion, httpx, user

BASE = "https://api.openai.com/v1"
BODY = {"model": "gpt-4o", "messages": user("Hi")}
STREAMED = {**BODY, "stream": True}


async def ask(base=BASE, **options):
    async with aiohttp.ClientSession(raise_for_status=True, **options) as session:
        response = await session.post(f"{base}/chat/completions", json=BODY)
        return (await response.json())["choices"][0]["message"]["content"]


async def stream(base=BASE, **options):
    async with aiohttp.ClientSession(raise_for_status=True, **options) as session:
        response = await session.post(f"{base}/chat/completions", json=STREAMED)
        async for line in response.content:
            if line.startswith(b"data: {"):
                for choice in json.loads(line[6:])["choices"]:
                    if text := choice["delta"].get("content"):
                        yield text


async def get(url):
    async with aiohttp.request("GET", url) as response:
        return await response.json()


def test_a_healthy_reply_plain_and_streamed(llmfault):
    assert llmfault.run(ask).result()
    assert len(llmfault.run(stream).result()) > 2
    assert [attempt.outcome for attempt in llmfault.history.attempts] == ["ok", "ok"]
    llmfault.check(strict=True)


@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("fault", plain_faults(), ids=lambda fault: fault.kind)
def test_every_fault_plays_as_it_does_for_httpx(fault, streamed):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"required": ["x"]}}}
    request = {"json": {**BODY, "stream": streamed, "tools": [tool]}}
    request["url"] = f"{BASE}/chat/completions"

    async def through_aiohttp():
        timeout = aiohttp.ClientTimeout(sock_connect=3, sock_read=30)
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("POST", timeout=timeout, **request) as response:
                yield response.status
                async for data in response.content.iter_any():
                    yield data
                yield "whole"

    async def through_httpx():
        client = httpx.AsyncClient(timeout=httpx.Timeout(30, connect=3))
        with suppress(httpx.TransportError):
            async with client.stream("POST", **request) as response:
                yield response.status_code
                async for data in response.aiter_raw():
                    yield data
                yield "whole"

    def outcome(send):
        with LLMFault() as harness:
            harness.inject(fault)
            call = harness.run(send)
        (attempt,) = harness.history.attempts
        # The bytes themselves hold the time of day.
        seen = [len(item) if isinstance(item, bytes) else item for item in call.value]
        return seen, type(call.error), call.duration, attempt.outcome, attempt.closed

    assert outcome(through_aiohttp) == outcome(through_httpx)


@pytest.mark.parametrize(
    ("fault", "error", "seconds"),
    [
        ("connect_error", aiohttp.ClientConnectorError, 0),
        ("connect_timeout", aiohttp.ConnectionTimeoutError, 3),
        ("connection_reset", aiohttp.ClientOSError, 0),
        ("hang", aiohttp.SocketTimeoutError, 30),
        ("stream_stall", aiohttp.SocketTimeoutError, 30),
        ("stream_cut", aiohttp.ClientPayloadError, 0),
        ("unavailable", aiohttp.ClientResponseError, 0),
    ],
)
@pytest.mark.parametrize("send", [ask, stream])
def test_the_exceptions_are_aiohttps_own(llmfault, send, fault, error, seconds):
    llmfault.inject(fault)
    call = llmfault.run(send, timeout=aiohttp.ClientTimeout(connect=3, sock_read=30))
    assert (type(call.error), call.duration) == (error, seconds)
    assert str(call.error)


def test_the_chunks_before_a_cut_arrive_however_slow_the_reader(llmfault):
    async def slowly():
        async for text in stream():
            yield text
            await asyncio.sleep(1)

    llmfault.inject(faults.stream_cut(after=2))
    assert len(llmfault.run(slowly).value) == 2


@pytest.mark.parametrize("fault", ["hang", "connect_timeout", "stream_stall", "trickle"])
def test_the_total_timeout_ends_any_wait(llmfault, fault):
    llmfault.inject(fault)
    call = llmfault.run(stream, timeout=aiohttp.ClientTimeout(total=4))
    assert (type(call.error), call.duration) == (TimeoutError, 4)
    llmfault.check(specs.Timeouts(total=4), strict=True)


def test_no_timeout_is_found(llmfault):
    llmfault.inject("hang")
    llmfault.run(ask, timeout=aiohttp.ClientTimeout())
    with pytest.raises(SpecViolation, match="no-timeout"):
        llmfault.check()


def test_giving_up_on_one_read_does_not_shorten_the_silence(llmfault):
    async def poll():
        url, timeout = f"{BASE}/chat/completions", aiohttp.ClientTimeout(sock_read=10)
        async with aiohttp.request("POST", url, json=STREAMED, timeout=timeout) as response:
            while not response.content.exception():
                with suppress(TimeoutError):
                    await asyncio.wait_for(response.content.readany(), 3)

    llmfault.inject("stream_stall")
    assert llmfault.run(poll).duration == 10


def test_closing_the_session_ends_a_read_and_frees_the_stream(llmfault):
    async def abandon():
        async with aiohttp.ClientSession() as session:
            response = await session.post(f"{BASE}/chat/completions", json=STREAMED)
            reading = asyncio.create_task(response.read())
            await asyncio.sleep(1)
        await reading

    llmfault.inject("stream_stall")
    call = llmfault.run(abandon)
    assert (type(call.error), call.duration) == (aiohttp.ClientConnectionError, 1)
    assert call.attempts[0].closed


def test_retries_in_a_middleware_are_seen(llmfault):
    async def retry(request, handler):
        response = await handler(request)
        if response.ok:
            return response
        await asyncio.sleep(int(response.headers["Retry-After"]))
        return await handler(request)

    llmfault.inject(faults.rate_limit(retry_after=7))
    assert llmfault.run(ask, middlewares=[retry]).result()
    assert llmfault.history.waits == [7]
    llmfault.check(strict=True)


def test_other_traffic_is_untouched(server, llmfault):
    async def pieces():
        yield b'{"to": "support", '
        yield b'"text": "Hi"}'

    async def post():
        url, headers = f"{server.url}/v1/messages", {"content-length": "31"}
        async with aiohttp.request("POST", url, data=pieces(), headers=headers) as response:
            return response.status

    assert llmfault.run(get, f"{server.url}/orders").result()
    assert llmfault.run(post).result() == 200
    assert (server.seen, llmfault.history.attempts) == (["/orders", "/v1/messages"], [])


def test_the_model_list_is_answered_and_the_rest_refused(provider):
    with LLMFault() as harness:
        assert harness.run(get, f"{provider.url}/v1/models").result()["data"]
        with pytest.raises(AssertionError, match=r"Refused GET .*/v1/files"):
            harness.run(get, f"{provider.url}/v1/files")
    assert provider.seen == []


def test_live_replies_take_faults_and_pass_a_middleware_once(provider):
    async def sign(request, handler):
        request.headers.add("x-signature", "signed")
        return await handler(request)

    with LLMFault(upstream="live") as harness:
        harness.inject(faults.stream_cut(after=1))
        assert harness.run(stream, provider.url).value == ["from "]
        assert harness.run(ask, provider.url, middlewares=[sign]).result() == "from the server"
    assert provider.headers.get_all("x-signature") == ["signed"]


@pytest.mark.current_sdks
def test_a_live_request_through_the_sdks_aiohttp_transport_counts_once(provider):
    async def through_sdk():
        async with openai.DefaultAioHttpClient() as client:
            return await achat(base_url=provider.url, http_client=client)

    with LLMFault(upstream="live") as harness:
        assert harness.run(through_sdk).result() == "from the server"
    assert len(harness.history.attempts) == 1


def test_our_own_cassette_records_and_replays(provider, tmp_path):
    for record in ("once", "none"):
        with LLMFault(cassette=tmp_path / "c.yaml", record=record) as harness:
            assert harness.run(stream, provider.url).result() == ["from ", "the ", "server"]
    assert len(provider.seen) == 1


def test_a_respx_route_answers(respx_mock, llmfault):
    respx_mock.post(f"{BASE}/chat/completions").respond(json=completion("routed"))
    assert llmfault.run(ask).result() == "routed"


@pytest.mark.parametrize("order", [1, -1], ids=["vcr-first", "vcr-last"])
def test_vcr_neither_records_a_fault_nor_spends_an_entry_on_one(provider, server, tmp_path, order):
    for mode in ("once", "none"):
        harness = LLMFault()
        with ExitStack() as exits:
            tape = vcr.use_cassette(str(tmp_path / "c.yaml"), record_mode=mode)
            entered = [exits.enter_context(manager) for manager in [tape, harness][::order]]
            harness.inject("unavailable", faults.stream_cut(after=2))
            calls = [harness.run(stream, provider.url) for _ in range(3)]
            assert [len(call.value) for call in calls] == [0, 2, 3]
            assert harness.run(get, f"{server.url}/orders").result()
            assert [r["status"]["code"] for r in entered[::order][0].responses] == [200, 200]
    assert (len(provider.seen), len(server.seen)) == (1, 1)


def test_a_tape_made_without_the_harness_matches_on_its_body(provider, tmp_path):
    tape = {"path": str(tmp_path / "c.yaml"), "match_on": ["uri", "body"]}
    with vcr.use_cassette(**tape):
        asyncio.run(ask(provider.url))
    with vcr.use_cassette(**tape), LLMFault() as harness:
        assert harness.run(ask, provider.url).result() == "from the server"
        with pytest.raises(AssertionError, match="vcrpy cassette has no such request"):
            harness.run(ask, provider.url)
    assert len(provider.seen) == 1


def test_a_vcr_miss_on_other_traffic_is_vcrs_own_error(server, tmp_path, llmfault):
    with vcr.use_cassette(str(tmp_path / "c.yaml"), record_mode="none"):
        call = llmfault.run(get, f"{server.url}/catalogue/models")
    assert isinstance(call.error, vcr.errors.CannotOverwriteExistingCassetteException)
    assert server.seen == []
