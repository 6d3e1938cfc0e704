"""Limiters that wait for an instant to pass, and timeouts that rest on a signal."""

import asyncio
import contextlib
import signal
import time

import pytest


def window(now):
    """The waits of a limiter that lets a request through once the last is over a minute old."""
    for _ in range(3):
        last = now()
        while now() - last <= 60:
            yield max(last + 60 - now(), 0)


@pytest.mark.parametrize("name", ["time", "monotonic"])
def test_a_limiter_that_sleeps_to_the_very_end_of_its_window(clock, name):
    async def main():
        for wait in window(getattr(time, name)):
            await asyncio.sleep(wait)

    for wait in window(getattr(time, name)):
        time.sleep(wait)
    asyncio.run(main())
    assert 360 < clock.now < 360.0001


def test_yielding_alone_takes_no_time(clock):
    async def main():
        async with asyncio.timeout(5):
            for _ in range(5000):
                await asyncio.sleep(0)

    asyncio.run(main())
    for _ in range(5000):
        time.sleep(0)
    assert clock.now == 0


def give_up(number, frame):
    raise TimeoutError


@contextlib.contextmanager
def alarm(seconds, handler=give_up, interval=0):
    before = signal.signal(signal.SIGALRM, handler)
    outer = signal.setitimer(signal.ITIMER_REAL, seconds, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *outer)
        signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("sleep", [time.sleep, lambda s: asyncio.run(asyncio.sleep(s))])
def test_an_alarm_ends_a_wait(clock, sleep):
    with pytest.raises(TimeoutError), alarm(300):
        sleep(3600)
    assert clock.now == 300


def test_an_alarm_that_is_cancelled_does_not_ring(clock):
    with alarm(1000):
        signal.alarm(300)
        time.sleep(200)
        assert signal.alarm(0) == 100
        time.sleep(3000)
    assert clock.now == 3200


def test_a_wait_goes_on_after_a_handler_that_returns(clock):
    rung = []
    with alarm(300, lambda *_: rung.append(clock.now), interval=200):
        time.sleep(800)
    assert (rung, clock.now) == ([300, 500, 700], 800)
