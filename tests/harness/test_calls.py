"""`run`, `arun`, `reply`, `exception` and the history."""

import asyncio
import os
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pybreaker
import pytest

from pytest_llmfault import LLMFault, NotExercised, ToolCall, faults
from tests.sdks import achat, achat_stream, chat, chat_stream, claude, user

sync_and_async = pytest.mark.parametrize("ask", [chat, achat])


@sync_and_async
def test_retry_after_takes_simulated_time(llmfault, ask):
    llmfault.inject(faults.rate_limit(retry_after=30, times=2))
    call = llmfault.run(ask)
    assert call.result()
    assert (llmfault.history.waits, call.duration, llmfault.clock.now) == ([30, 30], 60, 60)


@sync_and_async
@pytest.mark.parametrize("fault", ["hang", "connect_timeout", faults.latency(31)])
def test_a_wait_ends_at_the_requests_own_timeout(llmfault, ask, fault):
    llmfault.inject(fault)
    call = llmfault.run(ask, timeout=30, max_retries=0)
    assert isinstance(call.error, openai.APITimeoutError)
    assert call.duration == 30


@sync_and_async
def test_a_breaker_cycle_takes_simulated_time(llmfault, ask):
    breaker = pybreaker.CircuitBreaker(fail_max=1, reset_timeout=60)

    def guarded():
        return breaker.call(lambda: llmfault.run(ask, max_retries=0).result())

    llmfault.inject("unavailable")
    for pause in (59.9, 0.1):
        with pytest.raises(pybreaker.CircuitBreakerError):
            guarded()
        llmfault.clock.advance(pause)
    assert guarded()
    assert [attempt.started for attempt in llmfault.history.attempts] == [0, 60]


def test_a_wait_that_nothing_ends_is_ended_and_found(llmfault):
    llmfault.inject("hang")
    assert isinstance(llmfault.run(chat, timeout=None, max_retries=0).error, openai.APIError)
    with pytest.raises(AssertionError, match="no-timeout"):
        llmfault.check()


def test_a_cancelled_attempt_is_neither_success_nor_failure(llmfault):
    llmfault.inject("hang")
    call = llmfault.run(lambda: asyncio.wait_for(achat(), 7))
    assert isinstance(call.error, TimeoutError)
    assert [(a.outcome, a.ended) for a in call.attempts] == [("cancelled", 7)]


@pytest.mark.parametrize("stream", [chat_stream, achat_stream])
def test_an_iterator_is_drained(llmfault, stream):
    assert len(llmfault.run(stream).result()) > 1
    llmfault.inject(faults.stream_cut(after=2))
    call = llmfault.run(stream)
    assert len(call.value) == 2
    with pytest.raises(type(call.error)):
        call.result()
    assert [a.outcome for a in llmfault.history.attempts] == ["ok", "failed"]


def test_async_calls_share_one_loop(llmfault):
    async def loop():
        return asyncio.get_running_loop()

    assert llmfault.run(loop).result() is llmfault.run(loop).result()


def test_ctrl_c_is_not_captured(llmfault):
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llmfault.run(interrupted)


@pytest.mark.asyncio
async def test_run_on_a_running_loop_points_to_arun(llmfault):
    with pytest.raises(AssertionError, match="arun"):
        llmfault.run(achat)


@pytest.mark.asyncio
async def test_overlapping_calls_with_one_prompt_keep_their_own_attempts(llmfault):
    llmfault.inject(faults.rate_limit(retry_after=5))
    first, second = await asyncio.gather(llmfault.arun(achat), llmfault.arun(achat))
    assert sorted(len(call.attempts) for call in (first, second)) == [1, 2]
    assert llmfault.history.waits == [5]


@pytest.mark.asyncio
async def test_cancelling_arun_cancels_it(llmfault):
    llmfault.inject("hang")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(llmfault.arun(achat), 3)


@pytest.mark.asyncio
async def test_sync_code_that_the_test_runs_on_its_loop_is_not_blamed(llmfault):
    llmfault.inject(faults.server_error())
    llmfault.run(chat)
    assert llmfault.check() == []

    async def blocking():
        return chat()

    llmfault.inject(faults.server_error())
    await llmfault.arun(blocking)
    with pytest.raises(AssertionError, match="loop-blocked"):
        llmfault.check()


def test_requests_of_a_long_lived_worker_belong_to_the_call_that_it_serves(llmfault):
    jobs, answers = queue.Queue(), queue.Queue()

    def work():
        while prompt := jobs.get():
            answers.put(chat(prompt))

    worker = threading.Thread(target=work)

    def ask(prompt):
        if not worker.is_alive():
            worker.start()
        jobs.put(prompt)
        return answers.get()

    calls = [llmfault.run(ask, prompt) for prompt in ("one", "two", "one")]
    jobs.put(None)
    assert [[a.number for a in call.attempts] for call in calls] == [[1], [2], [3]]


