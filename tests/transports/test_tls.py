"""Certificates are loaded only when a real connection needs them."""

import asyncio
import ssl

import anthropic
import httpx as old_httpx
import openai
import pytest

from pytest_llmfault import LLMFault
from tests.sdks import achat, chat, httpx

either_httpx = pytest.mark.parametrize("library", [httpx, old_httpx], ids=["sdk", "httpx"])
either_client = pytest.mark.parametrize("kind", ["Client", "AsyncClient"])


async def get(client, url):
    response = client.get(url)
    return await response if asyncio.iscoroutine(response) else response


@pytest.mark.parametrize(
    "sdk", [openai.OpenAI, openai.AsyncOpenAI, anthropic.Anthropic, anthropic.AsyncAnthropic]
)
def test_a_new_client_loads_no_certificates(sdk, monkeypatch):
    loads = []
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *a, **k: loads.append(a))
    with LLMFault():
        sdk()
    assert loads == []
    sdk()
    assert loads


@either_httpx
@either_client
def test_real_tls_works_during_the_test_and_after_it(library, kind, tls_server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", tls_server.authority)
    with LLMFault() as harness:
        during, after = getattr(library, kind)(), getattr(library, kind)()
        assert harness.run(get, during, tls_server.url).result().status_code == 200
    assert asyncio.run(get(after, tls_server.url)).status_code == 200


@either_httpx
@either_client
def test_an_unknown_authority_is_still_rejected(library, kind, tls_server, llmfault):
    call = llmfault.run(get, getattr(library, kind)(), tls_server.url)
    assert "CERTIFICATE_VERIFY_FAILED" in str(call.error)
    assert tls_server.seen == []


@either_httpx
def test_a_client_trusts_what_was_trusted_when_it_was_built(library, tls_server, llmfault):
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("SSL_CERT_FILE", tls_server.authority)
        client = library.Client()
    assert client.get(tls_server.url).status_code == 200


@pytest.mark.parametrize("ask", [chat, achat])
def test_recording_over_tls(ask, tls_server, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", tls_server.authority)
    with LLMFault(cassette=tmp_path / "c.yaml", record="once") as harness:
        assert harness.run(ask, base_url=tls_server.url).result() == "from the server"
