"""litellm's Messages route is written in Rust, so only the server can reach it."""

import asyncio
import json
import threading

import pytest

from pytest_llmfault import HarnessError, LLMFault, faults
from tests.loopback import loopback_server
from tests.sdks import user

litellm = pytest.importorskip("litellm")


@pytest.fixture
def ask(llmfault):
    with llmfault.serve() as server:

        async def create(**options):
            return await litellm.anthropic.messages.acreate(
                model="anthropic/claude-sonnet-4-5",
                max_tokens=64,
                messages=user("Hi"),
                api_base=server.url,
                api_key="dummy",
                **options,
            )

        yield create


def test_a_healthy_reply_comes_through_the_socket(llmfault, ask):
    llmfault.reply(lambda request: threading.current_thread().name)
    reply = llmfault.run(ask).result()
    assert reply["content"][0]["text"] == "llmfault-connection"
    (attempt,) = llmfault.history.attempts
    assert (attempt.provider, attempt.api, attempt.call) == ("anthropic", "messages", 1)


def test_another_address_is_refused_while_the_server_runs():
    create = litellm.anthropic.messages.create
    options = {"model": "anthropic/claude-sonnet-4-5", "max_tokens": 9, "messages": user("Hi")}
    refusal = pytest.raises(HarnessError, match="Nothing was sent")
    with loopback_server() as other, refusal, LLMFault() as llmfault, llmfault.serve():
        llmfault.run(create, **options, api_base=other.url)
    assert other.seen == []


def test_a_stream(llmfault, ask):
    llmfault.reply("Hello there")
    lines = b"".join(llmfault.run(ask, stream=True).result()).splitlines()
    events = [json.loads(line[5:]) for line in lines if line.startswith(b"data:")]
    assert "".join(event.get("delta", {}).get("text", "") for event in events) == "Hello there"
    assert events[-1]["type"] == "message_stop"


@pytest.mark.parametrize(("kind", "status"), [("rate_limit", 429), ("auth_error", 401)])
def test_an_error_keeps_its_status(llmfault, ask, kind, status):
    llmfault.inject(kind)
    assert llmfault.run(ask).error.status_code == status


def test_a_reset_raises(llmfault, ask):
    llmfault.inject("connection_reset")
    call = llmfault.run(ask)
    assert isinstance(call.error, litellm.APIConnectionError | litellm.InternalServerError)


def test_a_slow_reply_takes_real_time_and_meets_no_false_timeout(llmfault, ask):
    llmfault.inject(faults.latency(0.3))
    call = llmfault.run(asyncio.wait_for, ask(), 60)
    assert call.result()
    assert 0.3 <= call.duration < 60
