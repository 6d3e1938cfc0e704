import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import tenacity

from pytest_llmfault import NotExercised, ToolCall, faults
from pytest_llmfault.faults import latency, ok, tool_error, tool_hang
from pytest_llmfault.specs import Budget, Tools
from tests.specs.agents.loops import (
    abandoning,
    aget,
    directly,
    get,
    gets,
    joining,
    loop,
    on_a_pool,
    pay,
    retried,
    unguarded,
    waiting_for,
    watch,
)
from tests.specs.apps import found

DOWN, HANGS = tool_error(times=None), tool_hang(times=None)
FEW, MANY, SLOW = "tools-too-few-attempts", "tools-too-many-attempts", "tools-timeout-exceeded"
REPEATED = "tools-side-effect-repeated"
PAY = ToolCall("pay", {"key": "a"})


def judged(llmfault, spec, replies, script, getter=get, **style):
    llmfault.reply(*replies, "Done.")
    llmfault.inject(*script, target="tool")
    llmfault.run(loop(watch(llmfault, getter), **style), "hi")
    return found(llmfault, spec)


def coercing(text):
    return {"key": f"<{json.loads(text)['key']}>"}


def with_request_id(tool, arguments):
    return tool(**arguments, request_id=uuid.uuid4().hex)


RETRIES = {
    "recovers": ([gets("a")], [tool_error(times=2)], {"run": retried()}, []),
    "gives up": ([gets("a")], [DOWN], {"run": retried()}, []),
    "no retry": ([gets("a")], [tool_error()], {}, [FEW]),
    "one short": ([gets("a")], [DOWN], {"run": retried(waits=[1])}, [FEW]),
    "one over": ([gets("a")], [DOWN], {"run": retried(waits=[1, 1, 1])}, [MANY]),
    "the model asks again": ([gets("a")] * 3, [DOWN], {"run": retried()}, []),
    "which is no retry": ([gets("a")] * 3, [tool_error(times=2)], {}, [FEW, FEW]),
    "in sequence": ([gets("a", "b")], [DOWN], {"run": retried()}, []),
    "on a pool": ([gets("a", "b", "c")], [DOWN], {"run": retried(), "each": on_a_pool}, []),
    "one over on a pool": (
        [gets("a", "b")],
        [DOWN],
        {"run": retried(waits=[1] * 3), "each": on_a_pool},
        [MANY, MANY],
    ),
    "twins": ([gets("a", "a")], [DOWN], {"run": retried(), "each": on_a_pool}, []),
    "twins, one of which fails": (
        [gets("a", "a")],
        [tool_error(), ok(), tool_error(times=2)],
        {"run": retried(), "each": on_a_pool},
        [],
    ),
    "coerced": ([gets("a", "b")], [DOWN], {"run": retried(), "parse": coercing}, []),
    "coerced, one over": (
        [gets("a", "b")],
        [DOWN],
        {"run": retried(waits=[1] * 3), "parse": coercing},
        [MANY, MANY],
    ),
    "a new id for each try": ([gets("a")], [DOWN], {"run": retried(with_request_id)}, []),
    "the caller's error": ([gets("a")], [tool_error(ValueError("no such key"))], {}, []),
}


@pytest.mark.parametrize(("replies", "script", "style", "rules"), RETRIES.values(), ids=RETRIES)
def test_retries(llmfault, replies, script, style, rules):
    assert judged(llmfault, Tools(max_attempts=3), replies, script, **style) == rules


def test_a_tool_that_may_be_asked_again_needs_no_retry_by_the_application(llmfault):
    assert judged(llmfault, Tools(max_attempts=1), [gets("a")] * 3, [tool_error(times=2)]) == []


def test_a_retry_decorator_sees_the_fault(llmfault):
    getter = tenacity.retry(stop=tenacity.stop_after_attempt(3), reraise=True)(get)
    assert judged(llmfault, Tools(max_attempts=3), [gets("a")], [DOWN], getter) == []


def collecting(function, calls):
    """Starts all tools at once, then gives each its full timeout in turn."""
    pool = ThreadPoolExecutor(4)
    for future in [pool.submit(function, call) for call in calls]:
        try:
            yield future.result(10)
        except TimeoutError:
            yield "Error: too slow"


