"""The least and the most that each argument of a spec may be."""

import math

import pytest

from pytest_llmfault import specs
from tests.specs.apps import gpt

NAMES = {**vars(specs), "inf": math.inf}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("Backoff(-1)", "initial=-1"),
        ("Backoff(1, jitter=-1)", "jitter=-1"),
        ("Backoff(1, min=-1)", "min=-1"),
        ("Backoff(1, max=-1)", "max=-1"),
        ("Backoff(1, min=3, max=2)", "at least min=3"),
        ("Backoff(1, factor=0.9)", "factor=0.9"),
        ("Backoff(1, factor=inf)", "factor=inf"),
        ("Backoff(1, factor=True)", "factor=True"),
        ("Backoff(1, factor='2')", "factor='2'"),
        ("Backoff(1, scale=0.5)", "must be a pair"),
        ("Backoff(1, scale=(1, 2, 3))", "must be a pair"),
        ("Backoff(1, scale=(-1, 1))", r"scale\[0\]=-1"),
        ("Retry(3, deadline=-1)", "deadline=-1"),
        ("Retry(3, retry_after=30)", "retry_after=30"),
        ("Timeouts(connect=-1)", "connect=-1"),
        ("Timeouts(read=-1)", "read=-1"),
        ("Timeouts(total=-1)", "total=-1"),
        ("Breaker(None, fail_max=1, reset_timeout=1)", "target=None"),
        ("Breaker('openai', fail_max=0, reset_timeout=1)", "fail_max=0"),
        ("Breaker('openai', fail_max=1, reset_timeout=-1)", "reset_timeout=-1"),
        ("Breaker('openai', fail_max=1, reset_timeout=1, success_threshold=0)", "threshold=0"),
        ("Fallback('openai', 'anthropic', 'openai')", "different targets"),
        ("Fallback('openai', 'anthropic', ordered='no')", "ordered='no'"),
        ("Fallback('openai', 'anthropic', permanent='stopp')", "Did you mean 'stop'"),
        ("Degradation()", "needs its tiers"),
        ("Degradation('full', tier='tier')", "tier='tier'"),
        ("Degradation('full', cache='similiar')", "Did you mean 'similar'"),
        ("Budget(seconds=-1)", "seconds=-1"),
        ("Budget(tool_calls=0)", "tool_calls=0"),
        ("Budget(attempts=1, target='tool')", "count requests"),
        ("Tools(max_attempts=0)", "max_attempts=0"),
        ("Tools(timeout=-1)", "timeout=-1"),
        ("Tools(feed_back=None)", "feed_back=None"),
        ("Tools(once=[len])", "names of tools"),
    ],
)
def test_a_bad_argument_is_named(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(source, NAMES)


@pytest.mark.parametrize(
    ("source", "same"),
    [
        ("Backoff(2, min=2, max=2, factor=1)", "Backoff(2.0, min=2.0, max=2.0, factor=1.0)"),
        ("Backoff(1, scale=[0, 1])", "Backoff(1, scale=(0, 1))"),
        ("Retry(1, on='hang')", "Retry(1, on=['hang'])"),
        ("Tools(once='pay')", "Tools(once=['pay'])"),
        ("Degradation('reduced', reduced='openai')", "Degradation('reduced', reduced=['openai'])"),
    ],
)
def test_two_spellings_make_one_spec(source, same):
    assert {eval(source, NAMES)} == {eval(same, NAMES)}


def test_answer_must_be_a_function(llmfault):
    llmfault.run(gpt, "hi")
    with pytest.raises(TypeError, match="answer='text' must be a function"):
        llmfault.check(answer="text")


def test_a_spec_that_is_given_by_name(llmfault):
    with pytest.raises(TypeError, match=r"Did you mean 'specs\.Retry'"):
        llmfault.check("Retry")


def test_a_lambda_has_no_name_to_paste():
    assert repr(specs.Classifier(lambda error: True)) == "specs.Classifier(...)"
