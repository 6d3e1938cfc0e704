import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from pytest_llmfault import NotExercised, faults
from pytest_llmfault.specs import Budget, Fallback, Retry, Tools
from tests.specs.agents.loops import create, gets, loop, retried, watch
from tests.specs.apps import chain, claude, found, gpt, retrying


def looping(llmfault, reply=None, **style):
    llmfault.reply(reply or gets("a"))
    llmfault.run(loop(watch(llmfault), **style), "hi")


def test_attempts(llmfault):
    looping(llmfault, turns=4)
    assert found(llmfault, Budget(attempts=4)) == []
    assert found(llmfault, Budget(attempts=3)) == ["budget-attempts-exceeded"]


def test_the_sdk_may_finish_the_step_that_spends_the_attempts(llmfault):
    llmfault.inject(faults.ok(), faults.unavailable(times=2))
    looping(llmfault, turns=2, send=partial(create, max_retries=2))
    assert found(llmfault, Budget(attempts=2)) == []


def test_one_step_may_overshoot_the_tokens(llmfault):
    looping(llmfault, turns=4)
    usages = [attempt.reply.usage for attempt in llmfault.history.attempts[:3]]
    spent = sum(usage.input_tokens + usage.output_tokens for usage in usages)
    assert found(llmfault, Budget(tokens=spent)) == []
    assert found(llmfault, Budget(tokens=spent - 1)) == ["budget-tokens-exceeded"]


def test_requests_that_are_launched_together_are_one_overshoot(llmfault):
    def fan_out():
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda prompt: time.sleep(1) or gpt(prompt), "abc"))

    llmfault.run(fan_out)
    assert found(llmfault, Budget(tokens=1)) == []


def test_the_tools_of_a_reply_that_came_late_may_run(llmfault):
    llmfault.simulate(latency=20)
    looping(llmfault, turns=3)
    assert found(llmfault, Budget(seconds=41)) == []
    assert found(llmfault, Budget(seconds=39)) == ["budget-seconds-exceeded"]


def test_a_tool_is_not_retried_after_the_time_is_up(llmfault):
    llmfault.outage("tool_error")
    looping(llmfault, turns=1, run=retried(waits=[20, 20]))
    assert found(llmfault, Budget(seconds=40)) == []
    assert found(llmfault, Budget(seconds=39)) == ["budget-seconds-exceeded"]


def test_one_reply_may_overshoot_the_tool_calls(llmfault):
    looping(llmfault, gets("a", "b", "c"), turns=2)
    assert found(llmfault, Budget(tool_calls=4)) == []
    assert found(llmfault, Budget(tool_calls=3)) == ["budget-tool-calls-exceeded"]
    assert found(llmfault, Budget(tool_calls=3, target="tool/get")) != []
    with pytest.raises(NotExercised):
        llmfault.check(Budget(tool_calls=3, target="tool/pay"))


def test_a_retry_is_no_new_tool_call(llmfault):
    llmfault.outage("tool_error")
    looping(llmfault, turns=2, run=retried())
    assert found(llmfault, Budget(tool_calls=2)) == []


def test_each_call_has_a_budget_of_its_own(llmfault):
    for _ in range(2):
        looping(llmfault, turns=2)
    assert found(llmfault, Budget(attempts=2, tool_calls=2)) == []


def test_a_target_narrows_what_counts(llmfault):
    llmfault.outage(target="openai")
    llmfault.run(chain(retrying(gpt), claude), "hi")
    assert found(llmfault, Budget(attempts=3, target="openai")) == []
    assert found(llmfault, Budget(attempts=3)) == ["budget-attempts-exceeded"]


@pytest.mark.parametrize(
    ("spent", "left"),
    [
        (Budget(attempts=2), Budget(attempts=3)),
        (Budget(seconds=1), Budget(seconds=600, attempts=9)),
    ],
)
def test_a_spent_budget_excuses_a_retry_and_a_fallback(llmfault, spent, left):
    llmfault.outage(target="openai")
    llmfault.run(retrying(gpt, [1]), "hi")
    llmfault.heal()
    llmfault.inject("context_overflow")
    llmfault.run(chain(gpt, claude), "a prompt that shows the fallback at work")
    policy = Retry(5), Fallback("openai", "anthropic")
    assert found(llmfault, *policy, spent) == []
    assert "retry-too-few-attempts" in found(llmfault, *policy, left)


def test_the_budget_of_one_target_excuses_no_other(llmfault):
    llmfault.outage(target="openai")
    llmfault.run(retrying(gpt, [1]), "hi")
    policy = Retry(5), Fallback("openai", "anthropic"), Budget(attempts=2, target="openai")
    assert found(llmfault, *policy) == ["fallback-missing"]


def test_a_spent_budget_excuses_the_retry_of_a_tool(llmfault):
    llmfault.outage("tool_error")
    looping(llmfault, turns=1)
    assert found(llmfault, Tools(max_attempts=3), Budget(tool_calls=2)) != []
    assert found(llmfault, Tools(max_attempts=3), Budget(tool_calls=1)) == []


def test_stopping_a_loop_with_room_to_spare_keeps_a_budget(llmfault):
    llmfault.outage("tool_loop")
    looping(llmfault, turns=2)
    assert found(llmfault, Budget(tokens=10**6)) == []


def test_a_call_that_ends_by_itself_is_no_evidence(llmfault):
    llmfault.run(gpt, "hi")
    with pytest.raises(NotExercised, match="tool_loop"):
        llmfault.check(Budget(attempts=5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "at least one"),
        ({"tokens": 0}, "tokens=0"),
        ({"seconds": 0}, "seconds=0"),
        ({"attempts": 1.5}, "attempts=1.5"),
        ({"tokens": 5, "target": "tool/get"}, "count requests"),
    ],
)
def test_an_impossible_limit_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Budget(**arguments)