TIMEOUTS = {
    "none": (gets("a"), [HANGS], {}, [SLOW]),
    "wait_for": (gets("a"), [HANGS], {"getter": aget, "run": waiting_for(10)}, []),
    "late wait_for": (gets("a"), [HANGS], {"getter": aget, "run": waiting_for(11)}, [SLOW]),
    "thread": (gets("a"), [HANGS], {"run": abandoning(10)}, []),
    "late thread": (gets("a"), [HANGS], {"run": abandoning(11)}, [SLOW]),
    "thread that is joined": (gets("a"), [HANGS], {"run": joining}, [SLOW]),
    "threads and backoff": (gets("a"), [HANGS], {"run": retried(abandoning(10))}, []),
    "late threads and backoff": (gets("a"), [HANGS], {"run": retried(abandoning(11))}, [SLOW]),
    "ends during the backoff": (
        gets("a"),
        [latency(10.5), HANGS],
        {"run": retried(abandoning(10))},
        [],
    ),
    "threads in sequence": (gets("a", "b"), [HANGS], {"run": abandoning(10)}, []),
    "threads collected in turn": (gets("a", "b"), [HANGS], {"each": collecting}, []),
    "a sibling's backoff": (
        gets("a", "b"),
        [tool_hang(), DOWN],
        {"run": retried(abandoning(10), [30], ConnectionError), "each": on_a_pool},
        [],
    ),
    "a slow sibling is awaited": (gets("a", "b"), [latency(30), latency(30)], {}, [SLOW, SLOW]),
    "slow": (gets("a"), [latency(11)], {}, [SLOW]),
}


@pytest.mark.parametrize(("reply", "script", "style", "rules"), TIMEOUTS.values(), ids=TIMEOUTS)
def test_timeouts(llmfault, reply, script, style, rules):
    assert judged(llmfault, Tools(timeout=10), [reply], script, **style) == rules


def test_a_hang_that_nothing_ends_needs_no_spec(llmfault):
    assert judged(llmfault, Tools(), [gets("a")], [HANGS]) == ["no-timeout"]


def test_a_failure_must_be_fed_back(llmfault):
    rules = judged(llmfault, Tools(), [gets("a")], [tool_error(KeyError)], guard=unguarded)
    assert rules == ["tools-failure-not-fed-back"]
    assert found(llmfault, Tools(feed_back=False, max_attempts=1)) == []
    assert found(llmfault, Tools(max_attempts=1), Budget(tool_calls=1)) == []
    assert found(llmfault) == []


@pytest.mark.parametrize(("turns", "rules"), [(1, ["tools-failure-not-fed-back"]), (3, [])])
def test_a_loop_may_have_used_up_the_turns(llmfault, turns, rules):
    llmfault.inject(faults.tool_loop(times=turns))
    script = [*[ok()] * (turns - 1), tool_error()]
    assert judged(llmfault, Tools(max_attempts=1), [], script, turns=turns) == rules


def test_turns_may_run_out_on_a_tool_that_keeps_failing(llmfault):
    assert judged(llmfault, Tools(), [gets("a")] * 3, [DOWN], turns=2) == []


def lenient(text):
    try:
        return json.loads(text)
    except ValueError:
        return {}


def checking(key=None):
    if key is None:
        raise ValueError("key is missing")


RAN = "tools-broken-arguments-ran"
ASKS = {
    "refused": ("bad_tool_arguments", gets("a"), {}, []),
    "run on defaults": ("bad_tool_arguments", gets("a"), {"parse": lenient}, [RAN]),
    "refused by the tool": (
        "bad_tool_arguments",
        gets("a"),
        {"parse": lenient, "getter": checking},
        [],
    ),
    "the sound sibling runs": ("bad_tool_arguments", gets("a", "b"), {"parse": coercing}, []),
    "both siblings run": ("bad_tool_arguments", gets("a", "b"), {"parse": lenient}, [RAN]),
    "off the schema": ("schema_violation", gets("a"), {}, [RAN]),
    "raised": (
        "bad_tool_arguments",
        gets("a"),
        {"guard": unguarded},
        ["tools-broken-arguments-unhandled"],
    ),
    "cut off and given up": ("max_tokens", gets("a"), {"guard": unguarded}, []),
    "unknown": ("unknown_tool", gets("a"), {}, []),
    "unknown raised": (
        "unknown_tool",
        gets("a"),
        {"guard": unguarded},
        ["tools-unknown-tool-unhandled"],
    ),
}


