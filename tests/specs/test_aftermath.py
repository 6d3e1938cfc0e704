"""The default rules on what a failure leaves behind: where each fires, and where it must not."""

import asyncio
import contextlib
import threading
import time

import anthropic
import openai
import pytest

from pytest_llmfault import HarnessError, SpecViolation, faults, specs
from tests.specs.apps import ERRORS, async_gpt, claude, create, found, gpt, retrying, sorry, user

SYSTEM = {"role": "system", "content": "You answer questions about orders."}
FIRST, SECOND, THIRD = "Where is my refund?", "Can you ship to Norway?", "Who signs for it?"


def compared(llmfault, make_app, *steps):
    """Plays the prompts as a control, and then again with the faults and the waits among them."""
    with llmfault.control():
        ask = make_app()
        for prompt in (step for step in steps if isinstance(step, str)):
            llmfault.run(ask, prompt)
    ask = make_app()
    for step in steps:
        if isinstance(step, str):
            llmfault.run(ask, step)
        elif isinstance(step, int):
            llmfault.clock.advance(step)
        else:
            llmfault.inject(step)


class Chat:
    def __init__(self):
        self.turns = [SYSTEM]

    def __call__(self, prompt):
        try:
            text = self.reply_to(prompt)
        except ERRORS as error:
            return self.failed(prompt, error)
        self.turns += [*user(prompt), {"role": "assistant", "content": text}]
        return text

    def reply_to(self, prompt):
        return gpt([*self.turns, *user(prompt)])

    def failed(self, prompt, error):
        raise error


class Retries(Chat):
    def reply_to(self, prompt):
        return retrying(super().reply_to)(prompt)


class AddsTheTurnEachTry(Chat):
    def reply_to(self, prompt):
        sent = list(self.turns)
        return retrying(lambda p: sent.extend(user(p)) or gpt(sent))(prompt)


class RepeatsOnPurpose(Retries):
    def reply_to(self, prompt):
        return retrying(gpt)([*self.turns, *user(prompt), *user(prompt)])


class StartsAfresh(Chat):
    def failed(self, prompt, error):
        del self.turns[1:]
        raise error


class DropsItsInstructions(Chat):
    def failed(self, prompt, error):
        del self.turns[0]
        raise error


class FallsBack(Chat):
    def reply_to(self, prompt):
        try:
            return super().reply_to(prompt)
        except ERRORS:
            return gpt(self.kept(prompt), model="gpt-4o-mini")

    def kept(self, prompt):
        return [*self.turns, *user(prompt)]


class FallsBackWithThePromptAlone(FallsBack):
    def kept(self, prompt):
        return [SYSTEM, *user(prompt)]


class AnswersWithTheError(Chat):
    def failed(self, prompt, error):
        return f"Oh dear: {error}"


class MarksTheError(Chat):
    def __call__(self, prompt):
        try:
            return {"text": self.reply_to(prompt), "bien": True}
        except ERRORS as error:
            return {"text": str(error), "bien": False}


class KeepsTheErrorAsAReply(Chat):
    def failed(self, prompt, error):
        self.turns += [*user(prompt), {"role": "assistant", "content": str(error)}]
        raise error


class RemindsOfTheTask:
    """As smolagents does once its steps have run out."""

    def __call__(self, prompt):
        task = f"New task:\n{prompt}"
        try:
            return gpt(user(task))
        except ERRORS:
            return gpt(user(f"{task}\nNow answer the following task:\n{prompt}"))


class Apologizes(Chat):
    def failed(self, prompt, error):
        return sorry(prompt)


DOWN = faults.unavailable()
CONVERSATIONS = [
    (AddsTheTurnEachTry, DOWN, ["turn-duplicated"]),
    (Retries, DOWN, []),
    (RemindsOfTheTask, DOWN, []),
    (RepeatsOnPurpose, DOWN, []),
    (StartsAfresh, DOWN, ["context-lost"]),
    (StartsAfresh, faults.context_overflow(), []),
    (DropsItsInstructions, DOWN, ["context-lost"]),
    (FallsBackWithThePromptAlone, DOWN, ["context-lost"]),
    (FallsBackWithThePromptAlone, faults.context_overflow(), []),
    (FallsBack, DOWN, []),
    (AnswersWithTheError, DOWN, ["error-as-answer"]),
    (KeepsTheErrorAsAReply, DOWN, ["error-as-answer"]),
    (MarksTheError, DOWN, []),
    (Apologizes, DOWN, []),
    (Chat, DOWN, []),
]


