"""The record of the lines that ran, and the stage of a request."""

import inspect

import openai

from pytest_llmfault import faults
from pytest_llmfault._harness.harness import simulation_of
from pytest_llmfault._model.stages import stage_of


def send(prompt):
    client = openai.OpenAI(max_retries=0)
    return client.chat.completions.create(
        model="gpt-4o", messages=[{"role": "user", "content": prompt}]
    )


def text_of(reply):
    if reply.choices[0].finish_reason == "length":
        return None  # cut off
    return reply.choices[0].message.content  # whole


def busy():
    total = 0
    for number in range(50_000):
        total += number
    return total  # after the loop


def ask(prompt):
    for _ in range(5000):
        busy_line = prompt
    reply = send(busy_line)
    busy()
    return text_of(reply)  # after the reply


def ran(llmfault, function, remark):
    source, first = inspect.getsourcelines(function)
    (line,) = (first + offset for offset, text in enumerate(source) if f"# {remark}" in text)
    return (__file__, line) in simulation_of(llmfault).provider.record().lines


def test_no_line_is_recorded_unless_that_is_asked_for(llmfault):
    llmfault.inject(faults.max_tokens())
    llmfault.run(ask, "Hello")
    assert not simulation_of(llmfault).provider.record().lines


def test_a_branch_on_a_reply_is_recorded(llmfault):
    simulation_of(llmfault).recorder.record_lines()
    llmfault.run(ask, "Hello")
    assert ran(llmfault, text_of, "whole")
    assert not ran(llmfault, text_of, "cut off")
    llmfault.inject(faults.max_tokens())
    llmfault.run(ask, "Hello")
    assert ran(llmfault, text_of, "cut off")


def test_a_busy_loop_is_left_alone_unless_its_function_goes_on_to_send_a_request(llmfault):
    simulation_of(llmfault).recorder.record_lines()
    llmfault.run(ask, "Hello")
    assert not ran(llmfault, busy, "after the loop")
    assert ran(llmfault, ask, "after the reply")


def test_a_stage_is_the_line_that_asks_and_its_callers(llmfault):
    def pipeline(prompt, depth=3):
        send(prompt)
        if depth:
            pipeline(prompt, depth - 1)

    first, second, *deeper = map(stage_of, llmfault.run(pipeline, "Hello").attempts)
    assert [site.function for site in first] == ["pipeline", "send"]
    assert first != second
    assert deeper == [second, second]
