"""`verify` simulates an undeclared host that is down, if an empty reply will do."""

import socket
from contextlib import suppress

import httpx
import hypothesis
import pytest

from pytest_llmfault import SpecViolation
from tests.sdks import chat

QUICK = hypothesis.settings(max_examples=1, database=None)
URL = "https://search.invalid/q"


@pytest.fixture(autouse=True)
def _no_name_is_known(monkeypatch):
    def lookup(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr("_socket.getaddrinfo", lookup)


def searching(read):
    def ask(prompt):
        with suppress(Exception):
            read(httpx.get(URL, timeout=None).json())
        with suppress(Exception):
            chat(prompt, max_retries=0, timeout=9)
        return "Noted."

    return lambda: ask


@pytest.mark.parametrize("isolate", [False, True])
def test_its_faults_are_tried(llmfault, isolate):
    with pytest.raises(SpecViolation, match="no-timeout") as raised:
        llmfault.verify(searching(len), settings=QUICK, isolate=isolate)
    assert "llmfault.service('search', 'https://search.invalid', reply={})" in str(raised.value)


def test_it_stays_down_if_the_reply_is_no_use(llmfault):
    coverage = llmfault.verify(searching(lambda found: found["hits"]), settings=QUICK)
    assert any('llmfault.service("search"' in each for each in coverage.unchecked)
