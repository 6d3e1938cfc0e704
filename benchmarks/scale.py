"""How cost grows: `load` with the number of callers, and `check` with the size of the history."""

import asyncio
import multiprocessing
import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import httpx2
import openai

from benchmarks.measuring import cpu_seconds, judge, peak_bytes, side_by_side
from fixtures import hardened_agent
from pytest_llmfault import LLMFault, _specs, faults
from tests.offline import block_network

CHAT_URL = "https://api.openai.com/v1/chat/completions"


def fleet(clients):
    """CPU seconds for each attempt, attempts and peak bytes, through a ten-minute outage."""
    block_network()
    client = openai.AsyncOpenAI(api_key="dummy", max_retries=0, timeout=30)

    async def ask(prompt):
        wait = 15
        while True:
            try:
                messages = [{"role": "user", "content": prompt}]
                reply = await client.chat.completions.create(model="gpt-4o", messages=messages)
                return reply.choices[0].message.content
            except openai.InternalServerError:
                wait = min(wait * 2, 240)
                await asyncio.sleep(random.uniform(wait / 2, wait))

    with LLMFault() as harness:
        harness.run(ask, "Warm up")
        harness.simulate(latency=2)
        harness.outage(duration=600)
        seconds = cpu_seconds(partial(harness.load, ask, clients=clients, ramp=60))
    attempts = len(harness.history.attempts)
    assert all(call.result() for call in harness.history.calls)
    return seconds / attempts, attempts, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def load():
    def in_new_process(clients):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(fleet, clients).result()

    (small, _, _), (large, attempts, peak) = in_new_process(1000), in_new_process(10_000)
    detail = f"{large * 1e6:.0f} us against {small * 1e6:.0f} us an attempt"
    judge("load: 10,000 callers over 1,000", large / small, detail, at_most=1.5)
    judge("load: GiB for 10,000 callers", peak / 2**30, f"{attempts:,} attempts", at_most=1)


def long_history():
    """100,000 attempts of the hardened agent, with retries, fallbacks and an opening breaker."""
    with LLMFault() as harness:
        agent = hardened_agent.Agent()
        harness.outage(faults.unavailable(), rate=0.7)
        attempts = number = 0
        while attempts < 100_000:
            number += 1
            attempts += len(harness.run(agent.ask, f"Question {number}").attempts)
    return harness._simulation.provider.record()


def beginning(record, size):
    calls = [c for c in record.calls if not c.attempts or c.attempts[-1].number <= size]
    end = calls[-1].end_order
    return replace(
        record,
        attempts=tuple(attempt for attempt in record.attempts if attempt.start_order < end),
        calls=tuple(calls),
        logs=tuple(line for line in record.logs if line.order < end),
    )


def check():
    def verdict(record):
        specs = [spec for spec in hardened_agent.SPECS if not spec.needs_sdk_errors]
        found = _specs.judge(record, specs)
        assert not found.failures, found.failures[0]

    long = long_history()
    verdicts = [partial(verdict, record) for record in (beginning(long, 10_000), long)]
    small, large = side_by_side(*(partial(cpu_seconds, each) for each in verdicts), rounds=3)
    detail = f"{large:.2f} s against {small:.2f} s"
    judge("check: time on 100,000 attempts over 10,000", large / small, detail, at_most=12)
    small, large = map(peak_bytes, verdicts)
    detail = f"{large / 2**20:.0f} MiB against {small / 2**20:.0f} MiB"
    judge("check: memory on 100,000 attempts over 10,000", large / small, detail, at_most=12)


def conversation(turns):
    """One user's chat, in which each request holds all earlier turns and each tenth is retried."""
    client, messages = httpx2.Client(timeout=30), []

    def ask(prompt):
        messages.append({"role": "user", "content": prompt})
        body = {"model": "gpt-4o", "messages": messages}
        while (response := client.post(CHAT_URL, json=body)).is_error:
            time.sleep(1)
        messages.append(response.json()["choices"][0]["message"])
        return messages[-1]["content"]

    with LLMFault() as harness:
        for number in range(turns):
            if number % 10 == 5:
                harness.inject(faults.unavailable())
            harness.run(ask, f"Question {number}")
    return harness._simulation.provider.record()


def fan_out(parts, fault):
    """One call that sends all its requests at once, in an outage and with a control."""
    client = openai.AsyncOpenAI(api_key="dummy", max_retries=1, timeout=30)

    def ask_about(part):
        messages = [{"role": "user", "content": f"Summarize part {part}."}]
        return client.chat.completions.create(model="gpt-4o", messages=messages)

    async def ask():
        return await asyncio.gather(*map(ask_about, range(parts)), return_exceptions=True)

    with LLMFault() as harness:
        with harness.control():
            harness.run(ask)
        harness.outage(fault)
        harness.run(ask)
    return harness._simulation.provider.record()


def seconds_to_judge(*records):
    """Each round judges fresh copies, since a record keeps what has been derived from it."""

    def verdict(record):
        _specs.judge(replace(record, control=record.control and replace(record.control)), ())

    timings = (partial(cpu_seconds, partial(verdict, record)) for record in records)
    return side_by_side(*timings, rounds=3)


def long_conversation():
    records = conversation(250), conversation(1000)
    sizes = [sum(len(each.request.messages) for each in record.attempts) for record in records]
    small, large = seconds_to_judge(*records)
    detail = f"{large:.2f} s for {sizes[1]:,} turns sent, against {small:.2f} s for {sizes[0]:,}"
    ratio = (large / sizes[1]) / (small / sizes[0])
    judge("check: time for each turn sent, 1,000 calls over 250", ratio, detail, at_most=1.2)


def wide_call():
    for fault in faults.unavailable(), faults.max_tokens():
        small, large = seconds_to_judge(fan_out(250, fault), fan_out(1000, fault))
        detail = f"{large:.2f} s against {small:.2f} s"
        judge(
            f"check: 1,000 requests at once over 250, {fault!r}", large / small, detail, at_most=6
        )


def main():
    load()
    check()
    long_conversation()
    wide_call()
