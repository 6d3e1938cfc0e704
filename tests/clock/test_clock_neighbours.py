"""Freezers, pytest, and whatever needs a process of its own."""

import asyncio
import datetime
import textwrap
import time

import freezegun
import pytest
import time_machine

INSTANT = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)
FREEZERS = {
    "freezegun": lambda: freezegun.freeze_time(INSTANT, ignore=["openai", "anthropic", "litellm"]),
    "time-machine": lambda: time_machine.travel(INSTANT, tick=False),
}


@pytest.mark.parametrize("freezer", FREEZERS.values(), ids=FREEZERS)
@pytest.mark.parametrize("clock_first", [True, False])
def test_a_frozen_test_starts_at_its_instant_and_moves_it(make_clock, freezer, clock_first):
    clock = make_clock()
    first, second = (clock, freezer()) if clock_first else (freezer(), clock)
    with first, second:
        started = time.monotonic()
        assert datetime.datetime.now(datetime.UTC) == INSTANT
        clock.check_caller()
        time.sleep(60)
        asyncio.run(asyncio.sleep(30))
        assert datetime.datetime.now(datetime.UTC) == INSTANT + datetime.timedelta(seconds=90)
        assert time.monotonic() - started == clock.now == 90
    assert datetime.datetime.now().year > 2020


def test_time_machine_may_outlast_the_clock(make_clock):
    travel = time_machine.travel(INSTANT, tick=False)
    with make_clock():
        travel.start()
        time.sleep(60)
    assert time.time() == INSTANT.timestamp() + 60
    travel.stop()


def test_functions_bound_before_the_first_clock(run_script):
    assert run_script("""
        import dataclasses, functools, time
        from time import monotonic, sleep

        def default(clock=time.monotonic): return clock()
        def keyword(*, clock=time.perf_counter): return clock()
        def closure(clock): return lambda: clock()

        class Plain:
            shared = time.monotonic
            static = staticmethod(time.monotonic)
            def __init__(self): self.clock = time.monotonic

        class Slotted:
            __slots__ = ("clock",)
            def __init__(self): self.clock = time.monotonic

        @dataclasses.dataclass
        class Stamped:
            at: float = dataclasses.field(default_factory=time.monotonic)

        plain, slotted, listed = Plain(), Slotted(), [time.monotonic]
        readers = [
            lambda: monotonic(), default, keyword, closure(time.monotonic), lambda: plain.shared(),
            lambda: plain.static(), lambda: plain.clock(), lambda: slotted.clock(),
            lambda: Stamped().at, lambda: listed[0](), functools.partial(time.monotonic),
        ]
        for _ in range(100):  # fills the interpreter's caches
            [read() for read in readers]
        with make_clock():
            before = [read() for read in readers]
            sleep(3600)
            print(*(read() - then for read, then in zip(readers, before)))
    """) == [" ".join(["3600.0"] * 11)]


def test_first_clock_under_a_freezer_and_a_mock(run_script):
    assert run_script("""
        import time, freezegun
        from time import monotonic
        from unittest import mock

        with freezegun.freeze_time("2020-01-01"), mock.patch("time.sleep"), make_clock():
            pass
        with make_clock() as clock:
            clock.check_caller()
            before = monotonic(), time.monotonic()
            time.sleep(3600)
            print(monotonic() - before[0], time.monotonic() - before[1])
    """) == ["3600.0 3600.0"]


def test_first_clock_inside_a_running_loop_and_after_a_fresh_import(run_script):
    """pytester forgets the modules of an in-process run, so the patches may be made twice."""
    assert (
        run_script("""
        import asyncio, sys, time

        async def main():
            with make_clock() as clock:
                clock.check_caller()
                await asyncio.sleep(3600)
                await asyncio.to_thread(time.sleep, 3600)
            print(clock.now)

        asyncio.run(main())
        for name in [name for name in sys.modules if name.startswith("pytest_llmfault")]:
            del sys.modules[name]
        from pytest_llmfault._clock import SimulatedClock
        asyncio.run(main())
    """)
        == ["7200.0"] * 2
    )


def test_threads_that_swallow_everything_do_not_block_exit(run_script):
    assert run_script("""
        import threading, time
        from concurrent.futures import ThreadPoolExecutor

        def stubborn():
            while True:
                try:
                    time.sleep(1)
                except BaseException:
                    pass

        with make_clock() as clock:
            threading.Thread(target=stubborn).start()
            thread = threading.Thread(target=clock.park)
            thread.start()
            thread.join()
            with ThreadPoolExecutor(1) as pool:
                print(type(pool.submit(clock.park).exception()).__name__)
    """) == ["Aborted"]


def test_ctrl_c_interrupts_every_wait(run_script):
    assert (
        run_script("""
        import _thread, asyncio, os, signal, threading, time

        signal.signal(signal.SIGINT, signal.default_int_handler)

        def press():
            real_sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        for wait in (
            threading.Event().wait,
            lambda: time.sleep(3600),
            lambda: asyncio.run(asyncio.sleep(3600)),
        ):
            with make_clock() as clock:
                try:
                    with clock.real_work():
                        _thread.start_new_thread(press, ())
                        wait()
                except KeyboardInterrupt:
                    time.sleep(1)
                    print(clock.now)
    """)
        == ["1.0"] * 3
    )


def test_pytest_and_hypothesis_see_real_time(pytester):
    pytester.makeconftest(
        "from pytest_llmfault._clock import SimulatedClock, real_monotonic, real_sleep\n"
        "make_clock = lambda: SimulatedClock(on_error=print, on_blocked_loop=print)"
        + textwrap.dedent("""
        import pytest

        @pytest.fixture(autouse=True)
        def clock():
            with make_clock() as clock:
                yield clock

        def pytest_runtest_logreport(report):
            assert report.duration < 3600 and abs(report.stop - report.start) < 3600
        """)
    )
    pytester.makepyfile("""
        import time, pytest
        from hypothesis import HealthCheck, given, settings, strategies

        @pytest.mark.timeout(600, method="thread", func_only=True)
        def test_thread_timeout(clock):
            time.sleep(86400)
            assert clock.now == 86400

        @pytest.mark.timeout(600, method="signal")
        def test_signal_timeout():
            time.sleep(86400)

        @settings(deadline=600_000, max_examples=5, suppress_health_check=list(HealthCheck))
        @given(strategies.integers())
        def test_deadline(number):
            time.sleep(86400)
    """)
    pytester.runpytest_subprocess("-p", "no:asyncio").assert_outcomes(passed=3)
