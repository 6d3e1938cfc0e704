import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import RetryPolicy

from pytest_llmfault import ToolCall, faults, specs
from tests.frameworks.judging import broken_rules, providers, statuses

TRANSIENT = RetryPolicy(retry_on=(openai.APIConnectionError, openai.InternalServerError))


@tool
def find_order(number: int) -> str:
    """Looks an order up."""
    return f"Order {number} has shipped."


def gpt(max_retries=0):
    return ChatOpenAI(model="gpt-4o", timeout=30, max_retries=max_retries).bind_tools([find_order])


class Support:
    def __init__(self, model, retry_policy=None):
        graph = StateGraph(MessagesState)
        think = (lambda state: state["messages"]) | model | (lambda reply: {"messages": [reply]})
        graph.add_node("model", think, retry_policy=retry_policy)
        graph.add_node("tools", ToolNode([find_order]))
        graph.add_edge(START, "model").add_edge("tools", "model")
        self.graph = graph.add_conditional_edges("model", tools_condition).compile()

    def ask(self, prompt):
        return self.graph.invoke({"messages": [prompt]})["messages"][-1].text

    async def aask(self, prompt):
        return (await self.graph.ainvoke({"messages": [prompt]}))["messages"][-1].text

    def stream(self, prompt):
        for chunk, _ in self.graph.stream({"messages": [prompt]}, stream_mode="messages"):
            yield chunk.text

    async def astream(self, prompt):
        async for chunk, _ in self.graph.astream({"messages": [prompt]}, stream_mode="messages"):
            yield chunk.text


whole_replies = pytest.mark.parametrize("ask", [Support.ask, Support.aask])
streams = pytest.mark.parametrize("stream", [Support.stream, Support.astream])


@whole_replies
def test_a_healthy_tool_loop(llmfault, ask):
    llmfault.reply(ToolCall("find_order", {"number": 7}), lambda asked: asked.messages[-1].content)
    call = llmfault.run(ask, Support(gpt()), "Where is it?")
    assert (call.result(), len(call.attempts)) == ("Order 7 has shipped.", 2)
    llmfault.check(strict=True)


@whole_replies
def test_a_retry_policy_repeats_only_the_failed_turn(llmfault, ask):
    llmfault.reply(ToolCall("find_order", {"number": 7}), "It has shipped.")
    llmfault.inject("ok", faults.unavailable(times=2))
    assert llmfault.run(ask, Support(gpt(), TRANSIENT), "Where is it?").result()
    assert statuses(llmfault) == [200, 503, 503, 200]
    llmfault.check(specs.Retry(3, backoff=specs.Backoff(0.5, jitter=1)), strict=True)


@whole_replies
def test_a_fallback(llmfault, ask):
    model = gpt().with_fallbacks([ChatAnthropic(model="claude-sonnet-4-5", timeout=30)])
    llmfault.outage(target="openai")
    assert llmfault.run(ask, Support(model), "Hi").result()
    assert providers(llmfault) == ["openai", "anthropic"]
    llmfault.check(specs.Fallback("openai", "anthropic"), strict=True)


@streams
def test_a_broken_stream_raises(llmfault, stream):
    llmfault.inject(faults.stream_cut(after=2))
    call = llmfault.run(stream, Support(gpt()), "Hi")
    assert call.error
    assert len(list(filter(None, call.value))) == 2
    llmfault.check(strict=True)


@streams
def test_a_retry_policy_streams_the_start_of_a_broken_reply_twice(llmfault, stream):
    llmfault.inject(faults.stream_cut(after=2))
    assert llmfault.run(stream, Support(gpt(), RetryPolicy()), "Hi").result()
    assert broken_rules(llmfault) == {"duplicated-output"}


def test_the_default_policy_resends_an_exhausted_quota(llmfault):
    llmfault.outage("quota_exhausted")
    llmfault.run(Support(gpt(), RetryPolicy()).ask, "Hi")
    assert statuses(llmfault) == [429] * 3
    assert broken_rules(llmfault) == {"permanent-retried"}


def test_the_policys_attempts_multiply_the_sdks(llmfault):
    llmfault.outage()
    llmfault.run(Support(gpt(max_retries=None), RetryPolicy()).ask, "Hi")
    assert statuses(llmfault) == [503] * 9
    assert broken_rules(llmfault) == {"stacked-retries"}
