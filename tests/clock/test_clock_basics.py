"""One thread: readings, the harness's own calls, nesting, and what outlives a clock."""

import copy
import datetime
import gc
import math
import pickle
import queue
import threading
import time
import tracemalloc
from concurrent.futures import Future

import backoff
import pybreaker
import pytest
import tenacity

from pytest_llmfault._clock import Aborted, real_monotonic, real_sleep


def test_sleep_moves_every_clock(clock):
    readings = (time.monotonic, time.perf_counter, time.time)
    in_ns = (time.monotonic_ns, time.perf_counter_ns, time.time_ns)
    before = [read() for read in readings + in_ns]
    date = datetime.datetime.now(datetime.UTC)
    time.sleep(3600)
    moved = [read() - then for read, then in zip(readings + in_ns, before, strict=True)]
    assert moved == [3600] * 3 + [3600 * 10**9] * 3
    assert datetime.datetime.now(datetime.UTC) - date == datetime.timedelta(hours=1)
    assert clock.now == 3600


def test_now_is_exact_and_no_wait_looks_short(clock):
    for _ in range(1000):
        started = time.monotonic()
        time.sleep(0.1)
        assert 0.1 <= time.monotonic() - started == pytest.approx(0.1)
    assert clock.now == 100


def test_real_functions_do_not_move_it(clock):
    started = real_monotonic()
    real_sleep(0.01)
    assert real_monotonic() - started >= 0.01
    assert clock.now == 0


def test_time_is_real_again_after_exit(make_clock):
    with make_clock() as clock:
        clock.advance(10**6)
    assert clock.now == 10**6
    assert real_monotonic() <= time.monotonic() <= real_monotonic()
    assert abs(time.time() - time.clock_gettime(time.CLOCK_REALTIME)) < 1000
    with pytest.raises(RuntimeError, match="not running"):
        clock.advance(1)
    with pytest.raises(RuntimeError, match="only once"):
        clock.__enter__()
    with pytest.raises(Aborted):
        clock.wait(1)


@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf])
def test_advance_refuses(clock, seconds):
    with pytest.raises(ValueError, match="seconds"):
        clock.advance(seconds)


@pytest.mark.parametrize(
    ("seconds", "error"),
    [(-1, ValueError), (math.nan, ValueError), (math.inf, OverflowError), ("1", TypeError)],
)
def test_sleep_refuses_what_the_real_one_does(clock, seconds, error):
    with pytest.raises(error):
        time.sleep(seconds)


def test_timed_waits_are_exact(clock):
    assert not threading.Event().wait(1)
    assert not threading.Semaphore(0).acquire(timeout=2)
    with pytest.raises(queue.Empty):
        queue.Queue().get(timeout=4)
    with pytest.raises(TimeoutError):
        Future().result(timeout=8)
    assert clock.now == 15


def test_retry_libraries_and_breakers(clock):
    def fail():
        raise OSError

    with pytest.raises(tenacity.RetryError):
        tenacity.retry(wait=tenacity.wait_fixed(100), stop=tenacity.stop_after_delay(300))(fail)()
    with pytest.raises(OSError):  # noqa: PT011
        backoff.on_exception(backoff.constant, OSError, max_time=60, interval=20, jitter=None)(
            fail
        )()
    assert clock.now == 360

    breaker = pybreaker.CircuitBreaker(fail_max=1, reset_timeout=60)
    breaker.open()
    clock.advance(59.9)
    with pytest.raises(pybreaker.CircuitBreakerError):
        breaker.call(str)
    clock.advance(0.1)
    assert breaker.call(str) == ""


def test_abort_ends_later_sleeps_until_exit(make_clock):
    with make_clock() as clock:
        clock.abort("enough")
        for sleep in (time.sleep, clock.wait):
            with pytest.raises(Aborted, match="enough"):
                sleep(1)
        clock.park()
    with make_clock() as clock:
        time.sleep(1)
    assert clock.now == 1


def test_inner_clock_suspends_the_outer(clock, make_clock):
    woken = []
    timer = threading.Timer(5, lambda: woken.append(clock.now))
    timer.start()
    time.sleep(1)
    readings = time.monotonic(), time.time()
    with make_clock() as inner:
        time.sleep(100)
    assert (inner.now, clock.now, woken) == (100, 1, [])
    assert (time.monotonic(), time.time()) == readings
    timer.join()
    assert woken == [5]


def test_monotonic_goes_on_from_the_previous_clock(make_clock):
    with make_clock():
        time.sleep(500)
        last_call = time.monotonic()
    with make_clock():
        assert time.monotonic() >= last_call


def test_a_stamp_from_just_before_the_clock_is_fresh(make_clock):
    with make_clock():
        time.sleep(10**6)
    stamps = time.monotonic(), time.time()
    with make_clock():
        assert 0 <= time.monotonic() - stamps[0] < 1000
        assert 0 <= time.time() - stamps[1] < 1000


def test_readings_do_not_depend_on_the_base(make_clock):
    def program():
        with make_clock():
            start, seen = time.monotonic(), []
            for seconds in (0.1, 1 / 3, 7, 1e-7, 2**23):
                time.sleep(seconds)
                seen.append(time.monotonic() - start)
            return tuple(seen)

    assert len({program() for _ in range(40)}) == 1


def test_shims_can_be_copied_and_pickled(clock):
    assert pickle.loads(pickle.dumps(time.sleep)) is time.sleep
    assert copy.deepcopy(time.monotonic) is time.monotonic


def test_clocks_leave_no_memory_behind(make_clock):
    def use(times):
        for _ in range(times):
            with make_clock():
                time.sleep(1)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    use(1)
    tracemalloc.start()
    try:
        before = use(10)
        assert use(2000) - before < 50_000
    finally:
        tracemalloc.stop()
