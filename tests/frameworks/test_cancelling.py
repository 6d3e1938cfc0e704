"""The frameworks give way when a caller leaves, and nothing is held against them."""

import asyncio

import fastapi
import pytest
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

from pytest_llmfault import faults
from tests.sdks import achat, achat_stream


def langgraph():
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph

    async def answer(state):
        return {"messages": [await ChatOpenAI(model="gpt-4o").ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile()
    return lambda prompt: graph.astream({"messages": [prompt]})


def langchain_fallbacks():
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="gpt-4o").with_fallbacks([ChatOpenAI(model="gpt-4o-mini")]).ainvoke


def pydantic_ai():
    from pydantic_ai import Agent

    return Agent("openai:gpt-4o").run


def openai_agents():
    from agents import Agent, Runner

    return lambda prompt: Runner.run(Agent(name="Clerk", model="gpt-4o"), prompt)


def behind_middleware():
    app = fastapi.FastAPI()

    @app.middleware("http")
    async def timed(request, call_next):
        return await call_next(request)

    @app.get("/")
    async def answer(prompt: str):
        return StreamingResponse(achat_stream(prompt))

    return lambda prompt: TestClient(app).get("/", params={"prompt": prompt})


def watching_for_the_disconnect():
    app = fastapi.FastAPI()

    @app.get("/")
    async def answer(prompt: str, request: fastapi.Request):
        task = asyncio.create_task(achat(prompt))
        while not task.done() and not await request.is_disconnected():
            await asyncio.sleep(1)
        task.cancel()
        await asyncio.wait([task])

    return lambda prompt: TestClient(app).get("/", params={"prompt": prompt})


@pytest.mark.parametrize("fault", [faults.hang(), faults.rate_limit(retry_after=20)], ids=repr)
@pytest.mark.parametrize(
    "make_app",
    [
        langgraph,
        langchain_fallbacks,
        pydantic_ai,
        openai_agents,
        behind_middleware,
        watching_for_the_disconnect,
    ],
)
def test_a_call_ends_when_its_caller_leaves(llmfault, make_app, fault):
    ask = make_app()
    llmfault.inject(fault)
    llmfault.cancel(2.5)
    call = llmfault.run(ask, "Hi")
    assert isinstance(call.error, asyncio.CancelledError)
    assert call.cancelled_at == 2.5
    assert call.duration <= 3
    assert llmfault.run(ask, "Hello").error is None
    assert len(llmfault.history.attempts) == 2
    llmfault.check(strict=True)
