"""In an explorer's long wait, timers that only poll fire late, and all else stays as it is."""

import asyncio
import contextlib
import queue
import threading
import time

import pytest

HOURS = 7200


def poll_in_thread(period, on_round):
    def poll():
        while True:
            with contextlib.suppress(queue.Empty):
                queue.Queue().get(timeout=period)
            on_round()

    threading.Thread(target=poll, daemon=True).start()


async def poll_in_task(period, on_round):
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), period)
        on_round()


def wait_beside_threads(clock, seconds, *pollers):
    for poller in pollers:
        poll_in_thread(*poller)
    with clock.skipping_idle_rounds(seconds):
        clock.advance(seconds)


def wait_beside_tasks(clock, seconds, *pollers):
    async def main():
        tasks = [asyncio.create_task(poll_in_task(*poller)) for poller in pollers]
        with clock.skipping_idle_rounds(seconds):
            await asyncio.sleep(seconds)
        assert not any(task.done() for task in tasks)

    asyncio.run(main())


@pytest.fixture(params=[wait_beside_threads, wait_beside_tasks])
def wait_beside(request):
    return request.param


@pytest.mark.parametrize("period", [0.01, 1, 5])
def test_a_poller_misses_most_rounds_but_not_the_first_or_the_last(clock, wait_beside, period):
    rounds, began = [], time.time()
    wait_beside(clock, HOURS, (period, lambda: rounds.append(clock.now)))

    assert clock.has_skipped_rounds
    assert clock.now == time.time() - began == HOURS
    assert len(rounds) < 200
    assert rounds[:64] == pytest.approx([period * number for number in range(1, 65)])
    assert rounds[-1] - rounds[-2] == pytest.approx(period)
    assert HOURS - rounds[-1] < period * 1.001


def test_a_long_timer_fires_at_its_own_time_beside_a_poller(clock, wait_beside):
    slow = []
    wait_beside(clock, HOURS, (0.1, lambda: None), (1000, lambda: slow.append(clock.now)))

    assert clock.has_skipped_rounds
    assert slow == [1000, 2000, 3000, 4000, 5000, 6000, 7000]


def test_a_poller_that_keeps_sending_requests_misses_nothing(clock, wait_beside):
    rounds = []

    def flush_each_minute():
        rounds.append(clock.now)
        if len(rounds) % 60 == 0:
            clock.check_caller()

    wait_beside(clock, 300.5, (1, flush_each_minute))

    assert len(rounds) == 300
    assert not clock.has_skipped_rounds


def test_nothing_is_skipped_while_a_request_is_under_way(clock):
    threading.Thread(target=clock.wait, args=(1000,), daemon=True).start()
    wait_beside_threads(clock, 200, (1, lambda: None))

    assert not clock.has_skipped_rounds


def test_a_later_wait_plays_every_round(clock):
    rounds = []
    wait_beside_threads(clock, 200.5, (1, lambda: rounds.append(clock.now)))
    rounds.clear()
    clock.advance(200)

    assert len(rounds) == 200


def test_a_poller_with_a_fixed_rate_makes_up_its_rounds(clock):
    rounds = 0

    def poll():
        nonlocal rounds
        due = time.monotonic()
        while True:
            due += 1
            time.sleep(max(due - time.monotonic(), 0))
            rounds += 1

    threading.Thread(target=poll, daemon=True).start()
    wait_beside_threads(clock, 500.5)

    assert clock.has_skipped_rounds
    assert rounds == 500