def test_a_stragglers_retry_stays_with_its_own_call(llmfault):
    llmfault.inject(faults.rate_limit(retry_after=5))
    with ThreadPoolExecutor() as pool:
        llmfault.run(lambda prompt: (pool.submit(chat, prompt), time.sleep(1)), "one")
        llmfault.run(lambda prompt: (time.sleep(10), chat(prompt)), "two")
    assert [len(call.attempts) for call in llmfault.history.calls] == [2, 1]


def test_replies_come_in_order_and_the_last_repeats(llmfault):
    llmfault.reply("first", {"n": 2}, lambda request: request.messages[-1]["content"].upper())
    assert [chat(), claude(), chat("a"), claude("b")] == ["first", '{"n": 2}', "A", "B"]


def test_the_most_specific_reply_wins(llmfault):
    llmfault.reply("claude", target="anthropic")
    llmfault.reply("anyone")
    assert [chat(), claude()] == ["anyone", "claude"]


def test_a_fault_uses_up_no_reply(llmfault):
    llmfault.reply("one two three", "later")
    llmfault.inject("server_error", "stream_cut")
    assert llmfault.run(chat_stream).error
    assert "".join(chat_stream()) == "one two three"


def test_tool_calls_as_replies(llmfault):
    llmfault.reply([ToolCall("weather", {"city": "Oslo"}), ToolCall("time", {})])
    reply = openai.OpenAI().chat.completions.create(model="gpt-4o", messages=user("Hi"))
    calls = reply.choices[0].message.tool_calls
    assert [call.function.name for call in calls] == ["weather", "time"]
    assert len({call.id for call in calls}) == 2


def test_an_error_in_a_reply_function_is_not_swallowed():
    harness = LLMFault()
    harness.reply(lambda request: 1 / 0)
    with pytest.raises(ZeroDivisionError), harness:  # noqa: PT012
        with pytest.raises(anthropic.APIConnectionError):
            claude()
        assert harness.history.attempts


def test_exception_is_the_sdks_own(llmfault):
    error = llmfault.exception(faults.rate_limit(retry_after=9))
    assert isinstance(error, openai.RateLimitError)
    assert error.response.headers["retry-after"] == "9"
    assert llmfault.exception("overloaded", provider="anthropic").status_code == 529
    assert isinstance(llmfault.exception("hang"), openai.APITimeoutError)
    assert type(llmfault.exception("stream_error", stream=True)) is openai.APIError
    assert (llmfault.history.attempts, llmfault.clock.now) == ([], 0)


@pytest.mark.parametrize("fault", ["refusal", "ok", "crash", "unknown_tool"])
def test_exception_refuses_a_fault_that_raises_nothing(fault):
    with pytest.raises(ValueError, match=fault):
        LLMFault().exception(fault)


def test_check_does_not_pass_an_empty_history(llmfault):
    with pytest.raises(NotExercised, match="No request to a provider was seen"):
        llmfault.check()


def test_a_seed_replays_the_jitter_and_leaves_random_as_it_was():
    def waits(seed):
        with LLMFault(seed=seed) as harness:
            harness.inject(faults.server_error(times=2))
            chat()
        return harness.history.waits

    before = random.getstate()
    assert waits(1) == waits(1) != waits(2)
    assert random.getstate() == before


def test_missing_keys_are_filled_only_while_active(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "mine")
    with LLMFault():
        assert chat()
        assert os.environ["ANTHROPIC_API_KEY"] == "mine"
    assert "OPENAI_API_KEY" not in os.environ


def test_a_call_that_was_never_awaited_fails():
    with pytest.raises(NotExercised, match=r"arun\(...\) was never awaited"), LLMFault() as harness:
        harness.arun(achat)


def test_the_returned_call_is_the_one_in_the_history(llmfault):
    assert [llmfault.run(chat)] == llmfault.history.calls


def test_keys_of_no_known_shape_are_masked(llmfault, monkeypatch):
    monkeypatch.setenv("MISTRAL_API_KEY", "dummy0123456789")
    llmfault.run(chat, "Use dummy0123456789 please")
    assert "Use *** please" in llmfault.history.timeline()


def test_a_trickle_lasts_to_its_end(llmfault):
    llmfault.inject(faults.trickle(90))
    call = llmfault.run(chat, max_retries=0, timeout=5)
    assert call.attempts[0].ended == call.ended == 90


@pytest.mark.asyncio
async def test_a_worker_that_one_call_started_serves_another_that_overlaps(llmfault):
    jobs, workers = asyncio.Queue(), []

    async def work():
        while True:
            prompt, answer = await jobs.get()
            answer.set_result(await achat(prompt))

    async def ask(prompt):
        workers[:] = workers or [asyncio.create_task(work()) for _ in range(2)]
        answer = asyncio.get_running_loop().create_future()
        jobs.put_nowait((prompt, answer))
        return await answer

    llmfault.simulate(latency=1)
    calls = await asyncio.gather(llmfault.arun(ask, "one"), llmfault.arun(ask, "two"))
    for worker in workers:
        worker.cancel()
    asked = [[a.request.messages[0].content for a in call.attempts] for call in calls]
    assert asked == [["one"], ["two"]]
