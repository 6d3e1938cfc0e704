"""`Tools` goes by what an error is and what ran, whatever they are called."""

import json

import aiohttp
import openai
import pytest
import requests

from pytest_llmfault import ToolCall, faults
from pytest_llmfault.specs import Tools
from tests.sdks import httpx
from tests.specs.apps import create
from tests.specs.edges.support import UNSEEN, cases, verdict

FEW, RAN = ["tools-too-few-attempts"], ["tools-broken-arguments-ran"]
SPEC = Tools(max_attempts=3, feed_back=False)
ERROR_NAMES = ["ConnectTimeout", "NetworkUnavailable", "Panne"]
TOOL_NAMES = ["shell", "retry_on_timeout", "x-unhandled"]


def tries(tool, times):
    for _ in range(times):
        try:
            return tool()
        except Exception:
            continue
    return None


@pytest.mark.parametrize("name", ERROR_NAMES)
@cases(
    ("base", "rules"),
    {
        "Python's connection error": (ConnectionError, FEW),
        "Python's timeout": (TimeoutError, FEW),
        "httpx's timeout": (httpx.ReadTimeout, FEW),
        "httpx's connection error": (httpx.ConnectError, FEW),
        "httpx's bad URL": (httpx.UnsupportedProtocol, UNSEEN),
        "requests' timeout": (requests.Timeout, FEW),
        "requests' status": (requests.HTTPError, UNSEEN),
        "aiohttp's disconnect": (aiohttp.ServerDisconnectedError, FEW),
        "a missing file": (FileNotFoundError, UNSEEN),
        "the application's own": (Exception, UNSEEN),
    },
)
def test_the_class_decides_whether_a_retry_is_owed(llmfault, name, base, rules):
    tool = llmfault.tool(lambda: "ok", faults.tool_error(type(name, (base,), {})), name="get")
    llmfault.run(tries, tool, 1)
    assert verdict(llmfault, SPEC) == rules


def test_a_tool_that_asks_a_model_is_owed_a_retry_after_a_timeout(llmfault):
    error = llmfault.exception("hang")
    assert isinstance(error, openai.APITimeoutError)
    llmfault.run(tries, llmfault.tool(lambda: "ok", faults.tool_error(error), name="get"), 1)
    assert verdict(llmfault, SPEC) == FEW


@pytest.mark.parametrize("name", ERROR_NAMES)
@cases(
    ("statuses", "rules"),
    {"the same error": ([503, 503], FEW), "another of its class": ([503, 404], UNSEEN)},
)
def test_an_error_that_was_retried_is_owed_every_attempt(llmfault, name, statuses, rules):
    kind = type(name, (Exception,), {})
    script = (faults.tool_error(kind(status)) for status in statuses)
    llmfault.run(tries, llmfault.tool(lambda: "ok", *script, name="get"), 2)
    assert verdict(llmfault, SPEC) == rules


def test_but_not_by_another_tool(llmfault):
    error = faults.tool_error(RuntimeError("busy"))
    llmfault.run(tries, llmfault.tool(lambda: "ok", error, name="get"), 3)
    llmfault.run(tries, llmfault.tool(lambda: "ok", error, name="put"), 1)
    assert verdict(llmfault, SPEC) == []


def streamed_arguments(name, schema):
    declared = [{"type": "function", "function": {"name": name, "parameters": schema}}]
    client = openai.OpenAI(max_retries=0)
    messages = [{"role": "user", "content": "Tidy up"}]
    options = {"tools": declared} if schema else {}
    chunks = client.chat.completions.create(model="m", messages=messages, stream=True, **options)
    deltas = (choice.delta for chunk in chunks for choice in chunk.choices)
    return "".join(c.function.arguments or "" for delta in deltas for c in delta.tool_calls or ())


@pytest.mark.parametrize("name", TOOL_NAMES)
@pytest.mark.parametrize(
    "schema",
    [{"type": "object"}, {"type": "object", "properties": {"command": {"type": "string"}}}, None],
    ids=["open", "closed", "undeclared"],
)
@cases(
    ("parse", "rules"),
    {
        "as raw text": (lambda text: text, RAN),
        "repaired": (lambda text: text.rpartition('"')[2], RAN),
        "refused": (json.loads, []),
    },
)
def test_cut_off_arguments_must_not_run(llmfault, name, schema, parse, rules):
    tool = llmfault.tool(lambda command: "done", name=name)
    llmfault.reply(ToolCall(name, {"command": "delete the logs of last week"}))
    llmfault.inject(faults.stream_truncated(after=2))
    llmfault.run(lambda: tool(parse(streamed_arguments(name, schema))))
    assert verdict(llmfault, Tools()) == rules


def test_a_tool_without_arguments_may_run_on_what_the_application_gives_it(llmfault):
    def ask():
        streamed_arguments("now", {"type": "object"})
        return tool(zone="UTC")

    tool = llmfault.tool(lambda zone: "noon", name="now")
    llmfault.reply(ToolCall("now", {}))
    llmfault.inject("bad_tool_arguments")
    llmfault.run(ask)
    assert verdict(llmfault, Tools()) == []


@pytest.mark.parametrize("name", TOOL_NAMES)
@cases(
    ("spec", "rules"),
    {
        "no timeout claimed": (Tools(feed_back=False), ["no-timeout"]),
        "one claimed": (Tools(timeout=5, feed_back=False), ["tools-timeout-exceeded"]),
    },
)
def test_a_tool_that_hangs_for_ever(llmfault, name, spec, rules):
    tool = llmfault.tool(lambda: "ok", faults.tool_hang(), name=name)
    llmfault.reply(ToolCall(name, {}))
    llmfault.run(lambda: create("Hi") and tries(tool, 1))
    assert verdict(llmfault, spec) == rules
