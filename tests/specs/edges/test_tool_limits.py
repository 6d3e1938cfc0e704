"""Which failures of a tool call for a retry, a timeout or a word to the model."""

import json
import time
from dataclasses import dataclass
from datetime import date

import pytest

from pytest_llmfault import ToolCall, faults
from pytest_llmfault.faults import latency, ok, tool_error, tool_hang
from pytest_llmfault.specs import Tools
from tests.specs.agents.loops import (
    abandoning,
    aget,
    create,
    directly,
    get,
    gets,
    loop,
    on_a_pool,
    pay,
    retried,
    unguarded,
    waiting_for,
    watch,
)
from tests.specs.apps import chain, sorry
from tests.specs.edges.support import UNSEEN, cases, verdict

DOWN, HANGS = tool_error(times=None), tool_hang(times=None)
FEW, MANY = ["tools-too-few-attempts"], ["tools-too-many-attempts"]
SLOW, SILENT = ["tools-timeout-exceeded"], ["tools-failure-not-fed-back"]
REPEATED = ["tools-side-effect-repeated"]
PAY = ToolCall("pay", {"key": "a"})


@pytest.fixture(autouse=True)
def _later(llmfault):
    time.sleep(1000)


def play(llmfault, replies, script, getter=get, **style):
    llmfault.reply(*replies, "Done.")
    llmfault.inject(*script, target="tool")
    llmfault.run(loop(watch(llmfault, getter), **style), "hi")


@cases(
    ("script", "style", "rules"),
    {
        "a retry that works": ([tool_error()], {"run": retried()}, []),
        "a failure that is not retried": ([tool_error(ValueError)], {}, UNSEEN),
        "a hang need not be retried": ([tool_hang()], {"run": abandoning(5)}, UNSEEN),
        "nor an error after one": (
            [tool_hang(), DOWN],
            {"run": retried(abandoning(5), [1])},
            UNSEEN,
        ),
        "hangs count as attempts": ([HANGS], {"run": retried(abandoning(5), [1] * 3)}, MANY),
        "so do slow runs that are cancelled": (
            [latency(9, times=None)],
            {"getter": aget, "run": retried(waiting_for(5), [1] * 3)},
            MANY,
        ),
        "a subclass of a connection error": ([tool_error(BrokenPipeError)], {}, FEW),
    },
)
def test_attempts(llmfault, script, style, rules):
    play(llmfault, [gets("a")], script, **style)
    assert verdict(llmfault, Tools(max_attempts=3, feed_back=False)) == rules


@pytest.mark.parametrize(("waits", "rules"), [([], FEW), ([1, 1, 1], MANY)])
def test_twin_calls_have_twice_the_attempts_and_no_more(llmfault, waits, rules):
    play(llmfault, [gets("a", "a")], [DOWN], run=retried(waits=waits))
    assert verdict(llmfault, Tools(max_attempts=3)) == rules


def test_a_success_ends_the_attempts_of_a_tool_that_is_run_unasked(llmfault):
    tool = llmfault.tool(get, tool_error(), ok(), tool_error())
    llmfault.run(lambda: [retried()(tool, {"key": "a"}) for _ in range(2)])
    assert verdict(llmfault, Tools(max_attempts=2)) == []


def test_so_does_a_request(llmfault):
    tool = chain(llmfault.tool(get, DOWN), sorry)
    llmfault.run(lambda: [tool("a"), create([{"role": "user", "content": "hi"}]), tool("a")])
    assert verdict(llmfault, Tools(max_attempts=1)) == []


class Plain:
    def __init__(self, key):
        self.key = key


@dataclass
class Key:
    key: str


@cases(
    ("make", "keys"),
    {
        "objects with the default repr": (Plain, "ab"),
        "dataclasses": (Key, "ab"),
        "dates": (lambda day: date(2020, 1, day), [1, 2]),
    },
)
def test_arguments_are_compared_by_value(llmfault, make, keys):
    tool = chain(llmfault.tool(get, DOWN), sorry)
    llmfault.run(lambda: [tool(make(key)) for key in keys])
    assert verdict(llmfault, Tools(max_attempts=1)) == []
    llmfault.run(lambda: [tool(make(keys[0])) for _ in keys])
    assert verdict(llmfault, Tools(max_attempts=1)) == MANY


