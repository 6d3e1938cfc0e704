"""A timeout around real I/O lasts as long as it would in real time, and no other does."""

import _thread
import asyncio
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import aiohttp
import anyio
import pytest

from pytest_llmfault._clock import Aborted, loop_io, real_sleep
from tests.sdks import httpx

SILENCE = 0.1
ROWS = b"first row\n", b"last row\n"
HEAD = b"HTTP/1.1 200 OK\r\nContent-Length: 19\r\n\r\n"
SLOW_PROCESS = f"import time; input(); print('first row'); time.sleep({SILENCE}); print('last row')"
DAY = 86_400

# A wait that is wrongly held in real time lasts a day.
pytestmark = pytest.mark.timeout(30)


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    """Any silence is then longer than the time that all recent I/O is given."""
    for name in "_BEFORE_SLEEP", "_BEFORE_TIMEOUT_OF_PROVIDER", "_BEFORE_TIMEOUT":
        monkeypatch.setattr(loop_io, name, (0, 0))


@pytest.fixture
def serve():
    """Starts a server outside the simulation, which sends each part after a silence."""
    server = socket.create_server(("127.0.0.1", 0))
    connections = []

    def answer(parts, silence, speaks_first):
        connections.append(connection := server.accept()[0])
        if speaks_first or connection.recv(1000):
            for part in parts:
                real_sleep(silence)
                connection.sendall(part)

    def serve(*parts, silence=SILENCE, speaks_first=False):
        _thread.start_new_thread(answer, (parts, silence, speaks_first))
        return server.getsockname()

    with server:
        yield serve
    for connection in connections:
        connection.close()


@asynccontextmanager
async def connected(address, request=b"select"):
    reader, writer = await asyncio.open_connection(*address)
    try:
        if request:
            writer.write(request)
        yield reader
    finally:
        writer.close()


@asynccontextmanager
async def beside(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()


async def heartbeat():
    while True:
        await asyncio.sleep(1)


async def streams(serve):
    async with connected(serve(*ROWS)) as reader:
        return await reader.readexactly(19)


async def server_speaks_first(serve):
    async with connected(serve(*ROWS, speaks_first=True), request=None) as reader:
        return await reader.readexactly(19)


async def raw_socket(serve):
    loop = asyncio.get_running_loop()
    with socket.create_connection(serve(*ROWS)) as connection:
        connection.setblocking(False)
        await loop.sock_sendall(connection, b"select")
        return await loop.sock_recv(connection, 10) + await loop.sock_recv(connection, 10)


async def anyio_stream(serve):
    async with await anyio.connect_tcp(*serve(*ROWS)) as stream:
        await stream.send(b"select")
        return await stream.receive(10) + await stream.receive(10)


async def with_httpx(serve):
    async with httpx.AsyncClient(trust_env=False) as client:
        return (await client.get("http://{}:{}".format(*serve(HEAD, *ROWS)))).content


async def with_aiohttp(serve):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(20, sock_read=10)) as session:
        return await (await session.get("http://{}:{}".format(*serve(HEAD, *ROWS)))).read()


async def subprocess_pipes(serve):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-Suc", SLOW_PROCESS),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    return (await process.communicate(b"\n"))[0]


async def relayed_by_a_task(serve):
    rows = asyncio.Queue()

    async def relay(reader):
        async for row in reader:
            rows.put_nowait(row)

    async with connected(serve(*ROWS)) as reader, beside(relay(reader)):
        return await asyncio.wait_for(rows.get(), 10) + await asyncio.wait_for(rows.get(), 10)


async def in_a_task_group(serve):
    async with asyncio.TaskGroup() as group:
        task = group.create_task(asyncio.wait_for(asyncio.shield(streams(serve)), 10))
    return task.result()


async def behind_a_server_of_the_test(serve):
    async def forward(reader, writer):
        writer.write(await streams(serve))
        writer.close()

    server = await asyncio.start_server(forward, "127.0.0.1", 0)
    async with server, connected(server.sockets[0].getsockname(), request=None) as reader:
        return await reader.read()


@pytest.mark.parametrize(
    "query",
    [
        *(streams, server_speaks_first, raw_socket, anyio_stream, with_httpx, with_aiohttp),
        *(subprocess_pipes, relayed_by_a_task, in_a_task_group, behind_a_server_of_the_test),
    ],
)
def test_a_slow_reply_in_parts(clock, serve, query):
    assert asyncio.run(asyncio.wait_for(query(serve), 30)) == b"".join(ROWS)
    assert clock.now == 0


def test_a_slow_reply_to_another_thread(clock, serve):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(asyncio.run, streams(serve)).result(timeout=30) == b"".join(ROWS)


