"""A thread that is at work when its test ends must not reach the provider afterwards."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import aiohttp
import httpx2
import pytest
import requests

from pytest_llmfault import LLMFault
from pytest_llmfault._clock import Aborted
from tests.sdks import chat

BODY = {"model": "gpt-4o", "messages": []}


@pytest.fixture
def real_work():
    """Two ends of a socket: a read of the first is a wait that no clock knows."""
    near, far = socket.socketpair()
    with near, far:
        yield near, far
    with LLMFault():  # takes away the patches that were kept
        pass


@pytest.fixture
def leftover(real_work):
    """Leaves a thread at work. After the block, it goes on with `then`, and its errors are told."""
    near, far = real_work

    @contextmanager
    def leave(then):
        errors = []

        def work():
            near.recv(1)
            try:
                then()
            except BaseException as error:
                errors.append(type(error))

        thread = threading.Thread(target=work)
        with LLMFault():
            thread.start()
        try:
            yield errors
        finally:
            far.send(b".")
            thread.join()

    return leave


def through_aiohttp(url):
    async def post():
        async with aiohttp.ClientSession() as session:
            await session.post(f"{url}/chat/completions", json=BODY)

    asyncio.run(post())


def through_a_pool(url):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(chat, base_url=url).result()


SENDERS = {
    "sdk": lambda url: chat(base_url=url),
    "aiohttp": through_aiohttp,
    "requests": lambda url: requests.post(f"{url}/chat/completions", json=BODY),
    "pool": through_a_pool,
}


@pytest.mark.parametrize("sender", SENDERS)
def test_a_later_request_is_unwound(sender, leftover, provider):
    with leftover(lambda: SENDERS[sender](provider.url)) as errors:
        pass
    assert (errors, provider.seen) == ([Aborted], [])


def test_so_is_one_from_a_thread_that_it_starts(leftover, provider):
    def delegate():
        thread = threading.Thread(target=chat, kwargs={"base_url": provider.url})
        thread.start()
        thread.join()

    with leftover(delegate) as errors:
        pass
    assert (errors, provider.seen) == ([], [])


def test_so_is_one_that_was_still_queued(real_work, provider):
    near, far = real_work
    with ThreadPoolExecutor(1) as pool:
        pool.submit(near.recv, 1)
        with LLMFault():
            queued = pool.submit(chat, base_url=provider.url)
        far.send(b".")
    assert (type(queued.exception()), provider.seen) == (Aborted, [])


def test_it_takes_no_part_in_a_later_test_in_real_time(leftover, provider):
    with leftover(lambda: chat(base_url=provider.url)) as errors:
        later = LLMFault(virtual_time=False).__enter__()
    later.__exit__(None, None, None)
    assert (errors, provider.seen, len(later.history.attempts)) == ([Aborted], [], 0)


def test_other_threads_and_other_hosts_are_left_alone(leftover, provider, server):
    original = httpx2.Client._send_single_request
    with leftover(lambda: httpx2.get(f"{server.url}/orders")) as errors:
        assert chat(base_url=provider.url) == "from the server"
        with LLMFault() as later:
            assert chat(base_url=provider.url) != "from the server"
        assert len(later.history.attempts) == 1
    assert (errors, server.seen, len(provider.seen)) == ([], ["/orders"], 1)
    with LLMFault():
        pass
    assert httpx2.Client._send_single_request is original
