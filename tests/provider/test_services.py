"""How a declared service's requests are caught, answered and failed."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import httpx
import openai
import pytest
import requests
import responses
import respx
import urllib3
import vcr
from fastapi import FastAPI, Header

from pytest_llmfault import HarnessError, LLMFault, NotExercised, faults
from tests.service_clients import CLIENTS, answer, every_client

PAY = "https://pay.internal"
TARGET = "service/pay"


@pytest.fixture
def bank(llmfault):
    """The requests that the service has carried out."""
    done = []
    llmfault.service("pay", PAY, reply=lambda request: done.append(request) or {"n": len(done)})
    return done


@pytest.fixture
def loopback():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(201)
            self.end_headers()
            self.wfile.write(b'{"real": true}')

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@every_client
def test_a_function_is_given_the_request(llmfault, bank, send):
    sent = send("POST", f"{PAY}/refunds?why=late", json={"order": 7}, headers={"X-Key": "k"})
    assert answer(sent) == (200, {"n": 1})
    (request,) = bank
    assert (request.method, request.path, request.body) == ("POST", "/refunds", {"order": 7})
    assert (request.headers["x-KEY"], request.query) == ("k", {"why": "late"})
    (attempt,) = llmfault.history.attempts
    assert (attempt.provider, attempt.model, attempt.outcome) == ("service", "pay", "ok")
    assert llmfault.check() == []


@every_client
def test_an_asgi_application_answers_in_simulated_time(llmfault, send):
    app = FastAPI()

    @app.post("/refunds", status_code=201)
    async def refund(body: dict, x_key: str = Header()):
        await asyncio.sleep(2)
        return {**body, "key": x_key}

    llmfault.service("pay", PAY, reply=app)
    sent = send("POST", f"{PAY}/refunds", json={"order": 7}, headers={"X-Key": "k"})
    assert answer(sent) == (201, {"order": 7, "key": "k"})
    assert llmfault.clock.now == 2


@every_client
def test_a_loopback_server_is_contacted_only_when_it_would_do_the_work(loopback, llmfault, send):
    llmfault.service("pay", loopback.url)
    llmfault.inject("unavailable", "response_lost", target=TARGET)
    assert send("POST", loopback.url, json=1)[0] == 503
    assert llmfault.run(send, "POST", loopback.url, json=2).error
    assert answer(send("POST", loopback.url, json=3)) == (201, {"real": True})
    assert loopback.bodies == [b"2", b"3"]


@every_client
@pytest.mark.parametrize("upstream", ["auto", "live"])
def test_no_other_host_is_contacted(send, upstream):
    with LLMFault(upstream=upstream) as llmfault:
        llmfault.service("pay", "https://pay.invalid")
        with pytest.raises(HarnessError, match="Nothing answers GET /rates"):
            llmfault.run(send, "GET", "https://pay.invalid/rates")


FAILURES = {
    "connect_error": (0, 0, "ConnectError", "ClientConnectorError", "ConnectionError"),
    "connection_reset": (0, 0, "ReadError", "ClientOSError", "ConnectionError"),
    "connect_timeout": (5, 0, "ConnectTimeout", "ConnectionTimeoutError", "ConnectTimeout"),
    "hang": (5, 0, "ReadTimeout", "SocketTimeoutError", "ReadTimeout"),
    "response_lost": (5, 1, "ReadTimeout", "SocketTimeoutError", "ReadTimeout"),
    "stream_cut": (0, 1, "RemoteProtocolError", "ClientPayloadError", "ChunkedEncodingError"),
    "stream_stall": (5, 1, "ReadTimeout", "SocketTimeoutError", "ConnectionError"),
}


@pytest.mark.parametrize("kind", FAILURES)
@pytest.mark.parametrize("client", CLIENTS)
def test_a_broken_connection_raises_the_librarys_own_error(llmfault, bank, client, kind):
    seconds, done, *errors = FAILURES[kind]
    llmfault.inject(kind, target=TARGET)
    call = llmfault.run(CLIENTS[client], "POST", PAY, json={})
    assert type(call.error).__name__ == errors[{"aiohttp": 1, "requests": 2}.get(client, 0)]
    assert (call.duration, len(bank)) == (seconds, done)
    assert [(a.outcome, a.did_work) for a in call.attempts] == [("failed", bool(done))]


@every_client
def test_a_slow_service_does_the_work_although_the_client_gives_up(llmfault, bank, send):
    llmfault.inject(faults.latency(4), faults.latency(6), target=TARGET)
    assert llmfault.run(send, "POST", PAY, json={}).duration == 4
    late = llmfault.run(send, "POST", PAY, json={})
    assert (late.duration, late.error is not None, len(bank)) == (5, True, 2)


@every_client
@pytest.mark.parametrize("kind", ["malformed_body", "html_body", "trickle"])
def test_a_bad_body_is_not_json(llmfault, bank, send, kind):
    llmfault.inject(kind, target=TARGET)
    status, text = send("GET", PAY)
    assert status == 200
    with pytest.raises(json.JSONDecodeError):
        json.loads(text)


def test_the_retries_of_urllib3_meet_the_faults(llmfault, bank):
    session = requests.Session()
    retry = urllib3.Retry(total=3, status_forcelist=[429], allowed_methods=None)
    session.mount("https://", requests.adapters.HTTPAdapter(max_retries=retry))
    llmfault.inject(faults.rate_limit(retry_after=7), "connect_error", target=TARGET)
    assert llmfault.run(session.post, PAY, timeout=5).result().json() == {"n": 1}
    assert llmfault.history.waits == [7, 0]


def test_requests_opens_no_tunnel_through_a_proxy(llmfault, bank, loopback):
    assert requests.get(PAY, proxies={"https": loopback.url}, timeout=5).json() == {"n": 1}


def test_a_fault_without_a_target_passes_a_service_by(llmfault, bank):
    llmfault.inject(faults.bad_request(times=None))
    llmfault.inject("unavailable", target="service")
    assert [httpx.get(PAY).status_code for _ in range(2)] == [503, 200]
    with pytest.raises(openai.BadRequestError):
        openai.OpenAI().chat.completions.create(model="gpt-4o", messages=[])
    assert llmfault.history.metrics().attempts == 1
    assert [attempt.number for attempt in llmfault.history.attempts] == [1, 2, 3]


def test_the_longest_url_wins_and_ends_at_a_slash(llmfault):
    llmfault.service("shop", "https://api.internal:443", reply="shop")
    llmfault.service("pay", "https://API.internal/pay/", reply=["pay"])
    paths = ("/pay", "/pay/1", "/payroll")
    assert [httpx.get(f"https://api.internal{p}").json() for p in paths] == [
        ["pay"],
        ["pay"],
        "shop",
    ]


def test_a_function_may_be_async_and_may_return_a_response(llmfault):
    async def handle(request):
        return httpx.Response(404, json=request.body)

    llmfault.service("pay", PAY, reply=handle)
    assert answer(CLIENTS["requests"]("POST", PAY, data={"a": "1"})) == (404, {"a": "1"})
    assert llmfault.history.attempts[0].fault is None


def mocked_by_respx():
    with respx.mock:
        respx.get(f"{PAY}/rates").respond(json={"mock": True})
        yield lambda: httpx.get(f"{PAY}/rates")


def mocked_by_responses():
    with responses.RequestsMock() as mock:
        mock.get(f"{PAY}/rates", json={"mock": True})
        yield lambda: requests.get(f"{PAY}/rates", timeout=5)


def mocked_by_a_transport():
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json={"mock": True}))
    yield lambda: httpx.Client(transport=transport).get(f"{PAY}/rates")


def mocked_by_an_application():
    app = FastAPI()
    app.get("/rates")(lambda: {"mock": True})
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app))
    yield lambda: client.get(f"{PAY}/rates")


@pytest.mark.parametrize(
    "mocked",
    [mocked_by_respx, mocked_by_responses, mocked_by_a_transport, mocked_by_an_application],
)
def test_the_tests_own_mock_answers_beneath_the_faults(llmfault, mocked):
    llmfault.service("pay", PAY)
    llmfault.inject("unavailable", target=TARGET)
    for get in mocked():
        assert llmfault.run(get).result().status_code == 503
        assert llmfault.run(get).result().json() == {"mock": True}


@every_client
@pytest.mark.current_sdks  # vcrpy 6 knows no httpx2, and connects before it replays a new episode.
def test_a_cassette_answers(loopback, tmp_path, send):
    path = tmp_path / "pay.yaml"
    with vcr.use_cassette(path):
        requests.post(f"{loopback.url}/refunds", json=1, timeout=5)
    path.write_text(path.read_text().replace(loopback.url, "https://pay.invalid"))
    with LLMFault(cassette=path) as llmfault:
        llmfault.service("pay", "https://pay.invalid")
        assert answer(send("POST", "https://pay.invalid/refunds", json=1)) == (201, {"real": True})
    with vcr.use_cassette(path, record_mode="new_episodes"), LLMFault() as llmfault:
        llmfault.service("pay", "https://pay.invalid")
        assert answer(send("POST", "https://pay.invalid/refunds", json=1)) == (201, {"real": True})
        with pytest.raises(HarnessError, match="never contacted"):
            llmfault.run(send, "POST", "https://pay.invalid/other", json=1)


def test_aiohttps_total_timeout_holds(llmfault, bank):
    async def get():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=9)) as session:
            await session.get(PAY)

    llmfault.inject("hang", target=TARGET)
    call = llmfault.run(get)
    assert (type(call.error), call.duration) == (TimeoutError, 9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("pay/v1", PAY), "plain name"),
        (("pay", "pay.internal"), "must be a scheme, a host"),
        ((PAY, "pay"), "plain name"),
        (("other", PAY), "declared already, as 'pay'"),
    ],
)
def test_bad_declarations_are_refused(llmfault, bank, arguments, message):
    with pytest.raises(ValueError, match=message):
        llmfault.service(*arguments)


def test_a_models_fault_is_refused(llmfault, bank):
    with pytest.raises(ValueError, match="only a model fails in that way"):
        llmfault.inject("max_tokens", target=TARGET)


def test_a_misspelt_name_is_pointed_out():
    harness = LLMFault()
    harness.service("refunds", PAY, reply={})
    harness.inject("hang", target="service/refund")
    with pytest.raises(NotExercised, match="Did you mean 'refunds'"), harness:
        httpx.get(PAY)
