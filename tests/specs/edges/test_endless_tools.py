"""`no-timeout` reads a tool that hangs as it reads a request that hangs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from pytest_llmfault import faults
from tests.specs.apps import found, gpt


def wait_for(tool):
    with suppress(TimeoutError):
        tool()


def leave_behind(tool):
    pool = ThreadPoolExecutor()
    with suppress(TimeoutError):
        pool.submit(tool).result(timeout=5)
    pool.shutdown(wait=False)
    gpt("The search gave no answer.")


@pytest.mark.parametrize("through_run", [True, False])
@pytest.mark.parametrize(("use", "rules"), [(wait_for, ["no-timeout"]), (leave_behind, [])])
def test_a_tool_that_hangs(llmfault, use, rules, through_run):
    search = llmfault.tool(lambda: "found", faults.tool_hang(), name="search")

    def ask():
        gpt("What shall I look for?")
        use(search)

    if through_run:
        llmfault.run(ask)
    else:
        ask()
    llmfault.clock.advance(100_000)
    assert found(llmfault) == rules
