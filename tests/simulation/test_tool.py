"""`llmfault.tool` on functions and dotted paths."""

import asyncio
import dataclasses
import functools
import inspect
import json
import sys
import types

import pytest
import stamina
import tenacity

from pytest_llmfault import LLMFault, NotExercised, ToolCall, faults
from tests.specs.agents.loops import get, loop


def search(query: str, limit: int = 3) -> str:
    """Looks things up."""
    return f"{limit} on {query}"


async def asearch(query: str, limit: int = 3) -> str:
    return search(query, limit)


def pages(query: str):
    yield search(query)


async def apages(query: str):
    yield search(query)


def with_key(key, query: str) -> str:
    return search(query)


class Index:
    def search(self, query: str) -> str:
        return search(query)

    @staticmethod
    def static(query):
        return search(query)

    @classmethod
    def of_class(cls, query):
        return search(query)

    def __call__(self, query: str) -> str:
        return search(query)


class AsyncIndex:
    async def __call__(self, query: str) -> str:
        return search(query)


KINDS = {
    "function": search,
    "async": asearch,
    "generator": pages,
    "async generator": apages,
    "method": Index().search,
    "callable": Index(),
    "async callable": AsyncIndex(),
    "partial": functools.partial(with_key, "secret"),
    "async partial": functools.partial(asearch, limit=3),
    "cached": functools.cache(search),
}
every_kind = pytest.mark.parametrize("function", KINDS.values(), ids=KINDS)


def only(value):
    return value[0] if isinstance(value, list) else value


@every_kind
def test_each_fault_on_each_kind_of_callable(llmfault, function):
    script = faults.tool_error(), faults.tool_error(KeyError, after=True), faults.tool_result("x")
    tool = llmfault.tool(function, *script, faults.latency(5), "tool_hang", "crash", name="find")
    calls = [llmfault.run(tool, "cats") for _ in range(7)]
    assert [type(call.error).__name__ for call in calls if call.error] == [
        "ConnectionError", "KeyError", "TimeoutError", "Crashed",
    ]  # fmt: skip
    assert [only(call.value) for call in calls if not call.error] == ["x", *["3 on cats"] * 2]
    runs = llmfault.history.tool_calls
    assert [run.did_work for run in runs] == [False, True, False, True, False, False, True]
    assert [run.call for run in runs] == [1, 2, 3, 4, 5, 6, 7]
    assert (runs[3].name, runs[3].arguments, calls[3].duration) == ("find", {"query": "cats"}, 5)


def test_a_plain_function_that_returns_a_coroutine_runs_until_that_ends(llmfault):
    async def slow(query):
        await asyncio.sleep(3)
        return query.upper()

    tool = llmfault.tool(
        lambda query: slow(query), "ok", "ok", faults.tool_error(after=True), name="find"
    )
    assert [llmfault.run(tool, query).value for query in ("a", None, "b")] == ["A", None, None]
    assert [(run.outcome, run.did_work, run.ended) for run in llmfault.history.tool_calls] == [
        ("ok", True, 3),
        ("failed", False, 6),
        ("failed", True, 9),
    ]


@every_kind
def test_the_signature_is_kept(llmfault, function):
    tool = llmfault.tool(function, name="find")
    assert inspect.signature(tool) == inspect.signature(function)
    is_async = inspect.iscoroutinefunction(function) or isinstance(function, AsyncIndex)
    assert inspect.iscoroutinefunction(tool) == is_async
    assert inspect.isgeneratorfunction(tool) == inspect.isgeneratorfunction(function)
    assert inspect.isasyncgenfunction(tool) == inspect.isasyncgenfunction(function)


@every_kind
def test_nothing_is_wrapped_twice(llmfault, function):
    tool = llmfault.tool(function, name="find")
    assert llmfault.tool(tool, "tool_error") is tool
    assert isinstance(llmfault.run(tool, "cats").error, ConnectionError)
    assert len(llmfault.history.tool_calls) == 1
    with pytest.raises(ValueError, match="watched already, as 'find'"):
        llmfault.tool(tool, name="other")


def test_name_and_docstring_are_kept(llmfault):
    tool = llmfault.tool(search)
    assert (tool.__name__, tool.__doc__) == ("search", "Looks things up.")


def test_a_wrapper_is_inert_outside_a_harness():
    with LLMFault(allow_unfired=True) as harness:
        tool = harness.tool(search, faults.tool_error(times=None))
    assert tool("cats") == "3 on cats"
    assert harness.history.tool_calls == []