def test_an_error_that_ends_the_call_is_no_reason_to_skip_its_retries(llmfault):
    play(llmfault, [gets("a")], [DOWN], guard=unguarded)
    assert verdict(llmfault, Tools(max_attempts=3, feed_back=False)) == FEW


@pytest.mark.parametrize("ending", [tool_error(ValueError), faults.crash()])
def test_a_siblings_error_or_a_crash_is(llmfault, ending):
    llmfault.inject(tool_error(), ending, target="tool")
    tool = llmfault.tool(get)
    llmfault.run(lambda: [chain(tool, sorry)("a"), tool("b")])
    assert verdict(llmfault, Tools(max_attempts=3)) == []


def test_but_not_once_the_model_was_asked_again(llmfault):
    llmfault.inject("ok", "crash")
    play(llmfault, [gets("a")], [tool_error()])
    assert verdict(llmfault, Tools(max_attempts=3)) == FEW


@cases(
    ("reply", "script", "style", "rules"),
    {
        "slow, and in time": (gets("a"), [latency(10)], {}, UNSEEN),
        "slow by itself": (gets("a"), [], {"getter": lambda key: time.sleep(11) or key}, SLOW),
        "slow, then failing": (
            gets("a"),
            [],
            {"getter": lambda key: time.sleep(11) or int(key)},
            SLOW,
        ),
        "a quick failure, then a hang": (
            gets("a"),
            [tool_error(), HANGS],
            {"run": retried(abandoning(11), [1])},
            SLOW,
        ),
        "a slow result that is reworded": (
            gets("a"),
            [latency(11)],
            {"run": lambda tool, arguments: tool(**arguments).upper()},
            SLOW,
        ),
        "cancelled late, then retried": (
            gets("a"),
            [tool_hang()],
            {"getter": aget, "run": retried(waiting_for(11))},
            SLOW,
        ),
        "left behind, then retried": (
            gets("a"),
            [tool_hang()],
            {"run": retried(abandoning(10), [30])},
            UNSEEN,
        ),
        "left behind, and ending later": (
            gets("a"),
            [latency(30)],
            {"run": abandoning(10)},
            UNSEEN,
        ),
        "two at once, each waited for too long": (
            gets("a", "b"),
            [HANGS],
            {"run": abandoning(21), "each": on_a_pool},
            SLOW * 2,
        ),
    },
)
def test_timeouts(llmfault, reply, script, style, rules):
    play(llmfault, [reply], script, **style)
    time.sleep(60)
    assert verdict(llmfault, Tools(timeout=10, feed_back=False)) == rules


@pytest.mark.parametrize(
    ("fault", "run", "rules"),
    [(latency(11), directly, SLOW), (tool_hang(), abandoning(11), UNSEEN)],
)
def test_without_a_call_only_a_wait_that_ended_is_known(llmfault, fault, run, rules):
    tool = llmfault.tool(get, fault)
    chain(lambda key: run(tool, {"key": key}), sorry)("a")
    assert verdict(llmfault, Tools(timeout=10)) == rules


def test_a_hang_must_be_fed_back_too(llmfault):
    play(llmfault, [gets("a")], [tool_hang()], run=abandoning(5), guard=unguarded)
    assert verdict(llmfault, Tools()) == SILENT


def test_a_failure_after_a_success(llmfault):
    play(llmfault, [gets("a"), gets("b")], [ok(), tool_error()], guard=unguarded)
    assert verdict(llmfault, Tools()) == SILENT


def test_a_fresh_start_does_not_feed_it_back(llmfault):
    llmfault.reply(gets("a"), "Done.")
    llmfault.inject(tool_error(), target="tool")
    ask = loop(watch(llmfault), guard=unguarded)
    llmfault.run(chain(ask, ask), "hi")
    assert verdict(llmfault, Tools()) == SILENT


