"""The clock of virtual_time=False."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from pytest_llmfault._clock import Aborted, RealClock

WAITS = {
    "sync": lambda clock, seconds: clock.wait(seconds),
    "asyncio": lambda clock, seconds: asyncio.run(clock.await_(seconds)),
    "trio": lambda clock, seconds: trio.run(clock.await_, seconds),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_waits_take_real_time(wait):
    with RealClock() as clock, clock.real_work():
        clock.check_caller()
        wait(clock, 0.02)
        clock.advance(0.02)
    assert 0.04 <= clock.now == clock.now


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_waits_end_when_it_closes(wait):
    with ThreadPoolExecutor() as pool, RealClock() as clock:
        future = pool.submit(wait, clock, 3600)
        clock.advance(0.02)
    assert isinstance(future.exception(), Aborted)
