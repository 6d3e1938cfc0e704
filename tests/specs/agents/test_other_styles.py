"""`verify` raises no false alarm on a correct agent that shares nothing with the fixtures."""

import asyncio
import contextlib

import anthropic
import pydantic
import pytest
import tenacity
from hypothesis import settings

from pytest_llmfault import ToolCall, specs

TOOLS = [
    {
        "name": "weather",
        "input_schema": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city", "days"],
        },
    }
]


class Query(pydantic.BaseModel):
    city: str
    days: int


async def weather(query: Query):
    await asyncio.sleep(0.5)
    return {"city": query.city, "rain": True}


def forecaster(request):
    if len(request.messages) > 1:
        return f"Rain, for {request.messages[0].content}"
    return [ToolCall("weather", {"city": city, "days": "2"}) for city in ("Oslo", "Lima", "Oslo")]


@tenacity.retry(
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_random_exponential(max=8),
    retry=tenacity.retry_if_exception_type((ConnectionError, TimeoutError)),
)
async def with_care(tool, query):
    return await asyncio.wait_for(tool(query), 5)


def agent(client, tool):
    async def result(block):
        try:
            content = await with_care({"weather": tool}[block.name], Query(**block.input))
        except Exception as error:
            content = error
        return {"type": "tool_result", "tool_use_id": block.id, "content": repr(content)}

    async def converse(messages):
        for _ in range(4):
            reply = await client.messages.create(
                model="claude-x", max_tokens=99, messages=messages, tools=TOOLS
            )
            if reply.stop_reason == "end_turn":
                return reply.content[0].text
            if reply.stop_reason != "tool_use":
                break
            results = await asyncio.gather(*map(result, reply.content))
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})
        raise RuntimeError("no answer")

    async def ask(prompt):
        with contextlib.suppress(Exception):
            async with asyncio.timeout(45):
                return await converse([{"role": "user", "content": prompt}])
        return "Sorry, there is no forecast."

    return ask


@pytest.mark.slow
def test_parallel_async_tools_under_one_deadline(llmfault):
    client = anthropic.AsyncAnthropic(timeout=20)
    llmfault.reply(forecaster)
    tool = llmfault.tool(weather)
    llmfault.verify(
        lambda: agent(client, tool),
        specs.Tools(max_attempts=3, timeout=5),
        specs.Budget(attempts=12, seconds=45, tool_calls=12),
        settings=settings(max_examples=100, database=None),
    )
