"""`llmfault.tool` on the tool objects of frameworks, inside their own agent loops."""

import asyncio
import json
from typing import Annotated

import pytest
from hypothesis import settings

pytest.importorskip("langgraph")

import agents
import openai
import pydantic_ai
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, tools_condition

from pytest_llmfault import LLMFault, SpecViolation, ToolCall, faults
from pytest_llmfault.specs import Tools
from tests.specs.apps import found


def stock(item: str, count: int = 1) -> str:
    """Says whether so many are in stock."""
    return f"{count} of {item}"


async def astock(item: str, count: int = 1) -> str:
    """Says whether so many are in stock."""
    return stock(item, count)


class Stock(BaseTool):
    name: str = "stock"
    description: str = "Says whether so many are in stock."

    def _run(self, item: str, count: int = 1, run_manager=None) -> str:
        return stock(item, count)


class AsyncStock(Stock):
    async def _arun(self, item: str, count: int = 1) -> str:
        return self._run(item, count)


def on_langgraph(the_tool, handle=True):
    model = ChatOpenAI(model="gpt-4o", timeout=30).bind_tools([the_tool])

    async def turn(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(turn).add_edge(START, "turn")
    graph.add_node(ToolNode([the_tool], **({"handle_tool_errors": True} if handle else {})))
    graph = graph.add_conditional_edges("turn", tools_condition).add_edge("tools", "turn").compile()

    async def ask(prompt):
        return (await graph.ainvoke({"messages": [prompt]}))["messages"][-1].text

    return ask


def on_pydantic_ai(the_tool):
    agent = pydantic_ai.Agent("openai-chat:gpt-4o", tools=[the_tool])

    async def ask(prompt):
        return (await agent.run(prompt)).output

    return ask


def on_openai_agents(the_tool):
    model = agents.OpenAIResponsesModel("gpt-4o", openai.AsyncOpenAI())
    agent = agents.Agent(name="clerk", model=model, tools=[the_tool])

    async def ask(prompt):
        return (await agents.Runner.run(agent, prompt)).final_output

    return ask


def langchain_with_config():
    @tool("stock")
    def configured(item: str, config: RunnableConfig, count: int = 1) -> str:
        """Says whether so many are in stock."""
        assert "configurable" in config
        return stock(item, count)

    return configured


def langchain_with_state():
    @tool("stock")
    def stateful(
        item: str, state: "Annotated[dict, InjectedState]", callbacks=None, count: int = 1
    ) -> str:
        """Says whether so many are in stock."""
        assert state["messages"]
        return stock(item, count)

    return stateful


def agents_with_context():
    def in_context(given: agents.RunContextWrapper, item: str, count: int = 1) -> str:
        return stock(item, count)

    return agents.function_tool(in_context, name_override="stock")


def pydantic_with_context():
    def in_context(ctx: pydantic_ai.RunContext, item: str, count: int = 1) -> str:
        return stock(item, count)

    return pydantic_ai.Tool(in_context, name="stock")


OBJECTS = {
    "langchain": (lambda: tool(stock), on_langgraph),
    "langchain async": (lambda: tool("stock")(astock), on_langgraph),
    "langchain config": (langchain_with_config, on_langgraph),
    "langchain state": (langchain_with_state, on_langgraph),
    "langchain subclass": (Stock, on_langgraph),
    "langchain async subclass": (AsyncStock, on_langgraph),
    "pydantic-ai": (lambda: pydantic_ai.Tool(stock), on_pydantic_ai),
    "pydantic-ai async": (lambda: pydantic_ai.Tool(astock, name="stock"), on_pydantic_ai),
    "pydantic-ai context": (pydantic_with_context, on_pydantic_ai),
    "openai-agents": (lambda: agents.function_tool(stock), on_openai_agents),
    "openai-agents context": (agents_with_context, on_openai_agents),
    "openai-agents async": (
        lambda: agents.function_tool(astock, name_override="stock"),
        on_openai_agents,
    ),
}
every_object = pytest.mark.parametrize(("make", "agent"), OBJECTS.values(), ids=OBJECTS)
ASK = ToolCall("stock", {"item": "pens", "count": 2})


def declared(attempt):
    return attempt.request.body["tools"]


def results(harness):
    return [m.content for m in harness.history.attempts[-1].request.messages if m.role == "tool"]


@every_object
def test_it_is_patched_in_place_once_and_restored(make, agent):
    the_tool = make()
    with LLMFault() as patched:
        patched.reply(ASK, ASK, "Done.")
        assert patched.tool(the_tool) is patched.tool(the_tool, faults.tool_result("none left"))
        assert patched.run(agent(the_tool), "Pens?").result() == "Done."
    assert results(patched) == ["none left", "2 of pens"]
    assert [(run.name, run.arguments) for run in patched.history.tool_calls] == [
        ("stock", ASK.arguments)
    ] * 2
    with LLMFault() as plain:
        plain.reply(ASK, "Done.")
        plain.run(agent(the_tool), "Pens?").result()
    assert plain.history.tool_calls == []
    assert declared(plain.history.attempts[0]) == declared(patched.history.attempts[0])


@pytest.mark.parametrize("function", [stock, astock])
@pytest.mark.parametrize(
    ("make", "agent"),
    [
        (tool, on_langgraph),
        (pydantic_ai.Tool, on_pydantic_ai),
        (agents.function_tool, on_openai_agents),
    ],
)
def test_a_wrapped_function_gives_the_same_schema(llmfault, make, agent, function):
    for each in (function, llmfault.tool(function)):
        llmfault.run(agent(llmfault.tool(make(each))), "Pens?").result()
    plain, wrapped = llmfault.history.attempts
    assert declared(plain) == declared(wrapped)


@every_object
@pytest.mark.parametrize("fault", ["schema_violation", "unknown_tool"])
def test_the_frameworks_validation_and_coercion_pass(llmfault, make, agent, fault):
    llmfault.reply([ToolCall("stock", {"item": item, "count": "2"}) for item in "ab"], "Done.")
    llmfault.inject(fault)
    llmfault.run(agent(llmfault.tool(make())), "Pens?")
    raises = fault == "unknown_tool" and agent is on_openai_agents
    assert found(llmfault, Tools()) == ["tools-unknown-tool-unhandled"] * raises


@every_object
def test_a_crash_in_a_tool_ends_the_call(llmfault, make, agent):
    llmfault.reply(ASK, "Done.")
    call = llmfault.run(agent(llmfault.tool(make(), "crash")), "Pens?")
    assert type(call.error).__name__ == "Crashed"
    assert found(llmfault) == []


NOT_FED_BACK = ["tools-failure-not-fed-back"]


@pytest.mark.parametrize(
    ("make", "agent", "fault", "rules"),
    [
        (tool, on_langgraph, faults.tool_error(), []),
        (tool, lambda each: on_langgraph(each, handle=False), faults.tool_error(), NOT_FED_BACK),
        (pydantic_ai.Tool, on_pydantic_ai, faults.tool_error(pydantic_ai.ModelRetry), []),
        (pydantic_ai.Tool, on_pydantic_ai, faults.tool_error(), NOT_FED_BACK),
        (agents.function_tool, on_openai_agents, faults.tool_error(), []),
    ],
)
def test_the_frameworks_error_handling_stays_in_play(llmfault, make, agent, fault, rules):
    llmfault.reply(ASK, ASK, "Done.")
    llmfault.run(agent(llmfault.tool(make(stock), fault)), "Pens?")
    assert found(llmfault, Tools(max_attempts=1)) == rules


@pytest.mark.parametrize(
    ("make", "agent"),
    [
        (lambda: pydantic_ai.Tool(astock, name="stock", timeout=5), on_pydantic_ai),
        (lambda: agents.function_tool(astock, name_override="stock", timeout=5), on_openai_agents),
    ],
)
def test_the_frameworks_timeout_stays_in_play(llmfault, make, agent):
    llmfault.reply(ASK, "Done.")
    llmfault.run(agent(llmfault.tool(make(), "tool_hang")), "Pens?").result()
    assert found(llmfault, Tools(timeout=5)) == []
    assert found(llmfault, Tools(timeout=4)) == ["tools-timeout-exceeded"]


def test_langchain_drops_arguments_that_are_not_json(llmfault):
    llmfault.inject("bad_tool_arguments")
    assert llmfault.run(on_langgraph(llmfault.tool(tool(stock))), "Pens?").result() == ""
    assert found(llmfault, Tools()) == ["tools-broken-arguments-unhandled"]


def test_a_tool_registered_on_a_pydantic_ai_agent(llmfault):
    agent = pydantic_ai.Agent("openai-chat:gpt-4o")
    agent.tool_plain(stock)
    llmfault.reply(ASK, "Done.")
    llmfault.tool(agent.toolsets[0].tools["stock"], faults.tool_result("none left"))
    llmfault.run(agent.run, "Pens?").result()
    assert results(llmfault) == ["none left"]


def test_a_function_tool_built_by_hand(llmfault):
    async def invoke(context, text):
        await asyncio.sleep(0)
        return stock(**json.loads(text))

    schema = agents.function_tool(stock).params_json_schema
    the_tool = agents.FunctionTool("stock", "", schema, invoke)
    llmfault.reply(ASK, ASK, "Done.")
    llmfault.run(on_openai_agents(llmfault.tool(the_tool, faults.tool_result("none"))), "Pens?")
    assert results(llmfault) == ["none", "2 of pens"]


@pytest.mark.slow
@pytest.mark.parametrize("before", [True, False], ids=["before verify", "inside make_app"])
def test_under_verify(llmfault, before):
    the_tool = tool(stock)
    if before:
        llmfault.tool(the_tool)

    def make_app():
        return on_langgraph(the_tool if before else llmfault.tool(the_tool), handle=False)

    with pytest.raises(SpecViolation, match=r"(?s)tools-failure-not-fed-back.*llmfault\.tool\("):
        llmfault.verify(
            make_app, Tools(), settings=settings(max_examples=1, database=None, phases=["generate"])
        )
