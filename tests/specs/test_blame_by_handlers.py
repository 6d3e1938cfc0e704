"""The line to fix is where the code really went, which the source alone does not tell."""

import asyncio
import contextlib
import threading
import time
from time import sleep as rest

import httpx
import openai
import pytest
import tenacity

from pytest_llmfault import faults
from tests.specs.test_blame import found


def text(prompt):
    client = openai.OpenAI(max_retries=0, timeout=30)
    messages = [{"role": "user", "content": prompt}]
    return (
        client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message.content
    )


def several_clauses(prompt):
    try:
        return text(prompt)
    except openai.RateLimitError:
        return None
    except openai.APIStatusError as error:  # here
        return str(error)
    except Exception:
        return None


def only_for_timeouts(prompt):
    try:
        return text(prompt)
    except openai.APITimeoutError:
        return None


def in_a_caller(prompt):
    try:
        return only_for_timeouts(prompt)
    except openai.APIError as error:  # here
        return str(error)


@pytest.mark.parametrize("ask", [several_clauses, in_a_caller])
def test_the_handler_that_made_an_answer_of_the_error(llmfault, ask):
    _, line, _ = found(llmfault, "error-as-answer", ask, faults.unavailable())
    assert "# here" in line


def with_two_retrying_clauses(prompt):
    for _ in range(3):
        try:
            return text(prompt)
        except openai.APIConnectionError:
            time.sleep(1)
        except openai.APIStatusError:  # decision
            time.sleep(2)  # wait
    return None


def suppressing(prompt):
    for _ in range(3):
        with contextlib.suppress(openai.APIError):  # decision
            return text(prompt)
        rest(1)  # wait
    return None


def back_off():
    threading.Event().wait(1)  # wait


def with_a_helper(prompt):
    for _ in range(3):
        time.sleep(0.01)
        try:
            return text(prompt)
        except openai.APIError:  # decision
            back_off()
    return None


def with_a_retriers_block(prompt):
    stop, wait = tenacity.stop_after_attempt(3), tenacity.wait_fixed(1)
    for attempt in tenacity.Retrying(stop=stop, wait=wait):  # wait
        with attempt:  # decision
            return text(prompt)
    return None


def by_status(prompt):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": prompt}]}
    for _ in range(3):
        response = httpx.post("https://api.openai.com/v1/chat/completions", json=body)
        if response.is_success:
            return response.json()["choices"][0]["message"]["content"]
        rest(1)  # decision, # wait
    return None


@pytest.mark.parametrize(
    "ask", [with_two_retrying_clauses, suppressing, with_a_helper, with_a_retriers_block, by_status]
)
@pytest.mark.parametrize(
    ("rule", "fault", "mark"),
    [
        ("permanent-retried", faults.auth_error(), "# decision"),
        ("retry-after-ignored", faults.rate_limit(retry_after=30), "# wait"),
    ],
)
def test_the_decision_to_retry_and_the_wait(llmfault, ask, rule, fault, mark):
    _, line, _ = found(llmfault, rule, ask, fault)
    assert mark in line


async def in_a_task_group(prompt):
    for _ in range(2):
        try:
            async with asyncio.TaskGroup() as group:
                task = group.create_task(asyncio.to_thread(text, prompt))
            return task.result()
        except* openai.RateLimitError:
            pass
        except* openai.APIError:  # decision
            pass
        await asyncio.sleep(1)
    return None


def test_a_failure_is_followed_into_an_exception_group(llmfault):
    _, line, _ = found(llmfault, "permanent-retried", in_a_task_group, faults.auth_error())
    assert "# decision" in line