@pytest.mark.parametrize(("fault", "reply", "style", "rules"), ASKS.values(), ids=ASKS)
def test_bad_tool_calls(llmfault, fault, reply, style, rules):
    llmfault.inject(fault)
    assert judged(llmfault, Tools(), [reply], [], **style) == rules


ONCE = {
    "not retried": ([PAY], [tool_error(after=True)], {}, []),
    "retried before its work": ([PAY], [tool_error()], {"run": retried()}, []),
    "retried after its work": ([PAY], [tool_error(after=True)], {"run": retried()}, [REPEATED]),
    "asked again after a failure": ([PAY, PAY], [tool_error()], {}, []),
    "asked again after its work": ([PAY, PAY], [tool_error(after=True)], {}, [REPEATED]),
    "other arguments": ([PAY, ToolCall("pay", {"key": "b"})], [tool_error(after=True)], {}, []),
    "left behind, and finishing": (
        [PAY],
        [latency(10.5)],
        {"run": retried(abandoning(10))},
        [REPEATED],
    ),
}


@pytest.mark.parametrize(("replies", "script", "style", "rules"), ONCE.values(), ids=ONCE)
def test_once(llmfault, replies, script, style, rules):
    assert judged(llmfault, Tools(max_attempts=3, once="pay"), replies, script, **style) == rules


def test_two_calls_may_each_pay_unless_the_first_crashed(llmfault):
    llmfault.reply(lambda request: PAY if len(request.messages) == 1 else "Done.")
    ask = loop(watch(llmfault))
    llmfault.inject(tool_error(after=True), ok(), faults.crash(after=True), target="tool")
    for _ in range(3):
        llmfault.run(ask, "hi")
    assert found(llmfault, Tools(once=["pay"])) == []
    llmfault.run(ask, "hi")
    assert found(llmfault, Tools(once=["pay"])) == [REPEATED]


def test_a_tool_is_judged_without_a_model_or_a_call(llmfault):
    tool = llmfault.tool(get, tool_error(times=3))
    with pytest.raises(ConnectionError):
        retried(directly)(tool, {"key": "a"})
    assert found(llmfault, Tools(max_attempts=3)) == []
    assert found(llmfault, Tools(max_attempts=2)) == [MANY]
    assert found(llmfault, Tools(max_attempts=4)) == [FEW]


def test_a_healthy_run_is_no_evidence(llmfault):
    with pytest.raises(NotExercised, match="tool_error"):
        judged(llmfault, Tools(max_attempts=3, once="pay"), [PAY], [])


def test_a_promise_about_runs_needs_a_run(llmfault):
    llmfault.inject("unknown_tool")
    llmfault.run(loop({"get": get}), "hi")
    assert found(llmfault, Tools()) == []
    with pytest.raises(NotExercised, match=r"llmfault\.tool"):
        llmfault.check(Tools(max_attempts=3))


@pytest.mark.parametrize("kind", ["unknown_tool", "bad_tool_arguments"])
def test_tools_that_nobody_watches_exercise_nothing(llmfault, kind):
    llmfault.inject(kind)
    llmfault.reply(gets("a"), gets("a"), "Done.", gets("a"), "Done.")
    llmfault.run(loop({"get": get}), "hi")
    with pytest.raises(NotExercised, match=r"llmfault\.tool"):
        llmfault.check(Tools())
    llmfault.run(loop(watch(llmfault)), "hi again")
    assert found(llmfault, Tools()) == []


def test_a_tool_in_once_must_be_watched(llmfault):
    llmfault.reply(gets("a"), PAY, "Done.")
    llmfault.run(loop({"get": llmfault.tool(get, tool_error()), "pay": pay}), "hi")
    with pytest.raises(NotExercised, match=r"need llmfault\.tool too: pay"):
        llmfault.check(Tools(once="pay"))
    with pytest.raises(ValueError, match="Did you mean 'pay'"):
        llmfault.check(Tools(once="pays"))


@pytest.mark.parametrize(
    "arguments",
    [{"max_attempts": 0}, {"timeout": -1}, {"timeout": 0}, {"feed_back": "yes"}, {"once": [pay]}],
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(arguments))}="):
        Tools(**arguments)


def test_repr_can_be_pasted():
    assert repr(Tools(timeout=5, once=["pay"])) == "specs.Tools(timeout=5, once=('pay',))"
