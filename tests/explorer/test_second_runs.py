"""An explorer plays a few controls twice, and learns the noise from what differs."""

import random
import time

import pytest

from pytest_llmfault import faults
from pytest_llmfault._explorer.controls import Controls
from pytest_llmfault._explorer.explorer import Explorer, Mode
from pytest_llmfault._explorer.leaks import LeakWatch
from pytest_llmfault._model.scenarios import Ask, Inject, Scenario
from pytest_llmfault._specs import Policy
from pytest_llmfault._subjects.program import finish
from tests.explorer.playing import executor_for
from tests.specs.apps import create, gpt, retrying


def seeded_id():
    return f"7{random.getrandbits(40):010x}"


def explore(llmfault, ask, fault):
    executor = executor_for(llmfault, lambda: ask)
    explorer = Explorer(executor, Policy(), Mode(name="verify", tries_recovery=False), LeakWatch())
    finish(explorer.attempt(Scenario((Inject((fault,)), Ask("Hi")))))
    return explorer


def errors(explorer):
    return [bug.rule for bug in explorer.failing_examples()]


def test_a_nonce_that_comes_from_the_seed(llmfault):
    ask = retrying(lambda prompt: gpt(f"Request {seeded_id()}. {prompt}"), [1], obey=False)
    explorer = explore(llmfault, ask, faults.rate_limit(retry_after=30))
    assert errors(explorer) == ["retry-after-ignored"]


RESULTS = {
    "a field": lambda text: {"text": text, "ref": seeded_id()},
    "a number": lambda text: {"text": text, "ref": random.randrange(10**6, 10**7)},
    "a time": lambda text: {"text": text, "at": time.strftime("%Y%m%d%H%M%S")},
    "a footer": lambda text: f"{text}\nReference {seeded_id()}",
}


def answering(wrap, notice=""):
    def ask(prompt):
        choice = create(prompt).choices[0]
        if choice.finish_reason == "stop":
            return wrap(choice.message.content)
        time.sleep(1 + random.random())  # What follows now differs from the control.
        return wrap(choice.message.content + notice)

    return ask


@pytest.mark.parametrize("wrap", RESULTS.values(), ids=RESULTS)
@pytest.mark.parametrize(("notice", "rules"), [("", ["bad-reply-accepted"]), (" (cut off)", [])])
def test_noise_in_a_result_is_no_mark(llmfault, wrap, notice, rules):
    assert errors(explore(llmfault, answering(wrap, notice), faults.max_tokens())) == rules


def test_a_word_beside_the_noise_in_one_field_is_a_mark(llmfault):
    def ask(prompt):
        choice = create(prompt).choices[0]
        return {"text": choice.message.content, "log": f"{choice.finish_reason}, as {seeded_id()}"}

    assert errors(explore(llmfault, ask, faults.max_tokens())) == []


def test_controls_that_send_from_the_same_lines_share_one_second_run(llmfault):
    starts = []
    controls = Controls(executor_for(llmfault, lambda: starts.append(None) or gpt))
    for prompt in ("One", "Two", "Three"):
        assert finish(controls.of([Ask(prompt)])).control
    assert len(starts) == 4