@pytest.mark.parametrize("function", [search, asearch])
@pytest.mark.parametrize(
    "decorate",
    [tenacity.retry(stop=tenacity.stop_after_attempt(3)), stamina.retry(on=OSError, attempts=3)],
    ids=["tenacity", "stamina"],
)
def test_a_fault_strikes_beneath_decorators(llmfault, decorate, function):
    original = decorate(function)
    tool = llmfault.tool(original, faults.tool_error(times=2))
    assert llmfault.run(tool, "cats").result() == "3 on cats"
    llmfault.run(original, "cats")
    assert [run.outcome for run in llmfault.history.tool_calls] == ["failed", "failed", "ok"]


def test_a_call_that_does_not_fit_raises_as_it_would(llmfault):
    with pytest.raises(TypeError, match=r"search\(\) got an unexpected keyword"):
        llmfault.tool(search)(qurey="cats")


def test_a_cancelled_run(llmfault):
    tool = llmfault.tool(asearch, "tool_hang")
    llmfault.run(lambda: asyncio.wait_for(tool("cats"), 5))
    [run] = llmfault.history.tool_calls
    assert (run.outcome, run.ended) == ("cancelled", 5)


@dataclasses.dataclass(frozen=True)
class Frozen:
    find: object


@pytest.fixture
def app(monkeypatch):
    module = types.ModuleType("app")
    vars(module).update(search=search, Index=Index, index=Index(), frozen=Frozen(search), size=3)
    monkeypatch.setitem(sys.modules, "app", module)
    return module


@pytest.mark.parametrize(
    ("path", "reach"),
    [
        ("app.search", lambda app: app.search),
        ("app:search", lambda app: app.search),
        ("app.Index.search", lambda app: app.Index().search),
        ("app.Index.static", lambda app: app.Index().static),
        ("app.Index.of_class", lambda app: app.Index.of_class),
        ("app.index.search", lambda app: app.index.search),
        ("app.frozen.find", lambda app: app.frozen.find),
    ],
)
def test_a_dotted_path_is_patched_once_and_restored(app, path, reach):
    owners = app, Index, app.index, app.frozen
    before = [dict(vars(owner)) for owner in owners]
    with LLMFault() as harness:
        harness.tool(path)
        harness.tool(path, "tool_error")
        assert isinstance(harness.run(reach(app), "cats").error, ConnectionError)
        assert reach(app)("cats") == "3 on cats"
        assert [run.arguments for run in harness.history.tool_calls] == [{"query": "cats"}] * 2
    assert [dict(vars(owner)) for owner in owners] == before


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        ("search", "target='tool/search'"),
        ("no_such_module.search", "No module named 'no_such_module'"),
        ("app.serach", "Did you mean 'search'"),
        ("app.size", "A tool is a function.*got 3"),
        ("builtins.str.upper", "Cannot patch the tool 'upper'.*immutable"),
        (json, "A tool is a function"),
        (Index, "A tool is a function"),
        (lambda: None, "has no name"),
        (Index(), "has no name"),
    ],
)
def test_what_cannot_be_patched_is_named(llmfault, app, tool, message):
    with pytest.raises((TypeError, ValueError), match=message):
        llmfault.tool(tool)


def test_an_exception_that_cannot_be_built_is_named(llmfault):
    tool = llmfault.tool(search, faults.tool_error(json.JSONDecodeError))
    with pytest.raises(AssertionError, match="Give it an instance"):
        llmfault.run(tool, "cats")


def test_a_fault_of_requests_is_refused(llmfault):
    tool = llmfault.tool(search, "rate_limit")
    with pytest.raises(AssertionError, match="a fault of requests, not of tools"):
        llmfault.run(tool, "cats")
    llmfault.heal()


@pytest.mark.parametrize(
    ("reply", "advice"),
    [("Hello", "Make it ask"), (ToolCall("get", {"key": "a"}), "a reference taken earlier")],
)
def test_a_tool_fault_that_never_fires_says_why(reply, advice):
    def test():
        with LLMFault() as harness:
            harness.reply(reply, "Done.")
            harness.tool("tests.specs.agents.loops.get", "tool_error")
            harness.run(loop({"get": get}), "hi")

    with pytest.raises(NotExercised, match=f"(?s)on 'tool/get' never fired.*{advice}"):
        test()