def test_a_result_under_a_rewritten_id_does(llmfault):
    def renaming(messages):
        for message in messages[1:]:
            if isinstance(message, dict):
                message["tool_call_id"] = "renamed"
            else:
                message.tool_calls[0].id = "renamed"
        return create(messages)

    def send(messages):
        return renaming(
            [dict(m) if isinstance(m, dict) else m.model_copy(deep=True) for m in messages]
        )

    play(llmfault, [gets("a")], [tool_error()], send=send)
    assert verdict(llmfault, Tools()) == []


def test_a_test_that_drives_the_loop_owes_no_feedback(llmfault):
    llmfault.reply(gets("a"))
    llmfault.inject(tool_error(), target="tool")
    loop(watch(llmfault), turns=1)("hi")
    assert verdict(llmfault, Tools()) == UNSEEN


def test_without_run_two_replies_may_each_pay(llmfault):
    llmfault.reply(PAY, "Done.", PAY, "Done.")
    llmfault.inject(tool_error(after=True), target="tool")
    ask = loop(watch(llmfault))
    ask("hi"), ask("hi")
    assert verdict(llmfault, Tools(once="pay")) == []


def test_but_not_one_reply_twice(llmfault):
    llmfault.reply(PAY, "Done.")
    llmfault.inject(tool_error(after=True), target="tool")
    loop(watch(llmfault), retried())("hi")
    assert verdict(llmfault, Tools(once="pay")) == REPEATED


@cases(
    ("once", "rules"),
    {"declared, and never asked for": ("pay", []), "unheard of": ("transfer", UNSEEN)},
)
def test_a_tool_in_once_that_did_not_run(llmfault, once, rules):
    llmfault.reply(gets("a"), "Done.")
    llmfault.run(loop({"get": llmfault.tool(get, tool_error()), "pay": pay}), "hi")
    assert verdict(llmfault, Tools(once=once)) == rules


def test_a_tool_that_is_left_behind_was_waited_for_until_its_call_ended(llmfault):
    tool = llmfault.tool(get, tool_hang())
    llmfault.run(chain(lambda key: abandoning(11)(tool, {"key": key}), sorry), "a")
    assert verdict(llmfault, Tools(timeout=10)) == SLOW
    assert verdict(llmfault, Tools(timeout=11)) == []


def test_a_slow_tool_that_fails_was_waited_for_until_it_did(llmfault):
    def slow(key):
        time.sleep(11)
        raise ConnectionError

    play(llmfault, [gets("a")], [], getter=slow, run=retried(waits=[1]))
    assert verdict(llmfault, Tools(timeout=10)) == SLOW
    assert verdict(llmfault, Tools(timeout=11)) == []


def test_two_turns_of_a_loop_may_be_all_that_there_are(llmfault):
    llmfault.inject(faults.tool_loop(times=2))
    play(llmfault, [], [ok(), tool_error()], turns=2)
    assert verdict(llmfault, Tools(max_attempts=1)) == []


def test_an_argument_that_is_coerced_still_names_its_tool_call(llmfault):
    def as_floats(text):
        return {"key": float(json.loads(text)["key"])}

    style = {"parse": as_floats, "run": retried(waits=[1])}
    play(llmfault, [gets(1, 1, 2)], [*[ok()] * 2, DOWN], **style)
    assert verdict(llmfault, Tools(max_attempts=1)) == MANY


def test_a_second_failure_needs_a_result_of_its_own(llmfault):
    """A conversation that is sent again as it was holds only the results of earlier turns."""
    llmfault.reply(gets("a"), gets("b"), "Done.")
    llmfault.inject(ok(), tool_error(), target="tool")
    ask, messages = loop(watch(llmfault), guard=unguarded), []
    llmfault.run(chain(lambda prompt: ask(prompt, messages), lambda _: create(messages)), "hi")
    assert verdict(llmfault, Tools()) == SILENT


def test_a_slow_result_that_was_sent_on_was_waited_for(llmfault):
    play(llmfault, [gets("a", "b")], [latency(11), latency(5)])
    assert verdict(llmfault, Tools(timeout=10)) == SLOW
