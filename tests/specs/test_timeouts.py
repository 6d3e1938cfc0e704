import asyncio

import pytest

from pytest_llmfault import NotExercised, faults
from pytest_llmfault.specs import Retry, Timeouts
from tests.specs.apps import async_gpt, chunks, found, gpt, retrying


async def bounded(prompt):
    async with asyncio.timeout(10):
        return await async_gpt(prompt)


READ = ["timeouts-read-exceeded"]
CASES = {
    "read": (Timeouts(read=30), gpt, "hang", []),
    "late read": (Timeouts(read=29), gpt, "hang", READ),
    "stalled stream": (Timeouts(read=29), chunks, "stream_stall", READ),
    "slow reply awaited": (Timeouts(read=5), gpt, faults.latency(20), READ),
    "one cause": (Timeouts(read=5, total=9), lambda p: gpt(p, timeout=None), "hang", READ),
    "connect": (Timeouts(connect=30), gpt, "connect_timeout", []),
    "late connect": (Timeouts(connect=5), gpt, "connect_timeout", ["timeouts-connect-exceeded"]),
    "keep-alives": (Timeouts(total=60), gpt, "trickle", ["timeouts-total-exceeded"]),
    "deadline on keep-alives": (Timeouts(total=10), bounded, "trickle", []),
    "deadline on silence": (Timeouts(read=10), bounded, "hang", []),
}


@pytest.mark.parametrize(("spec", "app", "fault", "rules"), CASES.values(), ids=CASES)
def test_timeouts(llmfault, spec, app, fault, rules):
    llmfault.inject(fault)
    llmfault.run(app, "hi")
    assert found(llmfault, spec) == rules


def test_a_spent_total_ends_the_retries(llmfault):
    llmfault.inject(faults.hang(times=2))
    llmfault.run(retrying(gpt, [1]), "hi")
    assert found(llmfault, Retry(5), Timeouts(total=62)) == []
    assert found(llmfault, Retry(5), Timeouts(total=600)) == ["retry-too-few-attempts"]


def test_a_prompt_reply_is_no_evidence(llmfault):
    llmfault.run(gpt, "hi")
    with pytest.raises(NotExercised, match="hang"):
        llmfault.check(Timeouts(read=30))
