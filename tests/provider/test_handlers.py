"""The history says which handlers took each exception, and how each of them ended."""

import asyncio
import contextlib
import linecache
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from time import sleep as rest

import openai
import pytest

from pytest_llmfault import faults
from pytest_llmfault._provider import execution

MESSAGES = [{"role": "user", "content": "Hi"}]


def send():
    return openai.OpenAI(max_retries=0).chat.completions.create(model="gpt-4o", messages=MESSAGES)


async def asend():
    async with openai.AsyncOpenAI(max_retries=0) as client:
        return await client.chat.completions.create(model="gpt-4o", messages=MESSAGES)


def runs_of(llmfault):
    return llmfault._simulation.provider.record().handlers


def shown(llmfault):
    """Each run's kind, the comment on its line, and its outcome."""
    lines = [linecache.getline(run.site.file, run.site.line) for run in runs_of(llmfault)]
    marks = [line.partition("# ")[2].strip() for line in lines]
    pairs = zip(runs_of(llmfault), marks, strict=True)
    return [f"{run.kind} {mark}: {run.outcome}" for run, mark in pairs]


def several_clauses():
    try:
        return send()
    except openai.RateLimitError:  # a
        return "later"
    except (  # b
        KeyError,
        openai.InternalServerError,
    ) as error:
        return str(error)
    except Exception:  # c
        return "unknown"


def unmatched_then_bare():
    try:
        try:
            send()
        except (  # a
            KeyError,
            IndexError,
        ):
            return "never"
    except:  # noqa: E722  # b
        pass
    return "carried on"


def cleaning_up():
    try:
        with threading.Lock():
            return send()
    except openai.APIError:  # a
        raise
    finally:
        time.monotonic()  # b
        time.monotonic()


def translating():
    try:
        try:
            return send()
        except openai.APIError as error:  # a
            raise LookupError from error
    except LookupError:  # b
        return None


def failing_within_a_handler():
    try:
        return send()
    except openai.APIError:  # a
        try:
            int("x")
        except ValueError:  # b
            time.monotonic()
    return None


def suppressing():
    with contextlib.suppress(openai.APIError):  # a
        return send()
    return None


def retrying():
    for _ in range(3):
        try:
            return send()
        except openai.APIError:  # a
            rest(1)  # b
    return None


def going_on_to_another_stage():
    try:
        send()
    except openai.APIError:  # a
        time.monotonic()
    return send()


def waiting_for_a_thread():
    with ThreadPoolExecutor() as pool:
        try:
            return pool.submit(send).result()
        except openai.APIError:  # a
            return None


async def waiting_for_a_task():
    try:
        return await asyncio.create_task(asend())
    except openai.APIError:  # a
        await asyncio.sleep(1)  # b
    return None


async def in_a_task_group():
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(asend())
    except* KeyError:  # a
        time.monotonic()
    except* openai.APIError:  # b
        time.monotonic()


def generating():
    try:
        yield send()
    except openai.APIError:  # a
        yield "sorry"
        raise


def in_a_comprehension():
    try:
        return [
            send()  # The comprehension has a handler of its own, which is the compiler's.
            for _ in range(2)
        ]
    except openai.APIError:  # a
        return []


async def reading():
    async def replies():
        yield await asyncio.create_task(asend())

    try:
        async with asyncio.timeout(60):
            async for reply in replies():
                return reply
    except openai.APIError:  # a
        return None
    finally:
        await asyncio.sleep(0)  # b


async def out_of_time():
    try:
        async with asyncio.timeout(1):  # b
            with contextlib.suppress(openai.APIError):  # a
                await asend()
            await asyncio.Event().wait()
    except TimeoutError:  # c
        return


def returning_from_a_loop_in_a_handler():
    with threading.Lock():
        try:
            return send()
        except openai.APIError as error:  # a
            for word in str(error).split():
                if word:
                    return word
    return None


# fmt: off
def on_one_line():
    try: send()  # noqa: E701
    except KeyError: pass  # noqa: E701  # a
    except openai.APIError: pass  # noqa: E701  # b
    return "carried on"
# fmt: on


