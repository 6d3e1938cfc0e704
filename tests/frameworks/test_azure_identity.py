"""An application that signs in to Azure has no key, and needs no real token either."""

import asyncio
import json
import time

import openai
import pytest
from azure import identity
from azure.identity import aio

from pytest_llmfault import LLMFault
from tests.loopback import Handler, loopback_server
from tests.sdks import user

MODELS, STORAGE = (
    f"https://{name}.azure.com/.default" for name in ("cognitiveservices", "storage")
)
URL = "https://shop.openai.azure.com/openai/v1/"


class Issuer(Handler):
    def do_GET(self):
        token = {"access_token": "issued", "expires_on": str(int(time.time()) + 9000)}
        body = json.dumps(token).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(autouse=True)
def _managed_identity_on_loopback(monkeypatch):
    with loopback_server(Issuer) as issuer:
        monkeypatch.setenv("IDENTITY_ENDPOINT", issuer.url)
        monkeypatch.setenv("IDENTITY_HEADER", "dummy")
        yield


def test_a_model_is_asked_with_a_dummy_token():
    async def ask():
        async with aio.ChainedTokenCredential(aio.ManagedIdentityCredential()) as credential:
            token = aio.get_bearer_token_provider(credential, MODELS)
            client = openai.AsyncOpenAI(base_url=URL, api_key=token)
            await client.chat.completions.create(model="gpt-4o", messages=user("Hi"))
            return await token()

    with LLMFault() as llmfault:
        tokens = asyncio.run(ask()), identity.ManagedIdentityCredential().get_token(MODELS).token
    assert [each.status for each in llmfault.history.attempts] == [200]
    assert "issued" not in tokens
    assert identity.ManagedIdentityCredential().get_token(MODELS).token == "issued"


@pytest.mark.parametrize("is_confined", [False, True])
def test_another_service_gets_a_real_token_only_if_it_could_be_reached(llmfault, is_confined):
    if is_confined:
        llmfault.confine()
    token = identity.ManagedIdentityCredential().get_token_info(STORAGE).token
    assert (token == "issued") != is_confined
