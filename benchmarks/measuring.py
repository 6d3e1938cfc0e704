"""What the benchmarks share: timing, and judging a ratio against its target."""

import gc
import statistics
import time
import tracemalloc

from pytest_llmfault._clock import real_monotonic

missed = []


def cpu_seconds(work, repeats=1):
    gc.collect()
    start = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - start) / repeats


def wall_seconds(work, repeats=1):
    start = real_monotonic()
    for _ in range(repeats):
        work()
    return (real_monotonic() - start) / repeats


def peak_bytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def side_by_side(*measurements, rounds, warm_up=True):
    """The median of each, taken in turns so that a busy spell slows them alike."""
    for measure in measurements if warm_up else ():
        measure()
    samples = [[measure() for measure in measurements] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def judge(work, ratio, detail, *, at_most=None, at_least=None):
    holds = ratio <= at_most if at_least is None else ratio >= at_least
    target = f"at most {at_most:g}" if at_least is None else f"at least {at_least:g}"
    print(
        f"{'ok  ' if holds else 'MISS'} {work:<58} {ratio:>9,.2f}  ({target}; {detail})", flush=True
    )
    if not holds:
        missed.append(work)


def not_measured(work, reason):
    print(f"MISS {work} was not measured: {reason}", flush=True)
    missed.append(work)
