from typing import NamedTuple

import pytest

from pytest_llmfault import NotExercised
from pytest_llmfault.specs import Degradation
from tests.specs.apps import chain, chunks, create, found, gpt, sorry


class Answer(NamedTuple):
    text: str
    tier: str


def agent(bug=None):
    cache = {}

    def ask(prompt):
        key = prompt[:5] if bug == "prefix" else prompt
        for model, tier in ("gpt-4o", "full"), ("gpt-4o-mini", "reduced"):
            try:
                choice = create(prompt, model=model).choices[0]
            except Exception:
                if bug == "raises":
                    raise
                continue
            if bug == "stores anything":
                cache[key] = choice.message.content
            if choice.finish_reason != "stop" and bug != "serves anything":
                break
            if bug == "discards" and tier == "reduced":
                break
            cache[key] = choice.message.content
            return Answer(choice.message.content, "full" if bug == "boasts" else tier)
        if key in cache and bug != "forgets" and prompt != asked.pop("fresh", None):
            return Answer(cache[key], "cached")
        return Answer(sorry(prompt), "canned" if bug == "misnames" else "static")

    asked = {"fresh": "long one"} if bug == "stores anything" else {}
    return ask


def tiers(**options):
    return Degradation(
        "full", "reduced", "cached", "static",
        tier=lambda answer: answer.tier, reduced="openai/gpt-4o-mini", **options,
    )  # fmt: skip


def drive(llmfault, ask):
    llmfault.run(ask, "order 1")
    llmfault.inject("unavailable", "ok", "max_tokens")
    llmfault.run(ask, "small one")
    llmfault.run(ask, "long one")
    llmfault.heal()
    llmfault.outage()
    for prompt in "order 1", "order 2", "long one":
        llmfault.run(ask, prompt)


@pytest.mark.parametrize(
    ("bug", "rules"),
    [
        (None, []),
        ("raises", ["degradation-raised"]),
        ("discards", ["degradation-reply-discarded"]),
        ("forgets", ["degradation-cache-missed"]),
        ("prefix", ["degradation-cached-other-prompt"]),
        ("stores anything", ["degradation-cached-bad-reply"]),
        ("boasts", ["degradation-wrong-tier"]),
        ("serves anything", ["degradation-cached-bad-reply", "degradation-wrong-tier"]),
        ("misnames", ["degradation-undeclared-tier"]),
    ],
)
def test_degradation(llmfault, bug, rules):
    drive(llmfault, agent(bug))
    assert sorted(set(found(llmfault, tiers()))) == rules


def test_a_cache_of_similar_prompts(llmfault):
    drive(llmfault, agent("prefix"))
    assert found(llmfault, tiers(cache="similar")) == []


@pytest.mark.parametrize(("app", "fault"), [(gpt, "auth_error"), (chunks, "stream_cut")])
def test_what_may_reach_the_caller(llmfault, app, fault):
    llmfault.inject("unavailable", fault)
    llmfault.run(chain(gpt, sorry), "first")
    llmfault.run(app, "second")
    assert found(llmfault, Degradation("full", "static")) == []


def test_an_answer_that_was_rewritten_proves_nothing(llmfault):
    ask = chain(lambda prompt: str(len(gpt(prompt))), lambda prompt: "0")
    llmfault.run(ask, "hi")
    llmfault.outage()
    llmfault.run(ask, "hi")
    assert found(llmfault, Degradation("full", "cached", "static")) == []


def test_a_healthy_call_is_no_evidence(llmfault):
    llmfault.run(agent(), "hi")
    with pytest.raises(NotExercised, match="outage"):
        llmfault.check(tiers())
