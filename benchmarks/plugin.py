"""What the plugin costs a test suite: at start-up, for each test, and for each drawn example."""

import os
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from hypothesis import given, settings

from benchmarks.measuring import cpu_seconds, judge, side_by_side
from fixtures.hardened_agent import Agent
from pytest_llmfault import LLMFault, strategies

TESTS = 2000
SUITE = """
import pytest

@pytest.mark.parametrize("n", range({count}))
def test_it(n{fixture}):
    pass
"""


def pytest_seconds(folder, count, fixture="", plugin="pytest_llmfault._plugin"):
    """The CPU time of a pytest process in which no other plugin is loaded.

    Not by `-p`, which reads every package's entry points: the run without would be spared that.
    """
    (folder / "test_it.py").write_text(SUITE.format(count=count, fixture=fixture))
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": plugin}
    # With cached bytecode, as in any run but the first.
    env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / ".bytecode")}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "pytest", "-q"]
    subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def start_up(run):
    absent, unused = side_by_side(partial(run, 1, plugin=""), partial(run, 1), rounds=41)
    detail = f"{unused * 1e3:.0f} ms against {absent * 1e3:.0f} ms"
    judge(
        "pytest's start-up with the plugin unused, over without",
        unused / absent,
        detail,
        at_most=1.03,
    )


def idle_fixture(run):
    def per_test(fixture):
        return (run(TESTS + 1, fixture) - run(1, fixture)) / TESTS

    empty, ours = side_by_side(partial(per_test, ""), partial(per_test, ", llmfault"), rounds=3)
    detail = f"{ours * 1e6:.0f} us against {empty * 1e6:.0f} us"
    judge("a test that only takes the fixture, over an empty one", ours / empty, detail, at_most=3)


def fuzzing():
    with LLMFault():
        shared = Agent()

    def with_shared_clients():
        shared.cache.clear()
        shared.breaker.close()
        return shared

    def fuzz(make_agent):
        @settings(database=None, deadline=None, derandomize=True)
        @given(strategies.plans())
        def example(plan):
            with LLMFault() as harness:
                harness.inject(plan)
                harness.run(make_agent().ask, "Where is my refund?")
                harness.check()

        return cpu_seconds(example) / settings().max_examples

    old, new = side_by_side(partial(fuzz, with_shared_clients), partial(fuzz, Agent), rounds=7)
    detail = f"{1 / new:.0f} against {1 / old:.0f} examples a second"
    judge(
        "fuzzing with new clients, over the rate with shared ones", old / new, detail, at_least=0.8
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        run = partial(pytest_seconds, Path(folder))
        start_up(run)
        idle_fixture(run)
    fuzzing()
