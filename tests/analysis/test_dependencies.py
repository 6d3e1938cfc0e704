"""Models, services and tools share one list of events, and none is mistaken for another."""

import time
from contextlib import suppress

import pytest

from pytest_llmfault import faults, specs
from tests.sdks import httpx
from tests.specs.apps import ERRORS, found, gpt

STOCK, TARGET = "https://stock.internal", "service/stock"


@pytest.fixture(autouse=True)
def stock(llmfault):
    llmfault.service("stock", STOCK, reply={})


def test_the_views_of_one_list(llmfault):
    search = llmfault.tool(lambda: "found", name="search")
    llmfault.run(lambda: [httpx.get(STOCK), search(), gpt("Hi"), search()])
    record = llmfault._simulation.provider.record()
    kinds = [(event.dependency, event.number) for event in record.events]
    assert kinds == [("service", 1), ("tool", 1), ("model", 2), ("tool", 2)]
    assert [event.target for event in record.events[:2]] == [TARGET, "tool/search"]
    assert [attempt.number for attempt in record.calls[0].attempts] == [2]
    assert [attempt.number for attempt in llmfault.history.calls[0].attempts] == [1, 2]


def test_a_request_to_a_service_does_not_part_a_request_from_its_retry(llmfault):
    def ask():
        for _ in range(2):
            with suppress(*ERRORS):
                return gpt(f"It is {time.time()}. Hi")
            httpx.get(STOCK)
            time.sleep(3)
        return None

    llmfault.inject(faults.unavailable())
    llmfault.run(ask)
    assert llmfault.history.waits == [3]


def test_a_breaker_on_a_model_does_not_excuse_giving_up_on_a_service(llmfault):
    def ask(prompt):
        with suppress(*ERRORS):
            gpt(prompt)
        httpx.get(STOCK, params={"q": prompt})

    llmfault.outage(target=TARGET)
    for prompt in ("one", "two", "three"):
        llmfault.run(ask, prompt)
    breaker = specs.Breaker("openai", fail_max=1, reset_timeout=30, counts="attempts")
    assert found(llmfault, specs.Retry(2, target=TARGET), breaker).count("retry-missing") == 3
