"""The test's own mocks answer the healthy requests, whichever starts first."""

import json
from contextlib import ExitStack

import httpx as old_httpx
import openai
import pytest
import respx
import vcr

from pytest_llmfault import LLMFault, faults
from tests.sdks import achat, chat, completion, httpx

URL = "https://api.openai.com/v1/chat/completions"
sync_and_async = pytest.mark.parametrize("ask", [chat, achat])
either_order = pytest.mark.parametrize("order", [1, -1], ids=["mock-first", "mock-last"])


def enter_both(exits, mock, harness, order):
    entered = [exits.enter_context(manager) for manager in [mock, harness][::order]]
    return entered[::order]


@sync_and_async
@either_order
@pytest.mark.parametrize("using", ["httpcore", "httpx", "httpcore2"])
def test_respx(ask, order, using):
    with ExitStack() as exits:
        router, harness = enter_both(exits, respx.mock(using=using), LLMFault(), order)
        route = router.post(URL).respond(json=completion("routed"))
        harness.inject("unavailable", "stream_cut")
        assert harness.run(ask).result() == "routed"
        assert (route.call_count, len(harness.history.attempts)) == (1, 3)


def test_pytest_httpx2(httpx2_mock, llmfault):
    httpx2_mock.post(URL).respond(json=completion("routed"))
    llmfault.inject("unavailable")
    assert chat() == "routed"


@pytest.mark.parametrize("strict", [True, False])
def test_a_router_for_other_services_leaves_the_reply_synthetic(llmfault, strict):
    with respx.mock(assert_all_mocked=strict):
        assert chat()
    assert llmfault.history.attempts[0].source == "synthetic"


def test_a_mocks_own_failures_are_classified(respx_mock, llmfault):
    respx_mock.post(URL).side_effect = [
        old_httpx.ReadTimeout("slow"),
        old_httpx.Response(429, headers={"retry-after": "7"}, json={"error": {"message": "Wait"}}),
        old_httpx.Response(200, json=completion("at last")),
    ]
    assert chat() == "at last"
    assert [a.fault and a.fault.resend for a in llmfault.history.attempts] == [
        "expected",
        "expected",
        None,
    ]
    assert llmfault.history.waits[1] == 7


def test_a_route_answers_what_we_would_refuse(respx_mock, llmfault):
    respx_mock.get("https://api.openai.com/v1/files/f").respond(json={"id": "f"})
    assert openai.OpenAI().files.retrieve("f").id == "f"


@pytest.mark.parametrize(("ask", "client"), [(chat, httpx.Client), (achat, httpx.AsyncClient)])
def test_mock_transport(llmfault, ask, client):
    seen = []

    def handler(request):
        seen.append(json.loads(request.content)["model"])
        return httpx.Response(200, json=completion("mocked"))

    llmfault.inject("unavailable")
    call = llmfault.run(ask, http_client=client(transport=httpx.MockTransport(handler)))
    assert (call.result(), seen) == ("mocked", ["gpt-4o"])


@sync_and_async
@either_order
def test_vcr_neither_records_a_fault_nor_spends_an_entry_on_one(server, tmp_path, ask, order):
    for mode in ("once", "none"):
        with ExitStack() as exits:
            tape = vcr.use_cassette(str(tmp_path / "c.yaml"), record_mode=mode)
            cassette, harness = enter_both(exits, tape, LLMFault(), order)
            harness.inject("unavailable", faults.stream_cut())
            assert harness.run(ask, base_url=server.url).result() == "from the server"
            assert [response["status"]["code"] for response in cassette.responses] == [200]
    assert len(server.seen) == 1


def test_a_vcr_miss_fails_unless_a_fault_caused_it(tmp_path, llmfault):
    with vcr.use_cassette(str(tmp_path / "empty.yaml"), record_mode="none"):
        with pytest.raises(AssertionError, match="vcrpy cassette has no such request"):
            llmfault.run(chat)
        llmfault.inject(faults.auth_error())
        llmfault.run(chat, "unrecorded")
        assert llmfault.run(chat, "unrecorded", model="fallback").result()
        with pytest.raises(AssertionError, match="vcrpy cassette has no such request"):
            llmfault.run(chat, "unrecorded")


def test_a_host_that_vcr_ignores_is_not_reached(server, tmp_path, llmfault):
    with vcr.use_cassette(str(tmp_path / "c.yaml"), ignore_localhost=True):
        assert chat(base_url=server.url) != "from the server"
    assert server.seen == []
