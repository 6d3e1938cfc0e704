"""Locks and `SimpleQueue` wait in simulated time."""

import _thread
import contextlib
import queue
import threading
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import pytest

from pytest_llmfault._clock import real_sleep

OLD_CONDITION = threading.Condition()  # Its bound methods are older than any clock.


def with_statement(lock, work):
    with lock:
        work()


def by_hand(lock, work):
    take = lock.acquire
    take()
    work()
    lock.release()


def on_a_stack(lock, work):
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock)
        work()


@pytest.mark.parametrize("hold", [with_statement, by_hand, on_a_stack])
@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, lambda: OLD_CONDITION])
def test_threads_take_a_lock_in_order(clock, make, hold):
    lock, seen = make(), []

    def client(number):
        hold(lock, lambda: (time.sleep(30), seen.append((number, clock.now))))

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(client, range(5)))
    assert seen == [(number, 30 * (number + 1)) for number in range(5)]


def test_a_queue_for_a_lock_costs_a_few_steps_a_thread(clock):
    lock = threading.Lock()
    with ThreadPoolExecutor(100) as pool:
        list(pool.map(lambda _: with_statement(lock, lambda: time.sleep(1)), range(100)))
    assert clock.now == 100
    assert clock._scheduler.steps < 5 * 100


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock])
def test_a_locks_timeout_is_simulated(clock, make):
    lock = make()
    holder = threading.Thread(target=with_statement, args=[lock, lambda: time.sleep(100)])
    holder.start()
    time.sleep(1)
    assert (lock.acquire(timeout=60), clock.now) == (False, 61)
    assert (lock.acquire(timeout=60), clock.now) == (True, 100)
    holder.join()


def test_a_timeout_with_no_other_thread_is_no_deadlock(clock):
    lock = threading.Lock()
    lock.acquire()
    assert (lock.acquire(timeout=0.5), clock.now) == (False, 0.5)


def test_an_older_thread_gets_real_time_to_release(make_clock):
    lock = threading.Lock()
    lock.acquire()
    older = threading.Thread(target=lambda: (real_sleep(0.2), lock.release()))
    older.start()
    with make_clock() as clock:
        assert (lock.acquire(timeout=60), clock.now) == (True, 0)
    older.join()


def test_bad_arguments_raise_as_usual(clock):
    with pytest.raises(ValueError, match="non-blocking"):
        threading.Lock().acquire(False, 1)
    with pytest.raises(ValueError, match="timeout"):
        threading.Lock().acquire(timeout=-2)
    with pytest.raises(ValueError, match="timeout"):
        queue.SimpleQueue().get(timeout=-1)


def test_a_simple_queue(clock):
    items = queue.SimpleQueue()
    threading.Timer(90, items.put, ["late"]).start()
    with pytest.raises(queue.Empty):
        items.get(timeout=60)
    assert clock.now == 60
    assert (items.get(), clock.now) == ("late", 90)


def test_a_worker_of_an_outer_clock_serves_an_inner_one(clock, make_clock):
    requests, replies = queue.SimpleQueue(), queue.SimpleQueue()
    worker = threading.Thread(target=lambda: (time.sleep(requests.get()), replies.put("done")))
    worker.start()
    time.sleep(1)
    with make_clock() as inner:
        requests.put(20)
        assert (replies.get(), inner.now) == ("done", 20)
    worker.join()


def test_a_notified_thread_waits_for_the_notifier_to_let_go(clock):
    condition = threading.Condition()

    def notify():
        with condition:
            condition.notify()
            time.sleep(40)

    with condition:
        threading.Thread(target=notify).start()
        condition.wait()
    assert clock.now == 40


def test_locks_are_left_as_they_were(make_clock):
    types = _thread.LockType, _thread.RLock, queue.SimpleQueue
    before = [dict(vars(cls)) for cls in types]
    with make_clock():
        assert dict(vars(_thread.LockType)) != before[0]
    assert [dict(vars(cls)) for cls in types] == before


def test_each_worker_of_a_pool_initializes_in_simulated_time(clock):
    with ThreadPoolExecutor(3, initializer=time.sleep, initargs=[100]) as pool:
        assert (
            list(pool.map(lambda _: time.sleep(1) or clock.now, range(6))) == [101] * 3 + [102] * 3
        )
        assert pool.submit(lambda: clock.now).result() == 102


def test_an_initializer_that_fails_breaks_its_pool(clock):
    pool = ThreadPoolExecutor(1, initializer=lambda: time.sleep(5) or 1 / 0)
    with pool, pytest.raises(BrokenExecutor):
        pool.submit(int).result()
    time.sleep(1)
    assert clock.now == 6
