"""What cannot be simulated is reported, and unwound."""

import asyncio
import multiprocessing
import socket
import threading
import time
from unittest import mock

import pytest
import trio

from pytest_llmfault._clock import Aborted, scheduler

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture
def refused(clock, errors):
    def run(function, *args, cause):
        with pytest.raises(Aborted):
            function(*args)
        (message,) = errors
        errors.clear()
        assert cause in message
        assert "virtual_time=False" in message

    return run


@pytest.mark.parametrize("library", ["trio", "uvloop"])
@pytest.mark.parametrize("call", ["check_caller", "await_"])
def test_foreign_loops(clock, refused, library, call):
    async def main():
        await clock.await_(1) if call == "await_" else clock.check_caller()

    if library == "trio":
        refused(trio.run, main, cause="trio")
    else:
        refused(pytest.importorskip("uvloop").run, main(), cause="uvloop")


@pytest.mark.parametrize("name", ["time.sleep", "asyncio.sleep"])
def test_mocked_sleep(clock, refused, name):
    with mock.patch(name):
        refused(clock.check_caller, cause=f"{name} is mocked")
    clock.check_caller()


@pytest.mark.parametrize("name", ["monotonic", "perf_counter", "time"])
def test_busy_wait_on_a_clock(impatient, refused, name):
    def spin():
        deadline = getattr(time, name)() + 1
        while getattr(time, name)() < deadline:
            pass

    refused(spin, cause="busy wait")


def test_busy_wait_on_a_flag(impatient, refused):
    def spin():
        flag = []
        threading.Timer(1, flag.append, [True]).start()
        while not flag:
            pass

    refused(spin, cause="spin")


def test_busy_wait_in_another_thread(impatient, refused):
    def spin():
        while True:
            pass

    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    refused(time.sleep, 1, cause="spin")
    thread.join()
    assert not thread.is_alive()


def test_busy_wait_on_a_loop(impatient, refused):
    async def spin():
        task = asyncio.create_task(asyncio.sleep(1))
        while not task.done():
            await asyncio.sleep(0)

    refused(asyncio.run, spin(), cause="busy wait")


def test_deadlock(impatient, refused):
    def wait_for_nobody():
        threading.Event().wait()

    refused(wait_for_nobody, cause="wait_for_nobody")


def test_deadlock_on_a_loop(impatient, refused):
    refused(asyncio.run, asyncio.Event().wait(), cause="deadlock")


@pytest.fixture
def sockets():
    left, right = socket.socketpair()
    with left, right:
        yield left, right
        right.sendall(b"end")


def test_unknown_wait_in_a_thread(impatient, refused, sockets):
    def listen():
        sockets[0].recv(1)

    threading.Thread(target=listen).start()
    refused(threading.Event().wait, 1, cause="listen")


def test_unknown_wait_in_the_test_thread(impatient, refused, sockets):
    def listen():
        sockets[0].recv(1)

    threading.Timer(1, sockets[1].sendall, [b"x"]).start()
    refused(listen, cause="listen")


def test_runaway(refused, monkeypatch):
    monkeypatch.setattr(scheduler, "_RUNAWAY_JUMPS", 1000)

    def poll():
        while True:
            time.sleep(5)

    refused(poll, cause="ran away")


def test_long_runs_that_get_somewhere_are_no_runaway(clock, monkeypatch):
    monkeypatch.setattr(scheduler, "_RUNAWAY_JUMPS", 100)
    for _ in range(200):
        clock.check_caller()
        time.sleep(3600)
    threading.Thread(target=lambda: [time.sleep(3600) for _ in range(200)]).start()
    clock.advance(200 * 3600)
    assert clock.now == 400 * 3600


def test_a_lock_of_multiprocessing_is_named(impatient, refused):
    refused(lambda: multiprocessing.Event().wait(3), cause="timeouts are not simulated")
