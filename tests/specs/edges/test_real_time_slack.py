"""In real time a wait may run 10% and half a second long, or 20 ms short.

Real waits cannot be held to such limits, so these are simulated and then judged as if real.
"""

from dataclasses import replace

import pytest

from pytest_llmfault._specs import judge
from pytest_llmfault.specs import Backoff, Retry
from tests.specs.apps import gpt, retrying


def in_real_time(llmfault, wait, *specs):
    llmfault.inject("unavailable")
    llmfault.run(retrying(gpt, [wait]), "hi")
    record = replace(llmfault._simulation.provider.record(), simulated=False)
    return [finding.rule for finding in judge(record, specs).findings]


@pytest.mark.parametrize(
    ("wait", "rules"),
    [(9.97, ["retry-wait-too-short"]), (9.99, []), (11.49, []), (11.51, ["retry-wait-too-long"])],
)
def test_a_wait_of_ten_seconds(llmfault, wait, rules):
    assert in_real_time(llmfault, wait, Retry(2, backoff=Backoff(10))) == rules


@pytest.mark.parametrize(("wait", "rules"), [(0.01, ["no-backoff"]), (0.03, [])])
def test_a_gap_that_is_no_wait(llmfault, wait, rules):
    assert in_real_time(llmfault, wait) == rules
