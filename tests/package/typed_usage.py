"""A user's code, which mypy checks and nothing runs. An ignore that is not needed is an error."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import assert_type

from hypothesis.strategies import SearchStrategy

import pytest_llmfault
from pytest_llmfault import LLMFault, SpecViolation, ToolCall, faults, specs, strategies


def ask(prompt: str) -> str:
    return prompt


async def count(prompt: str) -> int:
    return len(prompt)


def stream(prompt: str) -> Iterator[str]:
    yield prompt


async def astream(prompt: str) -> AsyncIterator[bytes]:
    yield prompt.encode()


def results_keep_their_types(llmfault: LLMFault) -> None:
    assert_type(llmfault.run(ask, "Hi").result(), str)
    assert_type(llmfault.run(count, "Hi").result(), int)
    assert_type(llmfault.run(stream, "Hi").result(), list[str])
    assert_type(llmfault.run(astream, "Hi").result(), list[bytes])
    assert_type(llmfault.run(ask, "Hi").error, BaseException | None)
    watched: Callable[[str], str] = llmfault.tool(ask)
    assert_type(llmfault.load(watched, clients=2).p95, float | None)


def the_history_and_the_findings_are_typed(llmfault: LLMFault, failure: SpecViolation) -> None:
    assert_type(llmfault.history.attempts[0].status, int | None)
    assert_type(llmfault.history.waits, list[float])
    assert_type(llmfault.clock.now, float)
    assert_type(llmfault.check(specs.Retry(3, backoff=specs.Backoff(1)))[0].rule, str)
    assert_type(failure.findings[0].expected, str)
    assert_type(llmfault.verify(lambda: ask, specs.Fallback("a", "b")).scenarios, int)
    assert_type(strategies.plans(), SearchStrategy[strategies.Plan])


async def the_async_methods_are_typed(llmfault: LLMFault) -> None:
    assert_type((await llmfault.averify(lambda: count)).kinds, frozenset[str])
    assert_type((await llmfault.aload(count, clients=2)).calls, int)


def mistakes_are_caught(llmfault: LLMFault) -> None:
    llmfault.inject(faults.rate_limit(retry_after=2, times=None), "hang")
    llmfault.reply("Hello", ToolCall("search", {"query": "x"}))
    faults.rate_limit(retry_after="2")  # type: ignore[arg-type]
    faults.hang(retry_after=2)  # type: ignore[call-arg]
    faults.rate_limited()  # type: ignore[attr-defined]
    specs.Degradation("best")  # type: ignore[arg-type]
    specs.Breaker("openai")  # type: ignore[call-arg]
    llmfault.check(specs.Retry)  # type: ignore[arg-type]
    pytest_llmfault.Harness()  # type: ignore[attr-defined]
