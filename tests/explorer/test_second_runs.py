"""An explorer plays a few controls twice, and learns the noise from what differs."""

import random
import time

import pytest

from pytest_llmfault import SpecViolation, faults
from pytest_llmfault._explorer.budget import SearchBudget
from pytest_llmfault._explorer.cases import cases_of
from pytest_llmfault._explorer.controls import Controls
from pytest_llmfault._explorer.explorer import Explorer, SearchMode
from pytest_llmfault._explorer.leaks import LeakWatch
from pytest_llmfault._model.scenarios import Ask, Inject, Scenario
from pytest_llmfault._specs import Policy
from pytest_llmfault._subjects.program import finish
from tests.explorer.pasting import run_pasted
from tests.explorer.playing import executor_for
from tests.specs.apps import create, gpt, retrying

MODE = SearchMode(name="verify", tries_recovery=False)


def seeded_id():
    return f"7{random.getrandbits(40):010x}"


def explore(llmfault, ask, fault):
    with executor_for(llmfault, lambda: ask) as executor:
        explorer = Explorer(executor, Policy(), MODE, LeakWatch())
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
    with executor_for(llmfault, lambda: starts.append(None) or gpt) as executor:
        controls = Controls(executor, SearchBudget(executor.conditions))
        for prompt in ("One", "Two", "Three"):
            assert finish(controls.of([Ask(prompt)])).control
    assert len(starts) == 4


def with_a_reference():
    return answering(RESULTS["a field"])


def with_a_time():
    return answering(RESULTS["a time"])


def with_a_nonce():
    return retrying(lambda prompt: gpt(f"Request {seeded_id()}. {prompt}"), [1], lambda _: True)


@pytest.mark.parametrize("seed", [0, 5])
@pytest.mark.parametrize(
    ("make_app", "fault", "rule"),
    [
        (with_a_reference, faults.max_tokens(), "bad-reply-accepted"),
        (with_a_time, faults.max_tokens(), "bad-reply-accepted"),
        (with_a_nonce, faults.bad_request(), "permanent-retried"),
    ],
)
def test_a_pasted_reproduction_learns_the_same_noise(llmfault, make_app, fault, rule, seed):
    with executor_for(llmfault, make_app) as executor:
        explorer = Explorer(executor, Policy(), MODE, LeakWatch())
        finish(explorer.attempt(Scenario((Inject((fault,)), Ask("Hi")), seed)))
        (case,) = finish(cases_of(explorer))
    with pytest.raises(SpecViolation, match=rule):
        run_pasted(str(case.reproduction))
