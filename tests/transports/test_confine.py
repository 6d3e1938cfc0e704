"""What a confined application, or one that an explorer repeats, may reach."""

import asyncio
import contextlib
import multiprocessing
import os
import platform
import socket
import subprocess
import sys

import pytest

from pytest_llmfault import HarnessError, LLMFault, NotExercised
from pytest_llmfault._provider import outside
from pytest_llmfault._verify import verify as verifying
from tests.explorer.pasting import QUICK
from tests.loopback import loopback_server, other_process
from tests.sdks import chat

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its servers")


@pytest.fixture
def path(tmp_path_factory):
    return str(tmp_path_factory.mktemp("s") / "s")  # A socket's path must be short.


def connect(address):
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as client:
        client.connect(address if isinstance(address, str) else ("127.0.0.1", address))


async def connect_async(port):
    (await asyncio.open_connection("localhost", port))[1].close()


def test_another_programs_server_is_refused(llmfault, path):
    with other_process(path) as port:
        llmfault.confine(allow_hosts=[f"localhost:{port + 1}"])
        calls = [llmfault.run(connect, port), llmfault.run(connect, path)]
        calls.append(llmfault.run(connect_async, port))
    assert all("pytest-llmfault refused" in str(call.error) for call in calls)


@pytest.mark.parametrize("host", ["localhost:{}", "127.0.0.1:{}", "[::1]:{}", "LOCALHOST", "*"])
def test_a_server_that_is_named_is_reached(llmfault, path, host):
    with other_process(path) as port:
        llmfault.confine(allow_hosts=[host.format(port), path])
        assert [llmfault.run(connect, each).error for each in (port, path)] == [None, None]


def test_a_server_in_the_same_process_is_reached(llmfault):
    llmfault.confine()
    with loopback_server() as server:
        assert llmfault.run(connect, server.server_port).error is None


@on_linux
def test_a_server_that_the_application_starts_is_reached(llmfault, path):
    llmfault.confine(allow_subprocess=True)
    with other_process(path) as port:
        assert [llmfault.run(connect, each).error for each in (port, path)] == [None, None]


def confined(llmfault):
    llmfault.confine()
    return llmfault


async def start_async(path):
    await (await asyncio.create_subprocess_exec("touch", path)).wait()


@pytest.mark.parametrize(
    ("start", "name"),
    [
        (lambda path: subprocess.run(["touch", path]), "touch"),
        (lambda path: subprocess.run(f"touch {path}", shell=True), "touch"),
        (lambda path: os.system(f"TOKEN=secret touch {path}"), "touch"),
        (lambda path: os.posix_spawnp("touch", ["touch", path], os.environ), "touch"),
        (lambda path: multiprocessing.Process(target=os.mkdir, args=[path]).start(), "multipro"),
        (start_async, "touch"),
    ],
    ids=["subprocess", "shell", "system", "posix_spawn", "multiprocessing", "asyncio"],
)
def test_a_subprocess_is_refused(path, start, name):
    with pytest.raises(HarnessError, match=f"Refused to start {name}"), LLMFault() as llmfault:
        confined(llmfault).run(start, path)
    assert not os.path.exists(path)


def test_asking_about_the_machine_is_not_refused(llmfault):
    llmfault.confine()
    assert llmfault.run(platform.architecture).result()[0].endswith("bit")


@pytest.fixture
def on_the_internet(monkeypatch):
    """An address that is kept for documentation, and that the suite could not reach anyway."""
    monkeypatch.setattr(outside, "is_public", "192.0.2.1".__eq__)
    monkeypatch.setattr(verifying, "default_scenarios", lambda profile: ())
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(2, 1, 6, "", ("192.0.2.1", 443))])

    def notify():
        socket.create_connection(("hooks.invalid", 443))

    return notify


def careful_chat(prompt):
    with contextlib.suppress(Exception):
        chat(prompt, max_retries=0, timeout=9)
    return "Noted."


def test_verify_keeps_off_the_internet_and_says_so(on_the_internet):
    errors = set()

    def ask(prompt):
        try:
            on_the_internet()
        except OSError as error:
            errors.add(error.strerror)
        return careful_chat(prompt)

    with LLMFault() as llmfault:
        coverage = llmfault.verify(lambda: ask, settings=QUICK)
    assert errors == {"pytest-llmfault refused a connection to hooks.invalid"}
    assert any("connection to hooks.invalid" in each for each in coverage.unchecked)


def test_verify_does_not_pass_an_application_that_needs_the_internet(on_the_internet):
    with (
        pytest.raises(NotExercised, match=r"needs a connection to hooks\.invalid"),
        LLMFault() as llmfault,
    ):
        llmfault.verify(lambda: lambda p: (careful_chat(p), on_the_internet()), settings=QUICK)


def test_an_ordinary_test_is_not_kept_off_it(on_the_internet):
    with LLMFault() as llmfault:
        assert "the test suite is offline" in str(llmfault.run(on_the_internet).error)


@pytest.mark.parametrize(("address", "expected"), [("1.1.1.1", True), ("172.17.0.2", False)])
def test_which_addresses_are_public(address, expected):
    assert outside.is_public(address) is expected
