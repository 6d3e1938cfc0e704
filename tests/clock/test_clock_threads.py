"""Threads and executors in simulated time."""

import contextlib
import contextvars
import multiprocessing.pool
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pybreaker
import pytest

from pytest_llmfault._clock import Aborted, lineage, real_sleep

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


def start(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def in_threads(work, count):
    for thread in [start(work, number) for number in range(count)]:
        thread.join()


def in_pool(work, count):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, range(count)))


@pytest.mark.parametrize("run", [in_threads, in_pool])
@pytest.mark.parametrize("runs", [5, pytest.param(200, marks=pytest.mark.slow)])
def test_twenty_workers_end_together_in_one_order(make_clock, run, runs):
    def work(number):
        order.append(number)
        time.sleep(10)
        order.append(number)

    for _ in range(runs):
        order = []
        with make_clock() as clock:
            run(work, 20)
        assert (clock.now, order) == (10, 2 * list(range(20)))


def test_hundreds_of_threads(clock):
    in_threads(lambda number: [clock.wait(1 + number % 3) for _ in range(5)], 300)
    assert clock.now == 15


def test_a_small_pool_queues_its_work(clock):
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(time.sleep, 10) for _ in range(10)]
        assert futures[1].cancel()
        assert len(list(as_completed(futures, timeout=31))) == 10
    assert clock.now == 30


def test_shutdown_can_cancel_the_backlog(clock):
    pool = ThreadPoolExecutor(1)
    futures = [pool.submit(time.sleep, 10) for _ in range(3)]
    time.sleep(1)
    pool.shutdown(cancel_futures=True)
    assert (clock.now, [future.cancelled() for future in futures]) == (10, [False, True, True])


def test_advance_runs_due_waits_in_order(clock):
    fired = []
    for seconds in (3, 1, 2, 9):
        threading.Timer(seconds, lambda: fired.append(clock.now)).start()
    clock.advance(5)
    assert fired == [1, 2, 3]


def test_join_and_is_alive(clock):
    thread = start(time.sleep, 10)
    thread.join(4)
    assert clock.now == 4
    while thread.is_alive():
        time.sleep(1)
    assert clock.now == 10


def test_threads_share_a_breaker(clock):
    """pybreaker holds its lock for the whole call."""
    breaker = pybreaker.CircuitBreaker()
    in_threads(lambda _: breaker.call(time.sleep, 10), 5)
    assert clock.now == 50


def test_explicit_acquire_and_simple_queue(clock):
    lock, results = threading.Lock(), queue.SimpleQueue()

    def work(number):
        lock.acquire()
        time.sleep(10)
        lock.release()
        results.put(clock.now)

    for number in range(3):
        start(work, number)
    assert [results.get() for _ in range(3)] == [10, 20, 30]


def test_multiprocessing_thread_pool_is_adopted_by_its_requests(clock):
    def request(_):
        clock.check_caller()
        time.sleep(600)

    with multiprocessing.pool.ThreadPool(1) as pool:
        pool.map(request, range(2))
    assert clock.now == 1200


def test_only_lineage_is_inherited(clock):
    other = contextvars.ContextVar("other", default=None)
    seen = []

    def look():
        seen.append((lineage.get(), other.get()))

    def call(name):
        lineage.set(name)
        other.set(name)
        start(lambda: start(look).join()).join()
        pool.submit(look).result()

    with ThreadPoolExecutor(1) as pool:
        contextvars.copy_context().run(call, "call")
        pool.submit(look).result()
    assert seen == [("call", None), ("call", None), (None, None)]


def test_an_older_worker_is_adopted_when_woken(make_clock):
    jobs, results = queue.Queue(), queue.Queue()

    def serve():
        for seconds in iter(jobs.get, None):
            time.sleep(seconds)
            results.put(seconds)

    worker = start(serve)
    for _ in range(10):
        while not jobs.not_empty._waiters:
            real_sleep(0.001)
        with make_clock() as clock:
            jobs.put(20)
            assert results.get(timeout=30) == 20
        assert clock.now == 20
    jobs.put(None)
    worker.join()


