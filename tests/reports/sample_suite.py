"""A suite, with failures, whose report shows a little of everything. See docs/reports.md."""

import asyncio
import logging
import time

import hypothesis
import openai
import pytest

from fixtures import hardened_agent, tutorial_agent
from pytest_llmfault import faults, strategies
from tests.sdks import achat, chat

FEW = hypothesis.settings(max_examples=15, derandomize=True, database=None)


@pytest.mark.llm_faults(faults.rate_limit(retry_after=30), faults.hang(), target="openai")
@pytest.mark.llm_faults(faults.overloaded(times=2), target="anthropic")
def test_falls_back(llmfault):
    llmfault.run(impatient, "Where is my refund?")
    llmfault.check()


@pytest.mark.llm_faults(faults.server_error(times=4), target="openai")
def test_retries(llmfault):
    llmfault.run(tutorial_agent.make_app(), "Where is my refund?")
    llmfault.check()


def impatient(prompt):
    try:
        return chat(prompt, max_retries=0)
    except openai.RateLimitError:
        logging.getLogger("app").warning("Rate limited", extra={"attempt": 1})
        time.sleep(0.5)
    try:
        return chat(prompt, max_retries=0)
    except openai.APIError:
        return hardened_agent.Agent().secondary(prompt)


def test_breaker_opens_and_closes(llmfault):
    agent = hardened_agent.Agent()
    agent.max_attempts = 1
    agent.breaker.fail_max = 2
    llmfault.outage(target="openai", duration=30)
    for number in range(5):
        llmfault.run(agent.ask, f"Question {number}")
        llmfault.clock.advance(61 if number == 2 else 0.5)
    llmfault.check()


def test_tools(llmfault):
    def refund(order):
        return f"refunded {order}"

    tool = llmfault.tool(refund, faults.tool_error(TimeoutError("the bank is slow")))
    llmfault.run(lambda: (chat("Refund order 7"), tool(order=7)))
    llmfault.run(lambda: (tool(order=7), chat("Tell the customer")))


@pytest.mark.llm_faults(strategies.plans(), settings=FEW)
def test_survives_anything(llmfault):
    llmfault.run(hardened_agent.make_app(), "Where is my refund?")
    llmfault.check()


def test_fleet_through_an_outage(llmfault):
    client = openai.AsyncOpenAI(max_retries=0)

    async def ask(prompt):
        for _ in range(5):
            try:
                return await achat(prompt, client=client)
            except openai.APIError:
                await asyncio.sleep(5)
        return "Please try again later."

    llmfault.simulate(latency=2)
    llmfault.outage(start=15, duration=25, rate=0.9)
    llmfault.load(ask, clients=30, calls=8, ramp=30)
