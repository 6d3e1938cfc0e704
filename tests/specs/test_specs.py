"""Specs as values: their arguments, their reprs and their rule ids."""

from pathlib import Path

import pytest

from pytest_llmfault import specs
from pytest_llmfault._specs import Spec, all_rules
from tests.specs.apps import found, gpt


@pytest.mark.parametrize(
    "source",
    [
        "specs.Retry(max_attempts=3)",
        "specs.Retry(max_attempts=3, backoff=specs.Backoff(initial=1, max=60), on=('hang',))",
        "specs.Timeouts(read=30)",
        "specs.Breaker('openai', fail_max=5, reset_timeout=60, counts='attempts')",
        "specs.Fallback('openai', 'anthropic', ordered=False)",
        "specs.Degradation('full', 'static', tier=len)",
        "specs.Classifier(bool)",
    ],
)
def test_a_repr_can_be_pasted(source):
    spec = eval(source)
    assert repr(spec) == source
    assert {spec} == {eval(source)}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Retry(0)", "max_attempts=0 must be 1 or more"),
        ("Retry(3, backoff=2)", "specs.Backoff"),
        ("Retry(3, on='rate_limt')", "Did you mean 'rate_limit'"),
        ("Backoff(2, max=1)", "max=1 must be at least initial=2"),
        ("Backoff(1, scale=(1, 0.5))", r"scale\[1\]=0.5"),
        ("Timeouts()", "at least one of"),
        ("Breaker('openai', fail_max=1, reset_timeout=1, counts='step')", "Did you mean 'steps'"),
        ("Fallback('openai')", "two or more"),
        ("Degradation('cache')", "Did you mean 'cached'"),
        ("Degradation('full', reduced='openai')", "needs 'reduced'"),
        ("Classifier('transient')", "must be a function"),
    ],
)
def test_a_bad_argument_is_named(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(f"specs.{source}")


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([specs.Retry], {}, "Call the spec"),
        ([specs.Backoff(1)], {}, "Expected a spec"),
        ([specs.Retry(3, target="opnai")], {}, "Did you mean 'openai'"),
        ([], {"ignore": ["retry-strom"]}, "Did you mean 'retry-storm'"),
    ],
)
def test_check_refuses_what_it_does_not_know(llmfault, given, options, message):
    llmfault.run(gpt, "hi")
    with pytest.raises((TypeError, ValueError), match=message):
        llmfault.check(*given, **options)


@pytest.mark.parametrize("other", ["unexpected-error", "degradation-raised"])
def test_ignoring_another_rule_leaves_the_tests_assertions_on(llmfault, other):
    def ask(prompt):
        assert gpt(prompt)

    llmfault.inject("empty_reply")
    llmfault.run(ask, "hi")
    assert found(llmfault, ignore=[other]) == ["assertion-failed"]


def test_ignoring_a_cause_shows_what_follows_from_it(llmfault):
    llmfault.inject("error_body")
    llmfault.run(gpt, "hi")
    spec = specs.Degradation("full", "static")
    assert found(llmfault, spec) == ["unexpected-error"]
    assert found(llmfault, spec, ignore=["unexpected-error"]) == ["degradation-raised"]


def test_rule_ids_begin_with_their_spec_and_name_real_causes():
    for kind in Spec.__subclasses__():
        assert all(rule.id.startswith(f"{kind.__name__.lower()}-") for rule in kind.rules)
    causes = {cause.rule for rule in all_rules().values() for cause in rule.explained_by}
    assert causes <= {*all_rules()}


def test_every_rule_is_in_the_reference():
    docs = Path(__file__).parents[2] / "docs"
    page = "".join(path.read_text() for path in (docs / "rules.md", *docs.glob("specs/*.md")))
    assert [rule for rule in all_rules() if f"`{rule}`" not in page] == []


def test_ignoring_wrong_answers_leaves_leaks_between_calls_on(llmfault):
    waiting = []

    def ask(prompt):
        waiting.append(prompt)
        reply = gpt("\n".join(waiting))
        waiting.clear()
        return reply

    prompts = "Where is my refund, please?", "What is the weather in Oslo?"
    with llmfault.control():
        for prompt in prompts:
            llmfault.run(ask, prompt)
    llmfault.inject("unavailable")
    for prompt in prompts:
        llmfault.run(ask, prompt)
    assert found(llmfault, ignore=["wrong-answer"]) == ["context-leaked"]
