"""Small applications on the real SDKs, and the parts to build others from."""

import time
from functools import cache

import anthropic
import openai

from pytest_llmfault import SpecViolation

ERRORS = (openai.APIError, anthropic.APIError)


@cache
def _openai():
    return openai.OpenAI(max_retries=0, timeout=30)


@cache
def _anthropic():
    return anthropic.Anthropic(max_retries=0, timeout=30)


def user(prompt):
    return [{"role": "user", "content": prompt}]


def create(prompt, model="gpt-4o", stream=False, **options):
    client = _openai().with_options(**options) if options else _openai()
    messages = user(prompt) if isinstance(prompt, str) else prompt
    return client.chat.completions.create(model=model, messages=messages, stream=stream)


def gpt(prompt, **options):
    return create(prompt, **options).choices[0].message.content


def mini(prompt):
    return gpt(prompt, model="gpt-4o-mini")


def sdk_retrying(prompt):
    return gpt(prompt, max_retries=2)


def claude(prompt):
    reply = _anthropic().messages.create(
        model="claude-x", max_tokens=99, system="Be brief.", messages=user(prompt)
    )
    return reply.content[0].text


async def async_gpt(prompt):
    async with openai.AsyncOpenAI(max_retries=0) as client:
        reply = await client.chat.completions.create(model="gpt-4o", messages=user(prompt))
    return reply.choices[0].message.content


async def async_claude(prompt):
    async with anthropic.AsyncAnthropic(max_retries=0) as client:
        reply = await client.messages.create(model="claude-x", max_tokens=9, messages=user(prompt))
    return reply.content[0].text


def chunks(prompt):
    with create(prompt, stream=True) as stream:
        for chunk in stream:
            if chunk.choices and chunk.choices[0].delta.content:
                yield chunk.choices[0].delta.content


def is_transient(error):
    status = getattr(error, "status_code", 500)
    return status >= 500 or (status == 429 and "quota" not in str(error))


def retrying(ask, waits=(1, 2), when=is_transient, obey=True):
    def call(prompt):
        for wait in waits:
            try:
                return ask(prompt)
            except ERRORS as error:
                if not when(error):
                    raise
                headers = error.response.headers if hasattr(error, "response") else {}
                time.sleep(float(headers.get("retry-after", wait)) if obey else wait)
        return ask(prompt)

    return call


def chain(*asks, catch=Exception):
    def call(prompt):
        for ask in asks[:-1]:
            try:
                return ask(prompt)
            except catch:
                continue
        return asks[-1](prompt)

    return call


def sorry(prompt):
    return "Sorry, try again later."


def found(llmfault, *specs, **options):
    """The id of every finding, warnings included."""
    try:
        llmfault.check(*specs, strict=True, **options)
    except SpecViolation as violation:
        return [finding.rule for finding in violation.findings]
    return []