@pytest.mark.parametrize(("app", "fault", "rules"), CONVERSATIONS)
def test_a_fault_in_the_second_turn(llmfault, app, fault, rules):
    compared(llmfault, app, FIRST, fault, SECOND, THIRD)
    assert found(llmfault) == rules


def past_the_control(llmfault, app):
    """Repeats a prompt, then plays a fault. Returns the last call that was answered before it."""
    with llmfault.control():
        ask = app()
        for prompt in (FIRST, SECOND):
            llmfault.run(ask, prompt)
    ask = app()
    *_, latest = (llmfault.run(ask, prompt) for prompt in (FIRST, SECOND, FIRST))
    llmfault.inject(DOWN)
    for prompt in (THIRD, "When does it arrive?"):
        llmfault.run(ask, prompt)
    return latest


def test_the_latest_turn_is_owed_though_its_prompt_came_before(llmfault):
    latest = past_the_control(llmfault, StartsAfresh)
    with pytest.raises(SpecViolation, match=f"lacks the turn of call {latest.number}"):
        llmfault.check(strict=True)


def test_a_repeated_prompt_is_no_lost_turn(llmfault):
    past_the_control(llmfault, Chat)
    assert found(llmfault) == []


@pytest.mark.parametrize(
    ("app", "keeps", "rules"),
    [
        (FallsBackWithThePromptAlone, ["history"], ["fallback-dropped-context"]),
        (FallsBack, ["system", "history", "tools"], []),
    ],
)
def test_what_a_fallback_keeps(llmfault, app, keeps, rules):
    compared(llmfault, app, FIRST, DOWN, SECOND)
    spec = specs.Fallback("openai/gpt-4o", "openai/gpt-4o-mini", keeps=keeps)
    assert found(llmfault, spec) == rules


def cooling(seconds):
    def make_app():
        until = 0

        def ask(prompt):
            nonlocal until
            try:
                return gpt(prompt) if time.monotonic() >= until else sorry(prompt)
            except ERRORS:
                until = time.monotonic() + seconds
                return sorry(prompt)

        return ask

    return make_app


@pytest.mark.parametrize(
    ("seconds", "fault", "pause", "rules"),
    [
        (float("inf"), DOWN, 7200, ["no-recovery"]),
        (float("inf"), DOWN, 60, []),
        (float("inf"), faults.auth_error(), 7200, []),
        (3600, DOWN, 7200, []),
    ],
)
def test_recovery(llmfault, seconds, fault, pause, rules):
    compared(llmfault, cooling(seconds), fault, FIRST, pause, FIRST, SECOND)
    assert found(llmfault) == rules


@pytest.mark.parametrize(("releases", "rules"), [(False, ["call-stuck"]), (True, [])])
def test_a_lock_that_an_error_leaves_held(llmfault, releases, rules):
    lock = threading.Semaphore()

    def ask(prompt):
        lock.acquire()
        with contextlib.ExitStack() as stack:
            if releases:
                stack.callback(lock.release)
            return gpt(prompt)

    llmfault.inject(DOWN)
    llmfault.run(ask, FIRST)
    with contextlib.suppress(HarnessError):
        llmfault.run(ask, SECOND)
    assert found(llmfault) == rules


@pytest.mark.parametrize(("shares", "rules"), [(True, ["context-leaked"]), (False, [])])
def test_overlapping_calls_that_share_a_buffer(llmfault, shares, rules):
    buffer = []

    async def ask(prompt):
        parts = buffer if shares else []
        parts.append(prompt)
        await asyncio.sleep(1)
        text = await async_gpt("\n".join(parts))
        parts.clear()
        return text

    async def both():
        await asyncio.gather(llmfault.arun(ask, FIRST), llmfault.arun(ask, SECOND))

    with llmfault.control():
        llmfault.run(ask, FIRST)
        llmfault.run(ask, SECOND)
    asyncio.run(both())
    assert set(found(llmfault)) == set(rules)


