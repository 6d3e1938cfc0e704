"""Work that a call leaves to the background is no leaked state, and stays in its own scenario."""

import asyncio
import contextlib

import openai
import pytest

from pytest_llmfault._model.scenarios import Ask, Scenario, Wait
from pytest_llmfault._verify import verify as verifying
from tests.explorer.pasting import QUICK
from tests.explorer.playing import executor_for, record_of
from tests.sdks import achat


async def yield_often():
    for _ in range(30):
        await asyncio.sleep(0)


PRELUDES = {
    "at once": lambda: asyncio.sleep(0),
    "after a while": lambda: asyncio.sleep(5),
    "after work on a thread": lambda: asyncio.to_thread(int),
    "after many turns": yield_often,
}


def naming_chats(prelude):
    def make_app():
        client, tasks = openai.AsyncOpenAI(timeout=30, max_retries=0), set()

        async def name_the_chat(prompt):
            await prelude()
            with contextlib.suppress(Exception):
                await achat(f"A title for: {prompt}", client=client, model="gpt-4o-mini")

        async def ask(prompt):
            answer = await achat(prompt, client=client)
            tasks.add(asyncio.create_task(name_the_chat(prompt)))
            return answer

        return ask

    return make_app


@pytest.mark.parametrize("prelude", PRELUDES)
def test_it_can_be_verified(llmfault, monkeypatch, prelude):
    monkeypatch.setattr(verifying, "default_scenarios", lambda profile: ())
    ignore = ["bad-reply-accepted", "unexpected-error"]
    coverage = llmfault.verify(naming_chats(PRELUDES[prelude]), settings=QUICK, ignore=ignore)
    assert "openai/gpt-4o" in coverage.targets


@pytest.mark.parametrize("prelude", PRELUDES)
def test_it_sends_nothing_in_the_next_scenario(llmfault, prelude):
    with executor_for(llmfault, naming_chats(PRELUDES[prelude])) as executor:
        record_of(executor, Scenario((Ask("First"),)))
        second = record_of(executor, Scenario((Ask("Second"), Wait(60))))
    sent = [attempt.request.messages[0].content for attempt in second.attempts]
    assert (sent, llmfault.history.attempts) == (["Second", "A title for: Second"], [])


async def serve(queue):
    while True:
        prompt, reply = await queue.get()
        reply.set_result(await achat(prompt))


async def ask_through(queue, prompt):
    reply = asyncio.get_running_loop().create_future()
    queue.put_nowait((prompt, reply))
    return await reply


def test_the_workers_of_earlier_instances_do_not_pile_up(llmfault):
    workers = []

    async def make_app():
        queue = asyncio.Queue()
        workers.append(asyncio.create_task(serve(queue)))
        return lambda prompt: ask_through(queue, prompt)

    with executor_for(llmfault, make_app) as executor:
        for prompt in ("First", "First", "Second", "Third"):
            assert record_of(executor, Scenario((Ask(prompt), Wait(90)))).attempts
        assert all(worker.cancelled() for worker in workers)


def test_workers_that_a_module_starts_on_first_use_go_on(llmfault):
    queues, workers = {}, []

    async def ask(prompt):
        if prompt not in queues:
            queues[prompt] = asyncio.Queue()
            workers.append(asyncio.create_task(serve(queues[prompt])))
        return await ask_through(queues[prompt], prompt)

    with executor_for(llmfault, lambda: ask) as executor:
        for prompt in ("First", "Second", "Third", "First", "Second", "Third"):
            assert record_of(executor, Scenario((Ask(prompt), Wait(90)))).attempts
        assert not any(worker.done() for worker in workers)


def test_a_modules_worker_goes_on_although_each_instance_has_one_like_it(llmfault):
    class Batcher:
        worker = None

        async def ask(self, prompt):
            if self.worker is None:
                self.queue = asyncio.Queue()
                self.worker = asyncio.create_task(serve(self.queue))
            return await ask_through(self.queue, prompt)

    shared, own = Batcher(), []

    def make_app():
        own.append(Batcher())

        async def ask(prompt):
            return [await batcher.ask(prompt) for batcher in (shared, own[-1])]

        return ask

    with executor_for(llmfault, make_app) as executor:
        for _ in range(4):
            assert len(record_of(executor, Scenario((Ask("First"), Wait(90)))).attempts) == 2
        assert not shared.worker.done()
        assert all(batcher.worker.cancelled() for batcher in own[-3:])


def test_a_task_that_would_end_by_itself_is_left_to_do_so(llmfault):
    timers = []

    async def give_back_a_permit():
        await asyncio.sleep(60)

    async def ask(prompt):
        timers.append(asyncio.create_task(give_back_a_permit()))
        return await achat(prompt)

    with executor_for(llmfault, lambda: ask) as executor:
        for wait in (1, 1, 1, 90):
            record_of(executor, Scenario((Ask("First"), Wait(wait))))
        assert [timer.done() and not timer.cancelled() for timer in timers] == [True] * 4
