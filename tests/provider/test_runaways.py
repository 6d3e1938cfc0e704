"""Endless loops are stopped, and long ones that end are not."""

import contextlib
import time

import pytest

from pytest_llmfault import LLMFault, faults
from tests.sdks import httpx, user


def post(client, prompt="Hi"):
    body = {"model": "gpt-4o", "messages": user(prompt)}
    client.post("https://api.openai.com/v1/chat/completions", json=body).raise_for_status()


def until_it_works(caught, pause):
    client = httpx.Client()
    while True:
        with contextlib.suppress(caught):
            return post(client)
        with contextlib.suppress(caught):
            time.sleep(pause)


@pytest.mark.parametrize("caught", [Exception, BaseException])
@pytest.mark.parametrize("pause", [0, 1])
def test_an_endless_loop_is_stopped_whatever_it_catches(caught, pause):
    harness = LLMFault()
    harness.inject(faults.unavailable(times=None))
    with pytest.raises(AssertionError, match="Stopped an endless loop"), harness:
        until_it_works(caught, pause)


def test_a_loop_that_never_waits_cannot_outlast_an_outage(llmfault):
    llmfault.outage(duration=1)
    with pytest.raises(AssertionError, match="Stopped an endless loop"):
        llmfault.run(until_it_works, Exception, 0)


def test_a_patient_loop_outlasts_a_long_outage(llmfault):
    llmfault.outage(duration=900)
    assert len(llmfault.run(until_it_works, Exception, 1).attempts) == 901


def test_a_batch_that_fails_throughout_is_no_loop(llmfault):
    def batch():
        client = httpx.Client()
        for document in range(600):
            with contextlib.suppress(httpx.HTTPStatusError):
                post(client, f"document {document}")

    llmfault.outage()
    assert llmfault.run(batch).error is None