def test_a_slow_reply_while_the_provider_hangs(clock, serve):
    async def query():
        async with connected(serve(*ROWS)) as reader:
            first = await asyncio.wait_for(reader.readline(), 30)
            await asyncio.sleep(1)
            return first + await asyncio.wait_for(reader.readline(), 30)

    async def main():
        async with beside(query()) as task:
            await clock.await_(DAY)
            return await task

    assert asyncio.run(main()) == b"".join(ROWS)


def test_a_heartbeat_leaves_the_rest_of_the_timeout_for_the_provider(clock, serve):
    async def main():
        async with beside(heartbeat()), asyncio.timeout(30):
            rows = await streams(serve)
            await clock.await_(20)
            return rows

    assert asyncio.run(main()) == b"".join(ROWS)


def test_a_reply_that_stops_half_way_times_out(clock, serve):
    async def main():
        async with connected(serve(ROWS[0], silence=0)) as reader, beside(heartbeat()):
            await asyncio.wait_for(reader.read(), 0.2)

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert clock.now == 0.2


def test_a_slow_reply_with_no_timeout_is_no_deadlock(impatient, clock, serve):
    async def main():
        async with connected(serve(b"row", silence=1, speaks_first=True), request=None) as reader:
            return await reader.read(3)

    assert asyncio.run(main()) == b"row"


def test_a_deadlock_beside_a_listener_is_reported(impatient, clock, errors, serve):
    async def main():
        async with connected(serve(b"ok", silence=0)) as reader:
            await reader.readexactly(2)
            async with beside(reader.read()):
                await asyncio.Event().wait()

    with pytest.raises(Aborted):
        asyncio.run(main())
    assert "deadlock" in errors.pop()


async def unread(reader):
    pass


async def listening(reader):
    await reader.read()


async def polling(reader, period=0.1):
    while True:
        try:
            await asyncio.wait_for(reader.read(1), period)
        except TimeoutError:
            period = 3600


@pytest.mark.parametrize("listener", [unread, listening, polling])
@pytest.mark.parametrize("wait", ["the provider", "an event"])
def test_an_idle_connection_holds_no_other_timeout(clock, serve, listener, wait):
    async def main():
        async with connected(serve(b"ok", silence=0)) as reader:
            await reader.readexactly(2)
            async with beside(listener(reader)), asyncio.timeout(DAY):
                await (clock.await_(2 * DAY) if wait == "the provider" else asyncio.Event().wait())

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert clock.now == DAY


def test_a_write_that_needs_no_answer_holds_no_timeout_of_the_provider(clock, serve, monkeypatch):
    for name in "_BEFORE_TIMEOUT_OF_PROVIDER", "_BEFORE_TIMEOUT":
        monkeypatch.setattr(loop_io, name, (DAY, DAY))

    async def main():
        async with connected(serve()):
            await asyncio.wait_for(clock.await_(2 * DAY), DAY)

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert clock.now == DAY


def test_a_listener_that_never_heard_anything_holds_no_timeout(clock, serve):
    async def main():
        address = serve(speaks_first=True)
        async with (
            connected(address, request=None) as reader,
            beside(polling(reader, 3600)) as task,
        ):
            await asyncio.wait([task, asyncio.create_task(clock.await_(DAY))], timeout=DAY / 2)

    asyncio.run(main())
    assert clock.now == DAY / 2


def test_a_server_of_the_test_times_out_in_simulated_time(clock):
    async def hang(reader, writer):
        try:
            await asyncio.sleep(2 * DAY)
        finally:
            writer.close()

    async def main():
        server = await asyncio.start_server(hang, "127.0.0.1", 0)
        async with connected(server.sockets[0].getsockname()) as reader:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(reader.read(), DAY)
        server.close()

    asyncio.run(main())
    assert clock.now == DAY


def slow_call():
    real_sleep(1)
    return "done"


def test_a_slow_call_in_an_executor(impatient, clock):
    async def main():
        async with beside(heartbeat()):
            return await asyncio.wait_for(asyncio.to_thread(slow_call), 30)

    assert asyncio.run(main()) == "done"
    with ThreadPoolExecutor() as pool:
        assert pool.submit(slow_call).result(timeout=30) == "done"


def test_a_call_in_an_executor_that_really_is_too_slow_times_out(impatient, clock):
    left, right = socket.socketpair()
    with left, right, ThreadPoolExecutor() as pool:
        started = time.monotonic()
        with pytest.raises(TimeoutError):
            pool.submit(left.recv, 1).result(timeout=0.5)
        right.sendall(b"x")
    assert time.monotonic() - started == 0.5
