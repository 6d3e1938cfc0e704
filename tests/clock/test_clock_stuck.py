"""A wait that nothing will wake raises `Stuck`, which says where each thread and task waits."""

import asyncio
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_llmfault._clock import SimulatedClock, Stuck, real_sleep


def take_a_lock_twice():
    lock = threading.Lock()
    with lock, lock:
        pass


def wait_for_a_permit():
    threading.Semaphore(0).acquire()


def read_an_empty_queue():
    queue.SimpleQueue().get()


def cross_two_locks():
    def take(first, second):
        with first:
            time.sleep(1)
            with second:
                pass

    locks = threading.Lock(), threading.Lock()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(take, locks, reversed(locks)))


def await_a_permit():
    async def borrow():
        await asyncio.Semaphore(0).acquire()

    async def main():
        await asyncio.gather(borrow(), borrow())

    asyncio.run(main())


@pytest.mark.parametrize(
    ("block", "kind", "function", "count"),
    [
        (take_a_lock_twice, "thread", "take_a_lock_twice", 1),
        (wait_for_a_permit, "thread", "wait_for_a_permit", 1),
        (read_an_empty_queue, "thread", "read_an_empty_queue", 1),
        (cross_two_locks, "thread", "take", 2),
        (await_a_permit, "task", "borrow", 2),
    ],
)
def test_the_stacks_show_who_waits(impatient, make_clock, errors, block, kind, function, count):
    with make_clock() as outer:
        with make_clock() as clock, pytest.raises(Stuck, match="deadlock") as caught:
            block()
        waiting = [s for s in caught.value.stacks if function in [f.name for f in s.frames]]
        assert [stack.kind for stack in waiting] == [kind] * count
        assert clock.stuck.stacks == caught.value.stacks
        assert errors.pop() == str(caught.value)
        with make_clock() as fresh, ThreadPoolExecutor() as pool:
            pool.submit(time.sleep, 5).result()
        time.sleep(7)
        assert (fresh.now, fresh.stuck, outer.now) == (5, None, 7)


def test_a_listener_gets_the_deadlock_in_place_of_an_error(impatient, errors):
    seen = []
    clock = SimulatedClock(on_error=errors.append, on_blocked_loop=print, on_stuck=seen.append)
    with clock, pytest.raises(Stuck):
        wait_for_a_permit()
    assert seen == [clock.stuck]


def test_an_older_thread_that_will_wake_the_test_is_waited_for(make_clock):
    done = threading.Event()
    older = threading.Thread(target=lambda: (real_sleep(0.4), done.set()))
    older.start()
    with make_clock():
        assert done.wait()
    older.join()


def test_it_takes_no_patience_when_no_thread_can_act(run_script):
    run_script(
        """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from pytest_llmfault._clock import Stuck, watchdog

        watchdog.STALL_BLOCKED = watchdog.STALL_POLLING = 1e9
        idle = ThreadPoolExecutor()
        idle.submit(int).result()
        lock = threading.Lock()
        older_than_the_clock = lock.acquire
        lock.acquire()
        for wait in threading.Event().wait, older_than_the_clock:
            try:
                with make_clock():
                    wait()
            except Stuck:
                continue
            raise AssertionError
        """
    )
