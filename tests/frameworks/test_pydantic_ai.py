import httpx2
import openai
import pydantic
import pytest
import tenacity
from pydantic_ai import Agent
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.retries import AsyncHTTPX2TenacityTransport, RetryConfig, wait_retry_after

from pytest_llmfault import ToolCall, faults, specs
from tests.frameworks.judging import broken_rules, providers, statuses

CHAT, RESPONSES = "openai-chat:gpt-4o", "openai-responses:gpt-4o"
CLAUDE = "anthropic:claude-test"
every_model = pytest.mark.parametrize("model", [CHAT, RESPONSES, CLAUDE])


def ask_sync(agent, prompt):
    return agent.run_sync(prompt).output


async def ask(agent, prompt):
    return (await agent.run(prompt)).output


async def stream(agent, prompt):
    async with agent.run_stream(prompt) as reply:
        async for text in reply.stream_text(delta=True, debounce_by=None):
            yield text


every_entry = pytest.mark.parametrize("entry", [ask_sync, ask, stream])


@every_entry
@every_model
def test_a_healthy_tool_loop(llmfault, model, entry):
    def find_order(number: int) -> str:
        return f"Order {number} has shipped."

    llmfault.reply(ToolCall("find_order", {"number": 7}), lambda asked: asked.messages[-1].content)
    call = llmfault.run(entry, Agent(model, tools=[find_order]), "Where is it?")
    assert ("".join(call.result()), len(call.attempts)) == ("Order 7 has shipped.", 2)
    llmfault.check(strict=True)


@every_entry
@every_model
def test_the_sdks_retry(llmfault, model, entry):
    llmfault.inject(faults.rate_limit(retry_after=20), "hang")
    assert llmfault.run(entry, Agent(model), "Hi").result()
    assert statuses(llmfault) == [429, None, 200]
    llmfault.check(specs.Retry(3), strict=True)


@every_entry
def test_the_retrying_transport(llmfault, entry):
    config = RetryConfig(
        retry=tenacity.retry_if_exception_type(httpx2.HTTPError),
        wait=wait_retry_after(tenacity.wait_exponential()),
        stop=tenacity.stop_after_attempt(4),
        reraise=True,
    )
    transport = AsyncHTTPX2TenacityTransport(config, None, httpx2.Response.raise_for_status)
    client = openai.AsyncOpenAI(http_client=httpx2.AsyncClient(transport=transport), max_retries=0)
    agent = Agent(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client)))
    llmfault.inject("unavailable", "connection_reset", faults.rate_limit(retry_after=20))
    assert llmfault.run(entry, agent, "Hi").result()
    assert llmfault.history.waits == [1, 2, 20]
    llmfault.check(specs.Retry(4, backoff=specs.Backoff(1)), strict=True)


@every_entry
@pytest.mark.parametrize("fault", ["unavailable", "connect_error"])
def test_fallback_model(llmfault, entry, fault):
    llmfault.outage(fault, target="openai")
    assert llmfault.run(entry, Agent(FallbackModel(CHAT, CLAUDE)), "Hi").result()
    assert providers(llmfault) == ["openai"] * 3 + ["anthropic"]
    llmfault.check(specs.Retry(3), specs.Fallback("openai", "anthropic"), strict=True)


@every_model
def test_output_that_fails_validation_is_asked_for_again(llmfault, model):
    class Refund(pydantic.BaseModel):
        cents: int

    llmfault.inject("schema_violation")
    call = llmfault.run(ask, Agent(model, output_type=Refund), "Hi")
    assert (type(call.result()), len(call.attempts)) == (Refund, 2)
    llmfault.check(strict=True)


@every_model
def test_a_broken_stream_raises(llmfault, model):
    llmfault.inject(faults.stream_cut(after=2))
    call = llmfault.run(stream, Agent(model), "Hi")
    assert call.error
    assert len(call.value) == 2
    llmfault.check(strict=True)


def test_a_chat_stream_that_ends_early_is_passed_off_as_whole(llmfault):
    llmfault.inject(faults.stream_truncated(after=2))
    assert llmfault.run(stream, Agent(CHAT), "Hi").result()
    assert broken_rules(llmfault) == {"bad-reply-accepted"}


def test_a_profile_that_requires_the_finish_reason_notices(llmfault):
    profile = {"openai_chat_streaming_requires_finish_reason": True}
    llmfault.inject(faults.stream_truncated(after=2))
    assert llmfault.run(stream, Agent(OpenAIChatModel("gpt-4o", profile=profile)), "Hi").error
    llmfault.check(strict=True)
