"""Short ways to send one request through the real SDKs."""

from importlib import import_module

import anthropic
import openai

# The HTTP library beneath the installed SDKs: httpx2 today, httpx for older releases.
httpx = import_module("httpx2" if hasattr(openai._base_client, "httpx2") else "httpx")


def user(prompt):
    return [{"role": "user", "content": prompt}]


def chat(prompt="Hi", *, client=None, model="gpt-4o", **options):
    client = client or openai.OpenAI(**options)
    reply = client.chat.completions.create(model=model, messages=user(prompt))
    return reply.choices[0].message.content


async def achat(prompt="Hi", *, client=None, model="gpt-4o", **options):
    client = client or openai.AsyncOpenAI(**options)
    reply = await client.chat.completions.create(model=model, messages=user(prompt))
    return reply.choices[0].message.content


def chat_stream(prompt="Hi", **options):
    create = openai.OpenAI(**options).chat.completions.create
    for chunk in create(model="gpt-4o", messages=user(prompt), stream=True):
        if chunk.choices and chunk.choices[0].delta.content:
            yield chunk.choices[0].delta.content


async def achat_stream(prompt="Hi", **options):
    create = openai.AsyncOpenAI(**options).chat.completions.create
    async for chunk in await create(model="gpt-4o", messages=user(prompt), stream=True):
        if chunk.choices and chunk.choices[0].delta.content:
            yield chunk.choices[0].delta.content


def claude(prompt="Hi", **options):
    create = anthropic.Anthropic(**options).messages.create
    return create(model="claude-x", max_tokens=64, messages=user(prompt)).content[0].text


def completion(text):
    """The body of a Chat Completions reply, as a user would write it for a mock."""
    message = {"role": "assistant", "content": text}
    return {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