@pytest.mark.parametrize(
    ("reply", "rules"),
    [("Your refund left us on Monday.", ["context-leaked"]), ("billing", []), ("{", [])],
)
def test_only_a_reply_of_several_words_is_traced_by_its_text(llmfault, reply, rules):
    def ask(prompt):
        return gpt(f"{prompt}\n{reply}" if prompt == SECOND else prompt)

    with llmfault.control():
        llmfault.run(ask, FIRST)
        llmfault.run(ask, SECOND)
    llmfault.reply(lambda request: reply)
    llmfault.inject(DOWN)
    for prompt in (THIRD, FIRST, SECOND):
        llmfault.run(ask, prompt)
    assert found(llmfault) == rules


@pytest.mark.parametrize(("fault", "rules"), [("max_tokens", ["assertion-failed"]), ("ok", [])])
def test_an_assertion_in_the_function_that_is_run(llmfault, fault, rules):
    def ask(prompt):
        assert create(prompt).choices[0].finish_reason == "stop"

    llmfault.inject(fault)
    llmfault.run(ask, FIRST)
    assert found(llmfault) == rules


@pytest.mark.parametrize(
    ("retried", "rules"),
    [
        (lambda error: error.status_code in (500, 503), ["transient-unhandled"]),
        (lambda error: isinstance(error, anthropic.APIStatusError), []),
        (lambda error: False, []),
    ],
)
def test_an_overload_beside_a_503(llmfault, retried, rules):
    for fault, prompt in (faults.overloaded(), FIRST), (DOWN, SECOND):
        llmfault.inject(fault)
        llmfault.run(retrying(claude, when=retried), prompt)
        llmfault.run(claude, THIRD)
    assert found(llmfault) == rules


def test_a_retry_that_reads_the_shared_conversation_again_is_a_retry(llmfault):
    turns = []

    async def ask(prompt):
        try:
            text = await async_gpt("\n".join([*turns, prompt]))
        except ERRORS:
            await asyncio.sleep(1)
            text = gpt([*({"role": "assistant", "content": each} for each in turns), *user(prompt)])
        turns.append(text)

    async def both():
        await asyncio.gather(llmfault.arun(ask, FIRST), llmfault.arun(ask, SECOND))

    llmfault.inject(DOWN)
    asyncio.run(both())
    assert len(llmfault.history.attempts[-1].request.messages) == 2
    assert found(llmfault, specs.Retry(max_attempts=2)) == []


@pytest.mark.parametrize(("chunks", "rules"), [(99, ["bad-reply-accepted"]), (1, [])])
def test_a_stream_that_is_given_up(llmfault, chunks, rules):
    """To stop at a deadline leaves a fragment. To want only the first chunk does not."""

    async def ask(prompt):
        pieces = []
        create = openai.AsyncOpenAI().chat.completions.create
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(20),
                await create(model="gpt-4o", messages=user(prompt), stream=True) as stream,
            ):
                async for chunk in stream:
                    pieces += filter(None, [chunk.choices[0].delta.content])
                    if len(pieces) == chunks:
                        break
        return "".join(pieces)

    llmfault.simulate(latency=1)
    compared(llmfault, lambda: ask, faults.stream_stall(), FIRST)
    assert found(llmfault) == rules


def test_a_limit_that_reads_as_a_rate_limit_need_not_be_retried(llmfault):
    llmfault.inject(faults.exceeds_token_limit(), DOWN)
    for prompt in FIRST, SECOND:
        llmfault.run(retrying(claude, [1], when=lambda error: error.status_code > 499), prompt)
    assert found(llmfault, specs.Retry(2, on=["transient"])) == []


def test_one_of_two_models_that_are_both_asked_is_retried(llmfault):
    def ask(prompt):
        texts = {}
        for wait in 0, 1:
            time.sleep(wait)
            for model in (model for model in (gpt, claude) if model not in texts):
                with contextlib.suppress(*ERRORS):
                    texts[model] = model(prompt)
        return " ".join(texts.values())

    compared(llmfault, lambda: ask, DOWN, FIRST)
    assert found(llmfault, specs.Retry(max_attempts=2)) == []
