"""What is worked out once, however many requests or runs have it in common."""

import pickle
import sys
from dataclasses import replace

import httpx2
import pytest

from pytest_llmfault import LLMFault, faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.conversations import conversations
from pytest_llmfault._specs import judge

URL = "https://api.openai.com/v1/chat/completions"


def send(client, messages):
    response = client.post(URL, json={"model": "gpt-4o", "messages": messages})
    return None if response.is_error else response.json()["choices"][0]["message"]["content"]


def chat(llmfault, turns, window=None):
    client, messages = httpx2.Client(timeout=30), []

    def ask(prompt):
        messages.append({"role": "user", "content": prompt})
        sent = messages[-window:] if window else messages
        reply = send(client, sent) or send(client, sent)
        messages.append({"role": "assistant", "content": reply})
        return reply

    for number in range(turns):
        llmfault.run(ask, f"Question {number}")
    return llmfault._simulation.provider.record()


def batch(parts, fault):
    """One call with many requests, which all meet the fault, and its control."""

    def ask():
        replies = (send(client, [{"role": "user", "content": f"Part {n}"}]) for n in range(parts))
        return [
            {"text": f"{reply} [unchecked]", "id": f"part-{n}"} for n, reply in enumerate(replies)
        ]

    with LLMFault() as llmfault:
        client = httpx2.Client(timeout=30)
        with llmfault.control():
            llmfault.run(ask)
        llmfault.outage(fault)
        llmfault.run(ask)
        return llmfault._simulation.provider.record()


def calls_to_judge(record):
    calls = 0

    def count(frame, event, arg):
        nonlocal calls
        calls += 1

    earlier = sys.getprofile()
    sys.setprofile(count)
    try:
        judge(record, ())
    finally:
        sys.setprofile(earlier)
    return calls


@pytest.mark.parametrize("fault", [faults.unavailable(), faults.max_tokens()], ids=repr)
def test_judging_a_call_is_linear_in_its_requests(fault):
    assert calls_to_judge(batch(120, fault)) < 4.5 * calls_to_judge(batch(30, fault))


def test_a_turn_that_is_sent_again_costs_little_to_judge(llmfault):
    llmfault.inject(faults.unavailable())
    record = chat(llmfault, 100)
    turns_sent = sum(len(attempt.request.messages) for attempt in record.attempts)

    assert calls_to_judge(record) < 20 * turns_sent


def test_requests_share_the_turns_that_they_repeat(llmfault):
    first, second = chat(llmfault, 2).attempts

    assert first.request.messages[0] is second.request.messages[0]


@pytest.mark.parametrize("window", [None, 2])
def test_a_request_knows_of_every_prompt_behind_the_replies_that_it_holds(llmfault, window):
    record = chat(llmfault, 4, window)
    seen = conversations(Analysis(record))

    assert seen.held_by(record.attempts[0]) == {"question 0"}
    assert seen.held_by(record.attempts[2]) == {"question 0", "question 1", "question 2"}


def test_a_control_is_analysed_once_for_each_way_to_read_results():
    record = batch(1, faults.unavailable())
    other_run = replace(record, calls=())

    assert Analysis(record).healthy is Analysis(other_run).healthy
    assert Analysis(record, str).healthy is not Analysis(record).healthy


def test_the_analysis_of_a_control_is_not_sent_to_another_process():
    record = batch(1, faults.unavailable())
    judge(record, (), answer=lambda result: result[0]["text"])

    copy = pickle.loads(pickle.dumps(record))

    assert copy.control.events == record.control.events
    assert b"Analysis" not in pickle.dumps(record)