@pytest.mark.parametrize("is_nested", [False, True])
def test_workers_that_an_earlier_clock_started_still_take_turns(make_clock, is_nested):
    """anyio keeps such workers, and runs a service's plain functions on them."""
    inboxes, done = [queue.Queue() for _ in range(3)], queue.Queue()

    def work(number):
        while inboxes[number].get():
            real_sleep(0.02 * (2 - number))
            done.put(number)

    with contextlib.ExitStack() as first:
        first.enter_context(make_clock())
        workers = [start(work, number) for number in range(3)]
        time.sleep(1)
        if not is_nested:
            first.close()
        for _ in range(2):
            with make_clock():
                for inbox in inboxes:
                    inbox.put(True)
                assert [done.get() for _ in inboxes] == [0, 1, 2]
    for inbox, worker in zip(inboxes, workers, strict=True):
        inbox.put(False)
        worker.join()


def test_an_older_thread_keeps_real_time_until_it_makes_a_request(make_clock):
    go, done, seen = threading.Lock(), threading.Event(), []
    go.acquire()

    def older():
        go.acquire()
        time.sleep(0.01)
        seen.append(clock.now)
        clock.wait(100)
        time.sleep(100)
        done.set()

    thread = start(older)
    with make_clock() as clock:
        go.release()
        done.wait()
    thread.join()
    assert (seen, clock.now) == ([0], 200)


def test_abandoned_work_never_touches_the_next_clock(make_clock):
    finished = []

    def request():
        clock.check_caller()
        clock.wait(600)
        finished.append(clock.now)

    with ThreadPoolExecutor(2) as pool:
        for _ in range(20):
            with make_clock() as clock:
                futures = [pool.submit(request) for _ in range(4)]
                with pytest.raises(TimeoutError):
                    futures[0].result(timeout=30)
            assert clock.now == 30
            assert all(isinstance(future.exception(0), Aborted) for future in futures)
    assert finished == []


def test_leftover_threads_end_quietly_and_services_survive(make_clock):
    jobs, done = queue.Queue(), []
    with make_clock():
        timer = threading.Timer(60, done.append, ["timer"])
        timer.start()
        sleeper = start(lambda: (time.sleep(60), done.append("sleeper")))
        service = start(lambda: done.append(jobs.get(timeout=600)))
        time.sleep(1)
        unstarted = start(lambda: (time.sleep(60), done.append("unstarted")))
    jobs.put("service")
    for thread in (timer, sleeper, unstarted, service):
        thread.join()
    assert done == ["service"]


def test_a_thread_in_real_work_at_exit_stops_at_its_next_request(make_clock):
    gate, done = threading.Lock(), []
    gate.acquire()

    def late():
        gate.acquire()
        clock.check_caller()
        done.append("request")

    with make_clock() as clock:
        thread = start(late)
    with make_clock() as clock:
        gate.release()
        thread.join()
    assert done == []


def test_queued_work_goes_on_after_a_hand_over_to_real_time(clock):
    with ThreadPoolExecutor(1) as pool:
        futures = [pool.submit(time.sleep, seconds) for seconds in (100.01, 0.01)]
        time.sleep(100)
        clock.hand_over()
    assert [future.exception() for future in futures] == [None, None]
    assert clock.now >= 100.01


def test_abort_wakes_sleeping_threads(clock):
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(time.sleep, 60), pool.submit(clock.wait, 60)]
        time.sleep(1)
        clock.abort("enough")
    assert [str(future.exception()) for future in futures] == ["enough"] * 2
    assert clock.now == 1


def test_other_errors_in_threads_are_still_reported(clock, monkeypatch):
    reported = []
    monkeypatch.setattr(threading, "excepthook", lambda args: reported.append(args.exc_type))
    start(lambda: 1 / 0).join()
    assert reported == [ZeroDivisionError]
