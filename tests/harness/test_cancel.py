"""A caller that goes away: what the application meets, and what is held against it."""

import asyncio
import gc
import time
from contextlib import suppress

import anyio
import fastapi
import openai
import pytest
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

from pytest_llmfault import LLMFault, NotExercised, SpecViolation, ToolCall, faults, specs
from tests.sdks import achat, achat_stream, chat, httpx, user
from tests.specs.edges.support import UNSEEN, cases, verdict

ERROR, WARNING = [("cancel-ignored", "error")], [("cancel-ignored", "warning")]
WAITS = {
    "a request": [faults.latency(10)],
    "a hang": [faults.hang()],
    "a stream": [faults.stream_stall(after=1)],
    "a backoff": [faults.rate_limit(retry_after=10)],
}


def findings(llmfault):
    try:
        found = llmfault.check()
    except SpecViolation as violation:
        found = violation.findings
    return [(finding.rule, finding.level) for finding in found]


async def joined(prompt):
    return "".join([text async for text in achat_stream(prompt)])


def careless_stream(prompt):
    client = httpx.Client(base_url="https://api.openai.com")
    body = {"model": "gpt-4o", "messages": user(prompt), "stream": True}
    request = client.build_request("POST", "/v1/chat/completions", json=body)
    lines = careless_stream.lines = client.send(request, stream=True).iter_lines()
    while line := next(lines, None):
        yield line


def careful_stream(prompt):
    create = openai.OpenAI().chat.completions.create
    with create(model="gpt-4o", messages=user(prompt), stream=True) as stream:
        yield from stream


async def careful_astream(prompt):
    create = openai.AsyncOpenAI().chat.completions.create
    async with await create(model="gpt-4o", messages=user(prompt), stream=True) as stream:
        async for chunk in stream:
            yield chunk


@pytest.mark.parametrize("ask", [joined, achat_stream])
@pytest.mark.parametrize("script", WAITS.values(), ids=WAITS)
def test_an_async_call_is_cancelled_in_each_kind_of_wait(llmfault, ask, script):
    llmfault.clock.advance(5)
    llmfault.inject(*script)
    llmfault.cancel(after=2)
    call = llmfault.run(ask, "Hi")
    assert isinstance(call.error, asyncio.CancelledError)
    assert (call.cancelled_at, call.duration, len(call.attempts)) == (7, 2, 1)
    after = llmfault.run(ask, "Hello")
    assert (after.cancelled_at, after.error) == (None, None)
    assert "the caller of call 1 left (cancelled)" in llmfault.history.timeline()
    assert findings(llmfault) == []


def test_arun_leaves_the_tests_own_task_alone(llmfault):
    async def test():
        llmfault.inject(faults.hang())
        llmfault.cancel(1)
        call = await llmfault.arun(achat, "Hi")
        await asyncio.sleep(1)
        return call.cancelled_at, asyncio.current_task().cancelling()

    assert asyncio.run(test()) == (1, 0)


def test_each_cancel_takes_one_call(llmfault):
    llmfault.simulate(latency=10)
    llmfault.cancel(1)
    llmfault.cancel(2)
    llmfault.load(achat, clients=3)
    assert [call.cancelled_at for call in llmfault.history.calls] == [1, 2, None]


def test_a_generator_is_closed_at_its_next_item(llmfault):
    def count():
        try:
            for number in range(9):
                yield number
                time.sleep(1)
        finally:
            closed.append(llmfault.clock.now)

    closed = []
    llmfault.cancel(2.5)
    call = llmfault.run(count)
    assert (call.value, call.cancelled_at, closed) == ([0, 1, 2], 3, [3])


def test_an_async_generator_may_take_its_time_to_close(llmfault):
    async def count():
        try:
            yield 1
            yield 2
        finally:
            await asyncio.sleep(3)

    llmfault.cancel(0)
    call = llmfault.run(count)
    assert (call.value, call.cancelled_at, call.duration) == ([1], 0, 3)


@pytest.mark.parametrize("script", [[], [faults.stream_stall(after=2)]], ids=["healthy", "stalled"])
@cases(
    ("ask", "expected"),
    {
        "sync, left open": (careless_stream, [("stream-leaked", "warning")]),
        "async, left open": (achat_stream, [("stream-leaked", "warning")]),
        "sync, closed": (careful_stream, []),
        "async, closed": (careful_astream, []),
    },
)
def test_a_stream_must_be_closed_with_its_generator(llmfault, no_gc, ask, script, expected):
    llmfault.inject(*script)
    llmfault.cancel(0)
    assert len(llmfault.run(ask, "Hi").value) == 1
    assert findings(llmfault) == expected


@pytest.fixture
def no_gc():
    """The collector would close a stream that was left open."""
    gc.disable()
    yield
    gc.enable()


async def falls_back_on_anything(prompt):
    try:
        return await achat(prompt)
    except BaseException:
        return await achat(prompt, model="gpt-4o-mini")


