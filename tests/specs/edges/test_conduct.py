"""Endless waits, open responses and errors that point to a bug."""

import json
import time

import pytest

from pytest_llmfault import faults
from pytest_llmfault.specs import Tools
from tests.specs.agents.loops import get
from tests.specs.apps import chain, chunks, create, gpt
from tests.specs.edges.support import (
    cases,
    in_turn,
    judged,
    no_timeout,
    on_a_thread,
    only_finding,
    verdict,
)

UNEXPECTED = ["unexpected-error"]


def test_an_endless_tool_after_one_that_returned(llmfault):
    tool = llmfault.tool(get, faults.ok(), faults.tool_hang())
    llmfault.run(lambda: [tool("a"), tool("b")])
    assert verdict(llmfault) == ["no-timeout"]


def test_a_tool_is_given_up_when_its_call_returns(llmfault):
    llmfault.run(in_turn(on_a_thread(llmfault.tool(get, faults.tool_hang()), 5)), "hi")
    time.sleep(10_000)
    assert llmfault.history.tool_calls[0].ended
    assert verdict(llmfault) == []


def test_another_calls_request_does_not_give_a_tool_up(llmfault):
    tool = llmfault.tool(get, faults.tool_hang())
    in_turn(on_a_thread(lambda key: llmfault.run(tool, key), 5))("a")
    llmfault.run(gpt, "hi")
    time.sleep(10_000)
    assert verdict(llmfault) == ["no-timeout"]


@pytest.mark.parametrize(("patience", "rules"), [(5, []), (None, ["no-timeout"])])
def test_without_run_the_next_request_shows_when_a_tool_was_given_up(llmfault, patience, rules):
    tool = on_a_thread(llmfault.tool(get, faults.tool_hang()), patience)
    chain(tool, gpt)("hi")
    time.sleep(10_000)
    assert verdict(llmfault) == rules


@pytest.mark.parametrize("fault", ["hang", "stream_stall"])
def test_a_request_that_a_thread_still_waits_for_is_no_leak(llmfault, fault):
    assert judged(llmfault, in_turn(on_a_thread(gpt, 5)), [fault]) == []


def test_nor_is_a_stream_that_has_stalled(llmfault):
    app = in_turn(on_a_thread(lambda prompt: list(chunks(prompt)), 5))
    assert judged(llmfault, app, ["stream_stall"]) == []


def test_nor_is_a_healthy_one_that_is_slow(llmfault):
    llmfault.simulate(latency=20)
    assert judged(llmfault, in_turn(on_a_thread(gpt, 5)), []) == []


def test_a_stream_outside_run_may_still_be_read(llmfault):
    with create("hi", stream=True):
        assert verdict(llmfault) == []


def raising(error):
    def ask(prompt):
        raise error

    return ask


@cases(
    ("error", "rules"),
    {
        "a slip in a group": (ExceptionGroup("", [ValueError(), KeyError("x")]), UNEXPECTED),
        "a group with no slip": (ExceptionGroup("", [ValueError()]), []),
        "a name": (NameError("x"), UNEXPECTED),
        "an attribute": (AttributeError("x"), UNEXPECTED),
    },
)
def test_errors_after_a_fault(llmfault, error, rules):
    assert judged(llmfault, chain(gpt, raising(error)), ["unavailable"]) == rules


def test_an_error_before_the_first_fault_has_no_excuse(llmfault):
    llmfault.run(in_turn(gpt, raising(ValueError())), "first")
    assert judged(llmfault, gpt, ["unavailable"]) == UNEXPECTED


def test_a_fault_that_ends_well_is_a_fault_all_the_same(llmfault):
    assert judged(llmfault, in_turn(gpt, raising(ValueError())), [faults.latency(1)]) == []


@pytest.mark.parametrize(
    ("injected", "rules"), [(KeyError, []), (ConnectionError, UNEXPECTED), (None, UNEXPECTED)]
)
def test_only_an_injected_slip_is_no_bug(llmfault, injected, rules):
    script = [faults.tool_error(injected)] if injected else []
    tool = llmfault.tool(raising(KeyError("x")), *script, name="get")
    llmfault.run(chain(tool, raising(KeyError("y")), catch=ConnectionError), "a")
    assert verdict(llmfault) == rules


@pytest.mark.parametrize("slip", [lambda text: json.loads(text), lambda text: json.dumps({text})])
def test_an_error_is_placed_at_the_applications_line_not_a_librarys(llmfault, slip):
    llmfault.run(in_turn(gpt, gpt, slip), "hi")
    finding = only_finding(llmfault)
    assert [attempt.number for attempt in finding.attempts] == [2]
    with pytest.raises(AssertionError, match=f"test_conduct.py:{slip.__code__.co_firstlineno} in"):
        llmfault.check()


def test_a_timeout_on_tools_does_not_hide_an_endless_request(llmfault):
    assert judged(llmfault, no_timeout, ["hang"], Tools(timeout=5)) == ["no-timeout"]


def test_errors_come_before_warnings(llmfault):
    app = in_turn(lambda prompt: create(prompt, stream=True), raising(KeyError("x")))
    assert judged(llmfault, app, []) == [*UNEXPECTED, "stream-leaked"]
