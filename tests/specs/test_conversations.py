"""Which argument is the prompt, whose request holds it, and when a second copy of it is meant."""

import asyncio
import time
from contextlib import suppress

import pytest

from pytest_llmfault import SpecViolation, faults
from tests.specs.apps import ERRORS, async_gpt, create, found, gpt, user
from tests.specs.edges.support import cases

FIRST, SECOND, THIRD = "Where is my refund?", "Can you ship to Norway?", "Who signs for it?"
SESSION = "3f2b8c1e-9d4a-4e7b-a1c5-6f0e2d9b7a31"
DUPLICATED = ["turn-duplicated"]


def assistant(text):
    return [{"role": "assistant", "content": text}]


def asking_again(follow_up):
    """A chat that adds `follow_up(prompt, reply)` to its conversation until a reply is whole."""
    messages = []

    def ask(prompt):
        messages.extend(user(prompt))
        for _ in range(4):
            choice = create(messages).choices[0]
            if choice.finish_reason == "stop":
                messages.extend(assistant(choice.message.content))
                return choice.message.content
            messages.extend(follow_up(prompt, choice.message.content))
        raise RuntimeError("no whole reply")

    return ask


@cases(
    ("follow_up", "rules"),
    {
        "a correction": (lambda p, reply: assistant(reply) + user(f"Be brief: {p}"), []),
        "a correction alone": (lambda p, reply: user(f"Be brief: {p}"), []),
        "a correction in lines": (lambda p, reply: user(f"Be brief.\n{p}"), []),
        "a correction, then the question": (lambda p, reply: user("Be brief.") + user(p), []),
        "the reply, then the question": (lambda p, reply: assistant(reply) + user(p), []),
        "nothing but the question": (lambda p, reply: user(p), DUPLICATED),
    },
)
def test_a_question_that_is_restated_after_a_bad_reply(llmfault, follow_up, rules):
    ask = asking_again(follow_up)
    llmfault.inject(faults.max_tokens(times=3))
    for prompt in FIRST, SECOND:
        llmfault.run(ask, prompt)
    assert found(llmfault) == rules


def test_a_correction_does_not_excuse_a_retry_that_adds_the_turn(llmfault):
    def ask(prompt):
        messages = user(prompt)
        while True:
            try:
                choice = create(messages).choices[0]
            except ERRORS:
                time.sleep(1)
                messages += user(prompt)
                continue
            if choice.finish_reason == "stop":
                return choice.message.content
            messages += user(f"Be brief: {prompt}")

    llmfault.inject(faults.max_tokens(times=2), faults.unavailable())
    llmfault.run(ask, FIRST)
    assert found(llmfault) == DUPLICATED


@pytest.mark.parametrize(("is_buggy", "rules"), [(True, DUPLICATED), (False, [])])
@cases(
    ("other", "system", "turn"),
    {
        "a session": (SESSION, "Be kind.", "{prompt}"),
        "a session in the turn": (SESSION, "Be kind.", "[{other}] {prompt}"),
        "instructions": ("Answer as a clerk of a small shop would.", "{other}", "{prompt}"),
    },
)
def test_a_longer_argument_is_not_the_prompt(llmfault, other, system, turn, is_buggy, rules):
    def ask(other, prompt):
        messages = [{"role": "system", "content": system.format(other=other)}]
        for tries in range(2):
            if is_buggy or not tries:
                messages += user(turn.format(other=other, prompt=prompt))
            with suppress(*ERRORS):
                return gpt(messages)
            time.sleep(2)
        return None

    llmfault.run(ask, other, SECOND)
    llmfault.inject(faults.unavailable())
    llmfault.run(ask, other, FIRST)
    assert found(llmfault) == rules


@pytest.mark.parametrize(("forgets", "rules"), [(True, ["context-lost"]), (False, [])])
def test_a_long_session_id_names_the_conversation(llmfault, forgets, rules):
    sessions = {}

    def ask(session, prompt):
        history = sessions.pop(session, []) if forgets else sessions.get(session, [])
        text = gpt(history + user(prompt))
        sessions[session] = history + user(prompt) + assistant(text)
        return text

    for prompt in FIRST, SECOND:
        llmfault.run(ask, SESSION, prompt)
    llmfault.inject(faults.unavailable())
    for prompt in THIRD, "When does it arrive?":
        llmfault.run(ask, SESSION, prompt)
    assert found(llmfault) == rules


def test_the_finding_quotes_the_prompt(llmfault):
    def ask(session, prompt):
        with suppress(*ERRORS):
            return gpt(prompt)
        return gpt(user(prompt) * 2)

    llmfault.inject(faults.unavailable())
    llmfault.run(ask, SESSION, FIRST)
    with pytest.raises(SpecViolation, match="Expected: 'Where is my refund"):
        llmfault.check()


@pytest.mark.parametrize("tidy", [str, str.lower])
def test_a_refresh_in_the_background_belongs_to_the_call_that_began_it(llmfault, tidy):
    tasks = []

    async def refresh(prompt):
        await asyncio.sleep(1)
        await async_gpt(tidy(prompt))

    async def ask(prompt):
        if tasks:
            return await async_gpt(tidy(prompt))
        tasks.append(asyncio.create_task(refresh(prompt)))
        return "A stale answer."

    llmfault.simulate(latency=5)
    llmfault.run(ask, f"{SECOND} {FIRST}")
    llmfault.run(ask, FIRST)
    assert [attempt.call for attempt in llmfault.history.attempts] == [2, 1]


def test_a_worker_that_refreshes_old_answers_holds_no_conversation(llmfault):
    def make_app():
        asked = []

        def ask(prompt):
            for old in asked:
                with suppress(*ERRORS):
                    gpt(f"Refresh: {old}")
            text = gpt(prompt)
            asked[:] = [prompt]
            return text

        return ask

    with llmfault.control():
        ask = make_app()
        for prompt in FIRST, SECOND:
            llmfault.run(ask, prompt)
    ask = make_app()
    llmfault.run(ask, FIRST)
    llmfault.inject(faults.unavailable())
    for prompt in SECOND, THIRD:
        llmfault.run(ask, prompt)
    assert found(llmfault) == []
