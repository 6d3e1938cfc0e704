"""A recording holds no secret, and replays as it was received."""

import base64
import json

import httpx2
import pytest

from pytest_llmfault import LLMFault
from pytest_llmfault._model.errors import HarnessError
from tests.cassette.support import ask, completion, error, interaction, question

SECRET = "Tr0ub4dor9dummy3horse7battery"
BASIC = base64.b64encode(f"me:{SECRET}".encode()).decode()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "simulated.yaml"


@pytest.fixture
def post(provider, path):
    """Sends one request, which is recorded if there is no cassette yet and replayed otherwise."""

    def send(prompt="Hello", *, headers=None, query="", **fields):
        with LLMFault(cassette=path, record="once"):
            url = f"{provider.url}/chat/completions{query}"
            return httpx2.post(url, json=question(prompt, **fields), headers=headers)

    return send


def source(**parameters):
    return {"data_sources": [{"type": "azure_search", "parameters": parameters}]}


CARRIERS = {
    "a header that nobody has heard of": {"headers": {"x-gate": SECRET}},
    "JSON in a header": {"headers": {"x-gateway-config": json.dumps([{"k": SECRET}])}},
    "an unknown parameter": {"query": f"?code={SECRET}"},
    "an MCP header": {"tools": [{"type": "mcp", "headers": {"X-Gate": SECRET}}]},
    "an MCP token": {"mcp_servers": [{"name": "crm", "authorization_token": SECRET}]},
    "an MCP query": {"tools": [{"server_url": f"https://crm.test/mcp?c={SECRET}"}]},
    "an MCP path": {"mcp_servers": [{"url": f"https://crm.test/s/{SECRET}/mcp"}]},
    "an MCP login": {"mcp_servers": [{"url": f"https://me:{SECRET}@crm.test/mcp"}]},
    "a source's key": source(key=SECRET),
    "a source's connection": source(authentication={"connection_string": f"Key={SECRET};"}),
    "a source's embedder": source(embedding_dependency={"authentication": {"key": SECRET}}),
    "a search's key": {"tools": [{"authConfig": {"apiKeyConfig": {"apiKeyString": SECRET}}}]},
    "a container's secret": {"tools": [{"domain_secrets": [{"name": "A", "value": SECRET}]}]},
    "a proxy's own field": {"aws_secret_access_key": SECRET},
    "a header's key, elsewhere": {"headers": {"AccessKey": SECRET}, "metadata": {"a": SECRET}},
    "a password, elsewhere": {"headers": {"Authorization": f"Basic {BASIC}"}, "user": SECRET},
}


@pytest.mark.parametrize("carrier", CARRIERS.values(), ids=CARRIERS)
def test_a_secret_is_left_out_and_the_call_replays(provider, path, post, carrier):
    live = post(**carrier).content
    assert SECRET not in path.read_text()
    assert BASIC not in path.read_text()
    assert (post(**carrier).content, len(provider.seen)) == (live, 1)


