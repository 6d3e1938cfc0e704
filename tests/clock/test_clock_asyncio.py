"""Event loops in simulated time."""

import asyncio
import gc
import threading
import time

import anyio
import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from pytest_llmfault._clock import Aborted


def test_tasks_wake_together_in_order_of_arrival(clock):
    order = []

    async def task(number):
        await asyncio.sleep(10)
        order.append(number)

    async def main():
        await asyncio.gather(*map(task, range(1000)))

    asyncio.run(main())
    assert (clock.now, order) == (10, list(range(1000)))


async def with_timeout(work):
    async with asyncio.timeout(7.3):
        await work


async def with_fail_after(work):
    with anyio.fail_after(7.3):
        await work


@pytest.mark.parametrize(
    "limit", [with_timeout, with_fail_after, lambda w: asyncio.wait_for(w, 7.3)]
)
def test_timeouts_end_a_hang_exactly(clock, limit):
    clock.advance(0.1)
    with pytest.raises(TimeoutError):
        asyncio.run(limit(clock.await_(3600)))
    assert clock.now == 7.4


def test_only_a_blocking_sleep_blocks_the_loop(clock, blocked):
    async def main():
        time.sleep(0)
        clock.advance(1)
        clock.wait(2)
        await asyncio.to_thread(time.sleep, 4)
        time.sleep(8)

    asyncio.run(main())
    assert (clock.now, blocked) == (15, [8])


@pytest.mark.asyncio
async def test_clock_opens_and_closes_inside_a_running_loop(make_clock):
    fired = []
    older = asyncio.get_running_loop().call_later(1000, fired.append, "older")
    for _ in range(3):
        with make_clock() as clock:
            await asyncio.sleep(100)
        assert clock.now == 100
    await asyncio.sleep(0.001)
    assert 600 < older.when() - time.monotonic() <= 700
    with make_clock():
        await asyncio.sleep(700)
    assert fired == ["older"]


@pytest.mark.asyncio
async def test_outer_timers_wait_for_the_inner_clock(clock, make_clock):
    async with asyncio.timeout(5):
        with make_clock():
            await asyncio.sleep(100)
        await asyncio.sleep(4)
    assert clock.now == 4


@pytest.mark.asyncio
async def test_leftover_tasks_end_quietly_and_services_survive(make_clock, caplog):
    done, jobs, one_at_a_time = [], asyncio.Queue(), asyncio.Semaphore()

    async def work():
        async with one_at_a_time:
            await asyncio.sleep(10)
            done.append("leftover")

    async def serve():
        done.append(await jobs.get())

    with make_clock():
        tasks = [asyncio.create_task(coroutine) for coroutine in (serve(), work(), work())]
        await asyncio.sleep(1)
        tasks.append(asyncio.create_task(work()))
    with make_clock():
        jobs.put_nowait("service")
        await asyncio.sleep(100)
    assert all(task.done() for task in tasks)
    del tasks
    gc.collect()
    assert (done, caplog.text) == (["service"], "")


def test_abort_ends_current_and_later_sleeps(clock):
    async def main():
        waits = asyncio.sleep(10), clock.await_(10), anyio.sleep_forever()
        tasks = [asyncio.create_task(wait) for wait in waits]
        await asyncio.sleep(1)
        clock.abort("enough")
        return await asyncio.gather(*tasks, asyncio.sleep(1), return_exceptions=True)

    assert [repr(error) for error in asyncio.run(main())] == [repr(Aborted("enough"))] * 4
    assert clock.now == 1


def test_loops_in_several_threads(clock):
    ends = []

    async def main(seconds):
        await asyncio.sleep(seconds)
        await asyncio.to_thread(time.sleep, seconds)
        ends.append(clock.now)

    threads = [threading.Thread(target=asyncio.run, args=[main(n)]) for n in (3, 1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ends == [2, 4, 6]


def test_a_loop_older_than_the_clock_is_adopted_and_let_go(make_clock):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(timeout=30)

    try:
        run(asyncio.sleep(0))
        for _ in range(20):
            with make_clock() as clock:
                run(asyncio.sleep(20))
            assert clock.now == 20
        assert run(asyncio.sleep(0.001, "real")) == "real"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def test_a_spinning_loop_lets_threads_run(clock):
    async def main():
        future = asyncio.get_running_loop().run_in_executor(None, str, "done")
        while not future.done():
            await asyncio.sleep(0)
        return future.result()

    assert asyncio.run(main()) == "done"


@pytest.fixture
def web_app():
    def in_worker(request):
        time.sleep(30)
        return PlainTextResponse("sync")

    async def streaming(request):
        async def chunks():
            for chunk in "ab":
                await asyncio.sleep(5)
                yield chunk

        return StreamingResponse(chunks())

    return Starlette(routes=[Route("/sync", in_worker), Route("/stream", streaming)])


def use(client):
    assert (client.get("/sync").text, client.get("/stream").text) == ("sync", "ab")


def test_test_client(clock, web_app):
    use(TestClient(web_app))
    assert clock.now == 40


def test_test_client_older_than_the_clocks(make_clock, web_app):
    with TestClient(web_app) as client:
        for _ in range(10):
            with make_clock() as clock:
                use(client)
            assert clock.now == 40


def test_test_client_of_an_outer_clock(clock, make_clock, web_app):
    with TestClient(web_app) as client:
        for _ in range(10):
            with make_clock() as inner:
                use(client)
            assert inner.now == 40
        use(client)
    assert clock.now == 40
