import agents
import openai
import pytest

from pytest_llmfault import ToolCall, faults, specs
from tests.frameworks.judging import broken_rules, statuses


@agents.function_tool
def find_order(number: int) -> str:
    """Looks an order up."""
    return f"Order {number} has shipped."


def on_responses(**options):
    return agents.Agent("support", model="gpt-4o", **options)


def on_chat(max_retries=2, base_url=None, **options):
    client = openai.AsyncOpenAI(max_retries=max_retries, base_url=base_url)
    model = agents.OpenAIChatCompletionsModel("gpt-4o", client)
    return agents.Agent("support", model=model, **options)


def ask_sync(agent, prompt):
    return agents.Runner.run_sync(agent, prompt).final_output


async def ask(agent, prompt):
    return (await agents.Runner.run(agent, prompt)).final_output


async def stream(agent, prompt):
    async for event in agents.Runner.run_streamed(agent, prompt).stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            yield event.data.delta


either_api = pytest.mark.parametrize("agent", [on_responses, on_chat])
every_entry = pytest.mark.parametrize("entry", [ask_sync, ask, stream])


@every_entry
@either_api
def test_a_healthy_tool_loop(llmfault, agent, entry):
    llmfault.reply(ToolCall("find_order", {"number": 7}), lambda asked: asked.messages[-1].content)
    call = llmfault.run(entry, agent(tools=[find_order]), "Where is it?")
    assert ("".join(call.result()), len(call.attempts)) == ("Order 7 has shipped.", 2)
    llmfault.check(strict=True)


@every_entry
@either_api
def test_the_sdks_retry(llmfault, agent, entry):
    llmfault.inject(faults.rate_limit(retry_after=20))
    assert llmfault.run(entry, agent(), "Hi").result()
    assert llmfault.history.waits == [20]
    llmfault.check(specs.Retry(3), strict=True)


@every_entry
def test_the_runners_retry(llmfault, entry):
    retry = agents.ModelRetrySettings(
        max_retries=2,
        backoff={"initial_delay": 1, "multiplier": 2, "max_delay": 30, "jitter": False},
        policy=agents.retry_policies.http_status([503]),
    )
    llmfault.inject(faults.unavailable(times=2))
    agent = on_chat(max_retries=0, model_settings=agents.ModelSettings(retry=retry))
    assert llmfault.run(entry, agent, "Hi").result()
    assert statuses(llmfault) == [503, 503, 200]
    llmfault.check(specs.Retry(3, backoff=specs.Backoff(1)), strict=True)


@either_api
@pytest.mark.parametrize("fault", [faults.stream_cut(after=2), faults.stream_error(after=2)])
def test_a_broken_stream_raises(llmfault, agent, fault):
    llmfault.inject(fault)
    assert llmfault.run(stream, agent(), "Hi").error
    llmfault.check(strict=True)


def test_a_stream_that_ends_early_is_noticed_only_on_openais_own_host(llmfault, gateway):
    llmfault.inject(faults.stream_truncated(after=2, times=2))
    assert llmfault.run(stream, on_chat(), "Hi").error
    llmfault.check(strict=True)
    assert llmfault.run(stream, on_chat(base_url=gateway.url), "Hi").result()
    assert broken_rules(llmfault) == {"bad-reply-accepted"}
