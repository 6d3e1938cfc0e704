import asyncio
import contextlib

import openai
import pytest

from pytest_llmfault import NotExercised
from pytest_llmfault.specs import Fallback
from tests.specs.apps import async_claude, async_gpt, chain, chunks, claude, found, gpt, mini

TARGETS = "openai", "anthropic", "openai/gpt-4o-mini"
CHAIN = chain(gpt, claude, mini)


async def race(prompt):
    replies = await asyncio.gather(async_gpt(prompt), async_claude(prompt), return_exceptions=True)
    return next(reply for reply in replies if isinstance(reply, str))


def fixing(prompt):
    return gpt(prompt) or gpt(f"You said nothing. {prompt}")


def falls_back_for_one_of_two(prompt):
    for item in (prompt, "Another item"):
        with contextlib.suppress(openai.APIError):
            gpt(item)
    return claude(prompt)


SHORTENING = chain(gpt, lambda _: gpt("h"), lambda _: gpt("."), catch=openai.BadRequestError)
LONG, DOWN = "context_overflow", "unavailable"
MISSING = ["fallback-missing"]
CASES = {
    "in order": ({}, CHAIN, ["unavailable", "overloaded"], []),
    "none": ({}, gpt, ["unavailable"], MISSING),
    "stops short": ({}, chain(gpt, claude), ["unavailable", "overloaded"], MISSING),
    "skips": ({}, chain(gpt, mini), ["unavailable"], ["fallback-skipped-target"]),
    "backwards": ({}, chain(claude, gpt), ["unavailable"], ["fallback-out-of-order"]),
    "asks both": ({}, lambda p: [gpt(p), claude(p)][0], [], ["fallback-after-success"]),
    "overflow dropped": ({}, gpt, ["context_overflow"], MISSING),
    "overflow passed on": ({}, CHAIN, ["context_overflow"], []),
    "shortened, then whole to the next": ({}, chain(SHORTENING, claude), [LONG, DOWN], []),
    "shortened twice": ({}, chain(SHORTENING, claude), [LONG, LONG, DOWN], []),
    "shortened, then dropped": ({}, SHORTENING, [LONG, DOWN], MISSING),
    "shortened, stops short": ({}, chain(SHORTENING, claude), [LONG, DOWN, DOWN], MISSING),
    "asked to fix its reply": ({}, chain(fixing, claude), ["empty_reply", DOWN], []),
    "another item falls back": ({}, falls_back_for_one_of_two, [DOWN, DOWN], MISSING),
    "rewrites": ({}, chain(gpt, lambda p: claude(f"Q: {p}")), ["unavailable"], []),
    "must stop": ({"permanent": "stop"}, CHAIN, ["auth_error"], ["fallback-after-permanent"]),
    "stops": ({"permanent": "stop"}, gpt, ["auth_error"], []),
    "must continue": ({"permanent": "continue"}, gpt, ["auth_error"], MISSING),
    "on": ({"on": "refusal"}, lambda p: gpt(p) or "No.", ["refusal"], MISSING),
    "races": ({"ordered": False}, race, ["unavailable"], []),
}


@pytest.mark.parametrize(("options", "app", "script", "rules"), CASES.values(), ids=CASES)
def test_fallback(llmfault, options, app, script, rules):
    llmfault.inject(*script)
    llmfault.run(app, "hi")
    assert found(llmfault, Fallback(*TARGETS, **options)) == rules


def test_a_race_is_out_of_order(llmfault):
    llmfault.simulate(latency=1)
    llmfault.run(race, "hi")
    assert found(llmfault, Fallback(*TARGETS)) == ["fallback-out-of-order"]


@pytest.mark.parametrize(
    ("app", "fault"),
    [
        (chunks, "stream_cut"),
        (gpt, "auth_error"),
        (chain(gpt, lambda p: gpt("h")), "context_overflow"),
    ],
)
def test_where_it_is_optional_there_is_no_evidence(llmfault, app, fault):
    llmfault.inject(fault)
    llmfault.run(app, "hi")
    with pytest.raises(NotExercised, match="outage"):
        llmfault.check(Fallback(*TARGETS, on="transient"))