async def apologises(prompt):
    with suppress(BaseException):
        return await achat(prompt)
    return "Sorry."


async def shields(prompt):
    return await asyncio.shield(achat(prompt))


async def cancels_its_task(prompt):
    task = asyncio.create_task(achat(prompt))
    try:
        await asyncio.wait([task])
    finally:
        task.cancel()


async def in_a_group(prompt):
    async def soon():
        await asyncio.sleep(2)
        await achat(f"Also {prompt}")

    async with asyncio.TaskGroup() as group:
        group.create_task(achat(prompt))
        group.create_task(soon())


async def on_a_thread(prompt):
    return await asyncio.to_thread(chat, prompt)


async def twice_on_a_thread(prompt):
    return await asyncio.to_thread(lambda: chat(chat(prompt)))


async def trips_while_cleaning_up(prompt):
    try:
        reply = await achat(prompt)
    finally:
        print(reply)


def restarts_when_closed(prompt):
    try:
        yield from careful_stream(prompt)
    except BaseException:
        yield chat(prompt)


@cases(
    ("ask", "expected"),
    {
        ask.__name__: (ask, expected)
        for ask, expected in [
            (falls_back_on_anything, ERROR),
            (restarts_when_closed, ERROR),
            (shields, WARNING),
            (twice_on_a_thread, WARNING),
            (trips_while_cleaning_up, [("unexpected-error", "error")]),
            (apologises, []),
            (cancels_its_task, []),
            (in_a_group, []),
            (on_a_thread, []),
        ]
    },
)
def test_what_is_held_against_a_cancelled_call(llmfault, ask, expected):
    llmfault.inject(faults.latency(10))
    llmfault.cancel(2)
    llmfault.run(ask, "Hi")
    if "thread" in ask.__name__:
        llmfault.clock.advance(60)
    assert findings(llmfault) == expected


def test_a_worker_that_takes_a_job_just_as_the_caller_leaves(llmfault):
    jobs = asyncio.Queue()

    async def work():
        await achat(await jobs.get())
        await jobs.get()

    async def ask(prompt):
        try:
            await asyncio.sleep(10)
        finally:
            jobs.put_nowait(prompt)
            for _ in range(50):  # The cancellation takes some turns of the loop to come out.
                await asyncio.sleep(0)

    async def main():
        worker = asyncio.create_task(work())
        llmfault.cancel(2)
        call = await llmfault.arun(ask, "Hi")
        await asyncio.sleep(1)
        worker.cancel()
        return call

    client = openai.AsyncOpenAI(timeout=30)
    client._platform = "Linux"  # The SDK would look it up on a thread, in real time.

    async def achat(prompt):
        await client.chat.completions.create(model="gpt-4o", messages=user(prompt))

    call = asyncio.run(main())
    assert call.attempts[0].start_order < call.end_order
    assert findings(llmfault) == WARNING


def test_a_stream_that_another_task_reads_on(llmfault):
    async def ask(prompt):
        create = openai.AsyncOpenAI(timeout=30).chat.completions.create
        stream = await create(model="gpt-4o", messages=user(prompt), stream=True)
        while await asyncio.shield(anext(stream, None)):
            pass

    llmfault.inject(faults.stream_stall())
    llmfault.cancel(2)
    llmfault.run(ask, "Hi")
    assert findings(llmfault) == WARNING


@cases(("reraises", "expected"), {"to undo": (True, WARNING), "to go on": (False, ERROR)})
@pytest.mark.parametrize("kind", ["tool", "service"])
def test_other_work_that_starts_after_the_cancellation(llmfault, kind, reraises, expected):
    llmfault.service("stock", "https://stock.test", reply={})
    release = {
        "tool": llmfault.tool(lambda: None, name="release"),
        "service": lambda: httpx.post("https://stock.test/release"),
    }[kind]

    async def ask():
        try:
            await achat()
        except asyncio.CancelledError:
            release()
            if reraises:
                raise

    llmfault.inject(faults.hang())
    llmfault.cancel(2)
    llmfault.run(ask)
    assert findings(llmfault) == expected


@pytest.mark.parametrize("ask", [joined, apologises])
@pytest.mark.parametrize("script", WAITS.values(), ids=WAITS)
def test_no_spec_holds_the_caller_against_the_application(llmfault, ask, script):
    if ask is apologises and script is WAITS["a stream"]:
        script = [faults.trickle(60)]
    for number in range(3):
        llmfault.inject(*script)
        llmfault.cancel(2)
        llmfault.run(ask, f"Question {number}")
    llmfault.run(ask, "Hello")
    for spec in (
        specs.Retry(3),
        specs.Fallback("openai", "anthropic"),
        specs.Degradation("full", "static"),
        specs.Logged(),
    ):
        assert verdict(llmfault, spec) in (UNSEEN, [], set()), spec


