"""What a mock of the network is apt to break, and this one must not."""

import datetime
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
import requests
import respx

from pytest_llmfault import LLMFault
from tests.sdks import chat, chat_stream, claude, httpx


def test_an_sdk_that_respx_misses_does_not_reach_the_provider(provider):
    with respx.mock, LLMFault():
        assert claude(base_url=provider.url)
    assert provider.seen == []


@pytest.mark.parametrize("library", [httpx, requests], ids=["httpx", "requests"])
def test_a_download_is_no_business_of_the_cassette(library, provider, server, tmp_path):
    for record in ("once", "none"):
        with LLMFault(cassette=tmp_path / "c.yaml", record=record):
            library.get(f"{server.url}/tokenizer").raise_for_status()
            assert chat(base_url=provider.url) == "from the server"
    assert (len(server.seen), len(provider.seen)) == (2, 1)
    assert "tokenizer" not in (tmp_path / "c.yaml").read_text()


def test_every_threads_request_is_recorded(provider, tmp_path):
    def ask(number):
        return chat(f"Question {number}", base_url=provider.url)

    for record in ("once", "none"):
        with LLMFault(cassette=tmp_path / "c.yaml", record=record), ThreadPoolExecutor(4) as pool:
            assert list(pool.map(ask, range(12))) == ["from the server"] * 12
    assert len(provider.seen) == 12


def test_a_stream_has_the_same_chunks_live_recorded_and_replayed(provider, tmp_path):
    live = list(chat_stream(base_url=provider.url))
    for record in ("once", "none"):
        with LLMFault(cassette=tmp_path / "c.yaml", record=record):
            assert list(chat_stream(base_url=provider.url)) == live == ["from ", "the ", "server"]


def test_recording_one_request_opens_no_way_for_another(provider, tmp_path):
    def meanwhile(request):
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(lambda: httpx.get(f"{provider.url}/files"))
            assert "Refused" in str(other.exception())
        return httpx.HTTPTransport().handle_request(request)

    class Transport(httpx.BaseTransport):
        handle_request = staticmethod(meanwhile)

    recording = LLMFault(cassette=tmp_path / "c.yaml", record="once")
    with pytest.raises(AssertionError, match=r"Refused GET .*/files"), recording:
        chat(base_url=provider.url, http_client=httpx.Client(transport=Transport()))
    assert provider.seen == ["/chat/completions"]


def test_a_model_with_a_datetime_can_be_defined(llmfault):
    class Event(pydantic.BaseModel):
        at: datetime.datetime

    start = datetime.datetime.now()
    llmfault.clock.advance(60)
    assert (Event(at=datetime.datetime.now()).at - start).total_seconds() == 60
