"""Nothing waits in real time unannounced: it works, or it fails and names the cause."""

import logging.handlers
import multiprocessing
import select
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from pytest_llmfault._clock import Aborted, Stuck, patching, real_sleep
from pytest_llmfault._model.errors import HarnessError

DAY = 86_400


def poll(stop):
    while not stop:
        select.select([], [], [], 0.02)


def poll_and_sleep(stop):
    while not stop:
        select.select([], [], [], 0.02)
        time.sleep(1)


@pytest.fixture
def stop():
    flag = []
    yield flag
    flag.append(True)


@pytest.mark.parametrize("daemon", [True, False])
@pytest.mark.parametrize("target", [poll, poll_and_sleep])
def test_a_poller_holds_back_no_sleep(impatient, clock, stop, target, daemon):
    threading.Thread(target=target, args=[stop], daemon=daemon).start()
    clock.wait(DAY)
    assert clock.now == DAY


def test_an_idle_daemon_holds_back_no_timeout(impatient, clock, stop):
    threading.Thread(target=poll, args=[stop], daemon=True).start()
    assert (threading.Event().wait(DAY), clock.now) == (False, DAY)


def test_a_log_listener_holds_nothing_back(clock):
    records = multiprocessing.Queue()
    listener = logging.handlers.QueueListener(records, logging.NullHandler())
    listener.start()
    time.sleep(DAY)
    threading.Event().wait(DAY)
    listener.stop()
    assert clock.now == 2 * DAY


def test_a_daemons_query_is_not_timed_out(clock):
    done = threading.Event()
    threading.Thread(target=lambda: (real_sleep(1.3), done.set()), daemon=True).start()
    assert (done.wait(30), clock.now) == (True, 0)


def test_a_thread_that_is_joined_is_not_in_the_background(impatient, clock, stop):
    thread = threading.Thread(target=poll, args=[stop], daemon=True)
    thread.start()
    time.sleep(DAY)
    stop.append(True)
    thread.join(timeout=1)
    assert (thread.is_alive(), clock.now) == (False, DAY)


@pytest.mark.parametrize("target", [poll, poll_and_sleep])
def test_a_work_item_that_polls_is_named(impatient, clock, errors, stop, target):
    ThreadPoolExecutor().submit(target, stop)
    with pytest.raises(Aborted):
        clock.wait(DAY)
    assert "is blocked in poll" in errors.pop()


def test_a_poller_does_not_hide_a_deadlock(impatient, clock, errors, stop):
    threading.Thread(target=poll, args=[stop], daemon=True).start()
    with pytest.raises(Stuck):
        threading.Event().wait()
    assert "in poll" in errors.pop()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells which threads are blocked.")
def test_a_worker_of_anyio_can_end_a_wait_only_while_it_has_a_job(run_script):
    source = """
        import contextlib, threading, anyio.to_thread
        from pytest_llmfault._clock import Stuck

        with make_clock():
            anyio.run(anyio.to_thread.run_sync, int)
        with contextlib.suppress(Stuck), make_clock():
            threading.Event().wait()

        done = threading.Event()
        job = anyio.to_thread.run_sync, lambda: (real_sleep(0.3), done.set())
        threading.Thread(target=anyio.run, args=job).start()
        with make_clock():
            print(done.wait())
    """
    stuck, is_done = run_script(source)
    assert "could wake it. This is a deadlock. " in stuck
    assert is_done == "True"


def test_slow_real_io_does_not_change_the_order(clock):
    order = []
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda delay: (real_sleep(delay), order.append(delay)), [0.3, 0]))
    assert order == [0.3, 0]


def test_a_thread_that_blocks_on_the_next_one_gives_way(impatient, clock):
    left, right = socket.socketpair()
    with left, right:
        threading.Thread(target=right.sendall, args=[b"x"]).start()
        assert left.recv(1) == b"x"


def test_a_foreign_loop_that_only_sleeps_is_named(run_script):
    [message] = run_script(
        """
        import os, trio
        from pytest_llmfault._clock import watchdog

        watchdog.STALL_BLOCKED = 0.3
        try:
            with make_clock():
                trio.run(trio.sleep, 600)
        finally:
            print(end="", flush=True)
            os._exit(0)  # trio complains at exit about a run that was interrupted.
        """
    )
    assert "does not work under trio" in message


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="nest_asyncio itself breaks on 3.14")
@pytest.mark.parametrize("when", ["before", "inside"])
def test_nest_asyncio(run_script, when):
    run_script(
        f"""
        import asyncio, nest_asyncio

        async def main():
            beside = asyncio.ensure_future(asyncio.sleep(500))
            nest_asyncio.apply()
            asyncio.get_running_loop().run_until_complete(asyncio.sleep(100))
            assert clock.now == 100
            await beside

        if {when!r} == "before":
            nest_asyncio.apply()
        with make_clock() as clock:
            asyncio.run(main())
        assert clock.now == 500
        asyncio.run(asyncio.sleep(0.01))
        """
    )


def test_gevent_sleeps_alone_and_is_refused_otherwise(run_script):
    run_script(
        """
        from gevent import get_hub, monkey, sleep, spawn

        get_hub().exception_stream = None
        errors = []
        with SimulatedClock(on_error=errors.append, on_blocked_loop=print) as clock:
            sleep(600)
            assert (clock.now, errors) == (600, [])
            spawn(sleep, 600).join()
        assert "gevent" in errors.pop()
        sleep(0.01)
        monkey.patch_all()
        try:
            make_clock().__enter__()
        except AssertionError as error:
            errors.append(str(error))
        assert "gevent's monkey patching" in errors.pop()
        """
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("worker", ["raises", "swallows the error", "dies"])
def test_a_request_from_a_forked_worker_fails_the_test(run_script, worker):
    run_script(
        f"""
        import multiprocessing, os, httpx2
        from pytest_llmfault import LLMFault

        def ask(prompt):
            try:
                body = dict(model="gpt-4o", messages=[dict(role="user", content=prompt)])
                httpx2.post("https://api.openai.com/v1/chat/completions", json=body)
            except Exception:
                if {worker!r} == "dies":
                    os._exit(1)
                if {worker!r} == "raises":
                    raise

        try:
            with LLMFault(), multiprocessing.get_context("fork").Pool(1) as pool:
                pool.map(ask, ["Hi"])
        except AssertionError as error:
            assert "A forked process sent a request" in str(error)
            os._exit(0)  # Newer Pythons complain at exit about the buffers of a pool that is kept.
        raise SystemExit("passed")
        """
    )


def test_a_missing_private_name_names_the_version():
    with pytest.raises(HarnessError, match=rf"Python 3\.{sys.version_info.minor}\.\S+ is not supp"):
        patching.Patches().wrap(threading.Thread, "_gone", lambda original: original)
    with pytest.raises(
        HarnessError, match=rf"trio {trio.__version__} is not .* trio\._core\._gone"
    ):
        patching.private(trio, "_core._gone")