CASES = {
    several_clauses: ["except a: not matched", "except b: ended"],
    unmatched_then_bare: ["except a: not matched", "except noqa: E722  # b: ended"],
    cleaning_up: ["except a: raised", "finally b: raised"],
    translating: ["except a: raised", "except b: ended"],
    failing_within_a_handler: ["except a: ended", "except b: ended"],
    suppressing: ["with a: ended"],
    retrying: ["except a: asked again", "sleep b: ended"],
    going_on_to_another_stage: ["except a: ended"],
    waiting_for_a_thread: ["except a: ended"],
    waiting_for_a_task: ["except a: ended", "sleep b: ended"],
    generating: ["except a: raised"],
    in_a_comprehension: ["except a: ended"],
    reading: ["except a: ended", "sleep b: ended"],
    out_of_time: ["with a: ended", "with b: raised", "except c: ended"],
    returning_from_a_loop_in_a_handler: ["except a: ended"],
    on_one_line: ["except noqa: E701  # a: not matched", "except noqa: E701  # b: ended"],
}


@pytest.mark.parametrize("ask", CASES, ids=lambda ask: ask.__name__)
def test_each_handler_and_its_outcome(llmfault, ask):
    llmfault.inject(faults.unavailable())
    llmfault.run(ask)
    assert shown(llmfault) == CASES[ask]
    first = runs_of(llmfault)[0]
    assert (first.call, first.attempt, first.error.name) == (1, 1, "InternalServerError")


def test_the_clause_that_took_a_part_of_a_group(llmfault):
    llmfault.inject(faults.unavailable())
    llmfault.run(in_a_task_group)
    assert shown(llmfault)[-2:] == ["except a: not matched", "except b: ended"]


def test_an_exception_of_the_applications_own_has_no_attempt(llmfault):
    llmfault.inject(faults.unavailable())
    llmfault.run(failing_within_a_handler)
    assert [run.attempt for run in runs_of(llmfault)] == [1, None]


def test_overlapping_calls_each_have_their_own(llmfault):
    async def both():
        await asyncio.gather(*(llmfault.arun(waiting_for_a_task) for _ in range(2)))

    llmfault.inject(faults.unavailable(times=2))
    asyncio.run(both())
    history = llmfault.history
    taken = {(run.call, run.attempt) for run in runs_of(llmfault) if run.kind == "except"}
    assert taken == {(attempt.call, attempt.number) for attempt in history.attempts}


def test_a_test_that_calls_the_application_itself(llmfault):
    llmfault.inject(faults.unavailable())
    retrying()
    assert shown(llmfault) == CASES[retrying]


def test_the_runs_are_plain_data(llmfault):
    llmfault.inject(faults.unavailable())
    llmfault.run(translating)
    assert pickle.loads(pickle.dumps(runs_of(llmfault))) == runs_of(llmfault)


def test_nothing_listens_to_a_healthy_call_or_between_calls(llmfault):
    def ask():
        several_clauses()
        return execution._backend

    assert llmfault.run(ask).value is None
    llmfault.inject(faults.unavailable())
    assert llmfault.run(ask).value is not None
    assert execution._backend is None


def test_a_followed_function_lets_go_of_its_locals(llmfault):
    def inner():
        held = threading.Event()
        try:
            send()
        except openai.APIError:
            return weakref.ref(held)

    llmfault.inject(faults.unavailable())
    assert llmfault.run(lambda: inner()() is None).value


def test_a_tools_failure_after_a_healthy_request(llmfault):
    @llmfault.tool
    def look_up():
        return "found"

    def ask():
        send()
        try:
            return look_up()
        except ConnectionError:  # a
            return None

    for _ in range(2):  # By the second call, the SDK's function is known to send requests.
        llmfault.inject(faults.tool_error())
        llmfault.run(ask)
    assert shown(llmfault) == ["except a: ended"] * 2


def test_listening_may_be_asked_for_while_it_begins(monkeypatch):
    """A garbage collection can close a response at any moment, which calls the recorder."""
    listener, made = execution.ExecutionListener(), []
    new_backend = execution._new_backend

    def interrupted():
        made.append(new_backend())
        if len(made) == 1:
            execution.listen(listener)
        return made[0]

    monkeypatch.setattr(execution, "_new_backend", interrupted)
    execution.listen(listener)
    execution.stop_listening(listener)
    assert len(made) == 1
