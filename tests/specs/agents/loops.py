"""A small tool loop on the real SDK, whose way of running tools each test chooses."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import openai

from pytest_llmfault import ToolCall

SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
DECLARED = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("get", "pay")
]


@cache
def _client():
    return openai.OpenAI(max_retries=0, timeout=30)


def create(messages, model="gpt-4o", **options):
    client = _client().with_options(**options) if options else _client()
    return client.chat.completions.create(model=model, messages=messages, tools=DECLARED)


def get(key="all", **extra):
    return f"value of {key}"


def pay(key, **extra):
    return f"paid {key}"


async def aget(key):
    return get(key)


def gets(*keys):
    return [ToolCall("get", {"key": key}) for key in keys]


def caught(run):
    def call(*args):
        try:
            return run(*args)
        except Exception as error:
            return f"Error: {error!r}"

    return call


def directly(tool, arguments):
    return tool(**arguments)


def retried(run=directly, waits=(1, 2), on=(ConnectionError, TimeoutError)):
    def call(tool, arguments):
        for wait in waits:
            try:
                return run(tool, arguments)
            except on:
                time.sleep(wait)
        return run(tool, arguments)

    return call


def abandoning(seconds):
    def call(tool, arguments):
        pool = ThreadPoolExecutor(1)
        try:
            return pool.submit(tool, **arguments).result(seconds)
        finally:
            pool.shutdown(wait=False)

    return call


def joining(tool, arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(tool, **arguments).result(10)


def waiting_for(seconds):
    return lambda tool, arguments: asyncio.run(asyncio.wait_for(tool(**arguments), seconds))


def on_a_pool(function, calls):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, calls))


def loop(tools, run=directly, *, each=map, parse=json.loads, guard=caught, turns=10, send=create):
    def result(call):
        return run(tools[call.function.name], parse(call.function.arguments))

    def ask(prompt, messages=None):
        messages = [] if messages is None else messages
        messages += [] if messages else [{"role": "user", "content": prompt}]
        for _ in range(turns):
            message = send(messages).choices[0].message
            if not message.tool_calls:
                return message.content
            results = list(each(guard(result), message.tool_calls))
            messages.append(message)
            for call, content in zip(message.tool_calls, results, strict=True):
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(content)})
        return "I ran out of turns."

    return ask


def unguarded(run):
    return run


def watch(llmfault, getter=get):
    return {"get": llmfault.tool(getter, name="get"), "pay": llmfault.tool(pay)}
