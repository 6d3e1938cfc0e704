"""Parts for applications that sit just on one side of a rule."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest

from pytest_llmfault import NotExercised, SpecViolation, faults
from tests.sdks import httpx
from tests.specs.apps import ERRORS, async_gpt, found, gpt, sorry

DOWN = faults.unavailable(times=None)
UNSEEN = "the spec was not exercised"


def verdict(llmfault, *specs, **options):
    """The id of every finding, or UNSEEN."""
    try:
        return found(llmfault, *specs, **options)
    except NotExercised as error:
        if "Nothing exercised" not in str(error):
            raise
        return UNSEEN


def judged(llmfault, app, script, *specs):
    llmfault.inject(*script)
    llmfault.run(app, "hi")
    return verdict(llmfault, *specs)


def only_finding(llmfault, *specs):
    with pytest.raises(SpecViolation) as raised:
        llmfault.check(*specs, strict=True)
    (finding,) = raised.value.findings
    return finding


def cases(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=table)


def in_turn(*moves):
    """Makes every move whatever happens: a number is a wait. Returns the last reply."""

    def ask(prompt):
        reply = sorry(prompt)
        for move in moves:
            if callable(move):
                with suppress(*ERRORS, TimeoutError, httpx.TransportError):
                    reply = move(prompt)
            else:
                time.sleep(move)
        return reply

    return ask


def asking(prompt, ask=gpt):
    return lambda _: ask(prompt)


def no_timeout(prompt):
    return gpt(prompt, timeout=None)


def on_a_thread(ask, patience=None):
    """Leaves `ask` running if it takes longer than `patience`."""

    def call(prompt):
        pool = ThreadPoolExecutor(1)
        try:
            return pool.submit(ask, prompt).result(patience)
        finally:
            pool.shutdown(wait=False)

    return call


def cancelled_after(seconds, ask=async_gpt):
    return lambda prompt: asyncio.run(asyncio.wait_for(ask(prompt), seconds))


def together(*asks):
    """Starts each on a thread of its own, and waits for all. Returns the first one's reply."""

    def ask(prompt):
        with ThreadPoolExecutor(len(asks)) as pool:
            futures = [pool.submit(each, prompt) for each in asks]
        replies = (future.result() for future in futures if not future.exception())
        return next(replies, sorry(prompt))

    return ask


def embed(prompt):
    return openai.OpenAI(max_retries=0).embeddings.create(model="small", input=prompt) and "Stored."