@pytest.mark.parametrize("spec", [specs.Timeouts(read=5), specs.Timeouts(total=5)], ids=repr)
def test_a_cancellation_is_no_proof_of_a_timeout(llmfault, spec):
    llmfault.inject(faults.hang())
    llmfault.cancel(2)
    llmfault.run(achat, "Hi")
    assert verdict(llmfault, spec) == UNSEEN


def test_a_cancelled_tool_is_owed_nothing_and_proves_nothing(llmfault):
    async def search():
        return "Found."

    async def ask(prompt):
        await achat(prompt)
        await watched()

    watched = llmfault.tool(search, faults.tool_hang())
    llmfault.reply(ToolCall("search", {}))
    llmfault.cancel(2)
    assert llmfault.run(ask, "Hi").duration == 2
    assert verdict(llmfault, specs.Tools(max_attempts=3, timeout=5)) == UNSEEN


@cases(
    ("ask", "reason"),
    {
        "a sync call": (lambda: time.sleep(5), "A plain sync call runs to its end"),
        "a short call": (lambda: asyncio.sleep(1), "Call 1 ended sooner, after 1 s"),
        "no call": (None, "No call followed it"),
    },
)
def test_a_cancel_that_cannot_strike(ask, reason):
    def play(heals=False, **options):
        with LLMFault(**options) as llmfault:
            llmfault.cancel(2)
            if ask:
                assert llmfault.run(ask).cancelled_at is None
            if heals:
                llmfault.heal()

    with pytest.raises(NotExercised, match=rf"(?s)cancel\(after=2\) never struck.*{reason}"):
        play()
    play(allow_unfired=True)
    play(heals=True)


@pytest.mark.parametrize("after", [-1, float("nan"), "1", None])
def test_after_must_be_seconds(llmfault, after):
    with pytest.raises((TypeError, ValueError), match="after"):
        llmfault.cancel(after)


app = fastapi.FastAPI()


@app.post("/plain")
async def plain(request: fastapi.Request):
    text = await achat((await request.json())["text"])
    app.state.gone = await request.is_disconnected()
    return {"text": await achat(text)}


@app.post("/stream")
async def stream():
    return StreamingResponse(achat_stream("Hi"))


@app.post("/sync-stream")
def sync_stream():
    def retried():
        with suppress(openai.APIError):
            yield chat("Hi", timeout=5, max_retries=0)
        yield chat("Hi")

    return StreamingResponse(retried())


@app.post("/stubborn")
async def stubborn():
    async def events():
        try:
            yield await achat("Hi")
        except BaseException:
            with anyio.CancelScope(shield=True):
                text = await achat("Hi", model="gpt-4o-mini")
            yield text

    return StreamingResponse(events())


def by_test_client(path):
    return TestClient(app).post(path, json={"text": "Hi"}).json()["text"]


def by_streaming_test_client(path):
    with TestClient(app) as client, client.stream("POST", path, json={"text": "Hi"}) as response:
        yield from response.iter_text()


async def by_transport(path):
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")
    return (await client.post(path, json={"text": "Hi"})).json()["text"]


def by_transport_in_its_own_loop(path):
    return asyncio.run(by_transport(path))


@pytest.mark.parametrize(
    "ask", [by_test_client, by_streaming_test_client, by_transport, by_transport_in_its_own_loop]
)
class TestAnAsgiApplication:
    def leave(self, llmfault, ask, path, fault):
        llmfault.inject(fault)
        llmfault.cancel(2)
        call = llmfault.run(ask, path)
        assert isinstance(call.error, asyncio.CancelledError)
        assert call.cancelled_at == 2
        assert "left (disconnected)" in llmfault.history.timeline()
        return call.duration, [attempt.outcome for attempt in call.attempts]

    def test_may_run_on_in_a_plain_handler(self, llmfault, ask):
        app.state.gone = None
        assert self.leave(llmfault, ask, "/plain", faults.latency(10)) == (10, ["ok", "ok"])
        assert app.state.gone is True
        assert findings(llmfault) == []

    def test_has_its_stream_cancelled(self, llmfault, ask):
        assert self.leave(llmfault, ask, "/stream", faults.stream_stall()) == (2, ["cancelled"])
        assert findings(llmfault) == []

    def test_is_not_blamed_for_a_thread(self, llmfault, ask):
        assert self.leave(llmfault, ask, "/sync-stream", faults.hang()) == (5, ["failed", "ok"])
        assert findings(llmfault) == []

    def test_must_not_fall_back_on_the_cancellation(self, llmfault, ask):
        self.leave(llmfault, ask, "/stubborn", faults.hang())
        assert findings(llmfault) == ERROR

    def test_is_served_as_usual_if_it_answers_in_time(self, llmfault, ask):
        llmfault.cancel(2)
        call = llmfault.run(ask, "/plain")
        assert "Simulated reply" in str(call.result())
        assert (call.cancelled_at, app.state.gone) == (None, False)
        llmfault.heal()
