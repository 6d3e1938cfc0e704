"""Other HTTP stacks cannot reach a provider's host: here, a loopback server registered as one."""

import contextlib
import http.client
import socket
import urllib.request

import pytest
import requests

from pytest_llmfault import LLMFault

STACKS = {
    "requests": lambda server: requests.get(server.url),
    "urllib": lambda server: urllib.request.urlopen(server.url).close(),
    "socket": lambda server: socket.create_connection(server.server_address).close(),
}


@pytest.mark.parametrize("stack", STACKS)
def test_a_providers_host_is_refused_even_if_the_error_is_swallowed(provider, stack):
    cause = "not one that can be simulated" if stack == "requests" else "not intercepted"
    refused = pytest.raises(AssertionError, match=f"{provider.host}.* {cause}")
    with refused, LLMFault(), contextlib.suppress(Exception):
        STACKS[stack](provider)
    assert provider.seen == []


def test_a_connection_opened_earlier_is_refused_too(provider):
    with contextlib.closing(http.client.HTTPConnection(provider.host)) as connection:
        connection.connect()
        with pytest.raises(AssertionError, match="not intercepted"), LLMFault():
            connection.request("GET", "/")
    assert provider.seen == []


@pytest.mark.parametrize("stack", ["requests", "urllib"])
def test_any_other_host_is_reached(server, stack):
    with LLMFault():
        STACKS[stack](server)
    assert server.seen == ["/"]