def test_a_reply_keeps_the_headers_that_sdks_read(provider, path, post):
    provider.extra_headers = {"X-Gate": SECRET, "Retry-After": "7", "X-RateLimit-Limit-Tokens": "9"}
    post()
    replayed = post().headers
    assert (replayed["retry-after"], replayed["x-ratelimit-limit-tokens"]) == ("7", "9")
    assert SECRET not in path.read_text()


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("ANTHROPIC_AUTH_TOKEN", SECRET),
        ("AWS_BEARER_TOKEN_BEDROCK", SECRET),
        ("CRM_PASSWORD", SECRET),
        ("DATABASE_URL", f"postgresql://app:{SECRET}@db.test/app"),
    ],
)
def test_a_secret_of_the_environment_in_a_prompt_refuses(path, post, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(HarnessError, match=f"the key from {variable} appears in the request body"):
        post(f"Log in with {SECRET}.")
    assert not path.exists()


def test_a_secret_counts_after_it_has_left_the_environment(provider, path, monkeypatch):
    def record():
        with LLMFault(cassette=path, record="once"), monkeypatch.context() as patch:
            patch.setenv("CRM_TOKEN", SECRET)
            httpx2.post(f"{provider.url}/chat/completions", json=question(SECRET))

    with pytest.raises(HarnessError, match="CRM_TOKEN"):
        record()


@pytest.mark.parametrize("space", ["\xa0", "\u2028", "\t", "\x0c"])
def test_a_key_after_odd_white_space_refuses(post, provider, space):
    provider.script = [(200, json.dumps(json.loads(completion(f"Use{space}sk-{'a1' * 16}"))))]
    with pytest.raises(HarnessError, match="looks like a key"):
        post()


def test_a_reply_that_echoes_a_tools_secret_refuses(post, provider):
    tools = [{"type": "mcp", "headers": {"X-Gate": SECRET}}]
    provider.script = [(200, json.dumps(json.loads(completion("Hi")) | {"tools": tools}))]
    with pytest.raises(HarnessError, match="appears in the response body"):
        post(tools=tools)


@pytest.mark.parametrize("status", [200, 429])
def test_ids_are_not_replaced_inside_other_values(post, provider, status):
    body = completion("Ask help-desk-17.") if status == 200 else error("Over 9123456789 tokens.")
    provider.script = [(status, json.dumps(json.loads(body) | {"created": 12345678}))]
    headers = {"OpenAI-Project": "help-desk-17", "X-Account-Id": "12345678"}
    assert post(headers=headers).content == post(headers=headers).content
    assert len(provider.seen) == 1


def test_a_recording_that_cleaning_would_change_is_not_written(path, post, provider):
    provider.script = [(429, error("No credit.", code="insufficient_quota"))]
    with pytest.raises(HarnessError, match="would not replay as it was recorded"):
        post(headers={"X-Project": "insufficient_quota"})
    assert not path.exists()


@pytest.mark.parametrize("name", ["Idempotency-Key", "X-Session-Id", "X-Cache-Key"])
def test_what_only_sounds_like_a_secret_may_be_in_the_prompt(path, post, name):
    post(f"Refund {SECRET}.", headers={name: SECRET})
    assert SECRET in path.read_text()


def test_a_schema_and_a_filter_are_written_as_they_were(path, post):
    schema = {"properties": {"password": {"type": "string", "description": "Theirs."}}}
    tools = [{"function": {"name": "a", "parameters": schema}}, {"filters": {"key": "region"}}]
    post(tools=tools, prompt_cache_key="support-2026-v1")
    assert "REDACTED" not in path.read_text()


@pytest.mark.parametrize(
    ("given", "written"),
    [
        (f"me:{SECRET}@HOST/v1", "HOST/v1"),
        (f"HOST/v1/{SECRET}/support/openai", "HOST/v1/REDACTED/support/openai"),
        (f"HOST/{SECRET}/deployments/gpt4o-eastus2", "HOST/REDACTED/deployments/gpt4o-eastus2"),
    ],
    ids=["a login", "a gateway's token", "a deployment"],
)
def test_a_gateways_url_keeps_only_what_is_harmless(provider, path, given, written):
    url = f"http://{given.replace('HOST', provider.host)}/chat/completions"
    for _ in range(2):
        with LLMFault(cassette=path, record="once"):
            httpx2.post(url, json=question("Hello"))
    assert f"http://{written.replace('HOST', provider.host)}/chat/completions" in path.read_text()
    assert len(provider.seen) == 1


def test_a_services_recording_still_plays_once_it_has_lost_its_token(provider, cassette):
    url = f"https://maps.test/projects/shop-1234/find?q=Oslo&access_token={SECRET}"
    path = cassette(interaction(None, '"Norway"', url=url))
    with LLMFault(cassette=path, record="new_episodes"):
        ask("Hello", provider.client)
    assert SECRET not in path.read_text()
    with LLMFault(cassette=path) as llmfault:
        llmfault.service("maps", "https://maps.test")
        assert httpx2.post(url).json() == "Norway"
