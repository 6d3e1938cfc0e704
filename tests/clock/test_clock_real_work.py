"""Real work is not timed out by a jump."""

import _thread
import asyncio
import multiprocessing
import socket
import socketserver
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from pytest_llmfault._clock import Aborted, loop_io, real_sleep, watchdog

SHORT_PROCESS = [sys.executable, "-S", "-c", "import time; time.sleep(0.2)"]


class SlowDatabase(socketserver.StreamRequestHandler):
    def handle(self):
        for _ in self.rfile:
            for part in (b"one ", b"two\n"):
                time.sleep(0.1)
                self.wfile.write(part)


@pytest.fixture
def database(clock):
    """Started under the clock, as a fixture of a marked test is."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), SlowDatabase) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server.server_address
        server.shutdown()
        thread.join()


def query(address):
    with socket.create_connection(address) as connection, connection.makefile("rb") as file:
        connection.sendall(b"select\n")
        return file.readline()


async def aquery(address):
    reader, writer = await asyncio.open_connection(*address)
    try:
        writer.write(b"select\n")
        return await reader.readline()
    finally:
        writer.close()


def compute():
    started = time.thread_time()
    while time.thread_time() - started < 0.2:
        sum(range(1000))
    return "computed"


def poll_process():
    deadline = time.monotonic() + 30
    with subprocess.Popen(SHORT_PROCESS) as process:
        while process.poll() is None:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    return process.returncode


def test_a_worker_that_queries_computes_or_runs_a_process(clock, database):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(query, database).result(timeout=30) == b"one two\n"
        assert pool.submit(compute).result(timeout=0.001) == "computed"
        assert pool.submit(subprocess.call, SHORT_PROCESS, timeout=30).result(timeout=30) == 0
    assert clock.now == 0


def test_polling_a_process(clock):
    assert poll_process() == 0


def test_a_process_pool(clock):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(time.sleep, 0.1).result(timeout=100) is None
    assert clock.now == 0


def test_an_async_query(clock, database):
    assert asyncio.run(asyncio.wait_for(aquery(database), 30)) == b"one two\n"
    assert clock.now == 0


def test_an_async_query_beside_a_heartbeat(clock, database):
    async def heartbeat():
        while True:
            await asyncio.sleep(1)

    async def main():
        task = asyncio.create_task(heartbeat())
        try:
            return await asyncio.wait_for(aquery(database), 30)
        finally:
            task.cancel()

    assert asyncio.run(main()) == b"one two\n"


def test_an_async_subprocess(clock):
    async def main():
        process = await asyncio.create_subprocess_exec(*SHORT_PROCESS)
        return await asyncio.wait_for(process.wait(), 30)

    assert asyncio.run(main()) == 0
    assert clock.now == 0


def test_an_idle_connection_does_not_hold_the_clock(clock, database):
    async def main():
        _, writer = await asyncio.open_connection(*database)
        await asyncio.sleep(3000)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(clock.await_(3600), 1000)
        writer.close()

    asyncio.run(main())
    assert clock.now == 4000


def test_real_work_holds_the_clock(clock):
    async def main():
        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        # Not a `threading.Thread`, which would take part and so hold the clock by itself.
        _thread.start_new_thread(
            lambda: (real_sleep(0.1), loop.call_soon_threadsafe(answer.set_result, "late")), ()
        )
        with clock.real_work():
            return await asyncio.wait_for(answer, 30)

    assert asyncio.run(main()) == "late"
    assert clock.now == 0


def test_real_work_that_really_is_too_slow_times_out(clock):
    with clock.real_work():
        assert not threading.Event().wait(0.5)
    assert clock.now == 0.5


@pytest.mark.parametrize("period", [0.7, 1], ids=["before it", "together with it"])
def test_sleeps_do_not_use_up_the_timeout_of_a_query(clock, monkeypatch, period):
    monkeypatch.setattr(loop_io, "_BEFORE_SLEEP", (0, 0))  # as after the query's first second
    left, right = socket.socketpair()

    async def heartbeat():
        while True:
            await asyncio.sleep(period)

    async def main():
        reader, writer = await asyncio.open_connection(sock=left)
        task = asyncio.create_task(heartbeat())
        writer.write(b"select")
        _thread.start_new_thread(lambda: (real_sleep(1.5), right.sendall(b"row")), ())
        try:
            return await asyncio.wait_for(reader.read(3), 30)
        finally:
            task.cancel()
            writer.close()

    with right:
        assert asyncio.run(main()) == b"row"


def test_a_query_that_is_never_answered_times_out(clock):
    left, right = socket.socketpair()

    async def main():
        reader, writer = await asyncio.open_connection(sock=left)
        writer.write(b"select")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(reader.read(3), 0.25)
        writer.close()

    with right:
        asyncio.run(main())
    assert clock.now == 0.25


def test_a_sleep_ends_while_another_thread_waits_for_its_transaction(clock, tmp_path):
    def write(_):
        database = sqlite3.connect(tmp_path / "db", timeout=30, isolation_level=None)
        database.execute("begin immediate")
        time.sleep(0.5)
        database.close()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, range(2)))
    assert clock.now == 1


def test_short_sleeps_do_not_hide_a_stall(clock, errors, monkeypatch):
    monkeypatch.setattr(watchdog, "STALL_BLOCKED", 1.5)
    monkeypatch.setattr(watchdog, "STALL_POLLING", 1.5)
    left, right = socket.socketpair()
    with left, right:
        ThreadPoolExecutor().submit(left.recv, 1)
        with pytest.raises(Aborted):
            [time.sleep(0.1) for _ in range(20)]
        right.sendall(b"x")
    assert "stalled" in errors.pop()
