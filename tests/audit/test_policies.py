"""The audit recovers each correct application's policy, and prints a test that passes."""

import importlib

import pytest

from fixtures import corpus
from pytest_llmfault import SpecViolation
from pytest_llmfault.specs import Backoff, Breaker, Degradation, Fallback, Retry, Timeouts
from tests.audit.support import assert_recovers, audited, run_printed
from tests.explorer.pasting import run_pasted

MODULES = ["fixtures.hardened_agent", *(f"fixtures.corpus.{name}" for name in corpus.STYLES)]
QUICK = {"fixtures.corpus.with_stamina", "InAThread"}
GPT, CLAUDE = "openai/gpt-4o", "anthropic/claude-sonnet-5"
SDK = Backoff(0.5, scale=(0.75, 1))
ODD_BREAKER = {"fail_max": 7, "reset_timeout": 37.5, "success_threshold": 4}
NOT_429 = (
    *("server_error", "bad_gateway", "unavailable", "gateway_timeout", "overloaded"),
    *("connect_error", "connection_reset", "connect_timeout", "hang"),
)

# For each application in apps.py: its policy, and the note that must admit what is left open.
OTHERS = {
    "fixed": ([Retry(4, backoff=Backoff(2.5, factor=1))], ""),
    "fixed_with_jitter": ([Retry(3, backoff=Backoff(3, factor=1, jitter=2))], ""),
    "late_jitter": ([Retry(6, waits=[(1, 2), (2, 3), (4, 5), (4, 5), (4, 5)])], ""),
    "floor": ([Retry(7, backoff=Backoff(1, min=4, max=10))], ""),
    "cookbook": ([Retry(7, backoff=Backoff(1, min=1, max=20, scale=(0, 1)))], ""),
    "linear": ([Retry(6, waits=[1, 2, 3, 4, 5])], ""),
    "before_delay": ([Retry(5, backoff=Backoff(0.5), deadline=70)], ""),
    "own_deadline": ([Retry(4, backoff=Backoff(1), deadline=25)], ""),
    "own_generator": ([Retry(4)], "states no waits"),
    "whole_seconds": ([Retry(3)], "states no waits"),
    "milliseconds": ([Retry(3)], "states no waits"),
    "folded": ([Retry(2)], "demands less in waits="),
    "after_delay": ([Retry(4, waits=[2, 2, 2], deadline=30)], ""),
    "impatient": ([Retry(4, waits=[5, 5, 5], deadline=(10, 35), max_retry_after=0)], ""),
    "only_a_deadline": ([Retry(31, waits=[10, 10, 10], deadline=30)], ""),
    "default_stamina": ([Retry(10, backoff=Backoff(0.1, max=5, jitter=1), deadline=45)], ""),
    "no_retries": ([Retry(1), Timeouts(connect=20, read=20)], "no lesser answer"),
    "only_rate_limits": (
        [Retry(3, on=["rate_limit", "token_rate_limit"])],
        "demands less in on=",
    ),
    "Guarded": (
        [
            Retry(2, backoff=SDK),
            Timeouts(connect=3, read=12.5),
            Breaker(GPT, **ODD_BREAKER),
            Degradation("full", "reduced", "static", tier=dict.get, reduced=CLAUDE),
        ],
        f"No breaker opened on {CLAUDE}",
    ),
    "RateLimitsDoNotCount": (
        [Breaker(GPT, **ODD_BREAKER, on=NOT_429)],
        "does not count rate_limit",
    ),
    "RandomReset": ([Breaker(GPT, **ODD_BREAKER | {"reset_timeout": (30.5, 44.5)})], ""),
    "OneBreakerForTwoModels": ([Breaker("openai", **ODD_BREAKER, counts="sdk_calls")], ""),
    "OneDeadline": ([Timeouts(connect=8, read=8, total=40), Fallback(CLAUDE, GPT)], ""),
    "AsyncStream": (
        [Retry(5, backoff=SDK), Timeouts(connect=15, read=15)],
        "Nothing limits a whole call",
    ),
    "InAThread": ([Retry(1), Timeouts(connect=7, read=7)], "states no total time"),
    "Voting": ([Retry(3, backoff=SDK)], ""),
    "Balancing": ([Degradation("full", "static")], "healthy calls pass it by"),
    "TakingTurns": ([Degradation("full", "static")], "is left out, since it would fail"),
    "LargerOnOverflow": ([Fallback("openai/gpt-4o-mini", GPT, on="context_overflow")], ""),
    "Retrieving": ([Retry(3, backoff=SDK), Fallback(GPT, CLAUDE)], ""),
}


def cases(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


def factory_of(name):
    return f"tests.audit.apps:{name}.make_app" if name[0].isupper() else f"tests.audit.apps:{name}"


def assert_holds(found, declared, name):
    assert [case.finding.rule for case in found.cases if case.fails] == []
    assert not found.policy.test_breaks
    assert_recovers(found, declared)
    run_printed(found.policy.test, examples=5 if name in QUICK else 20)


@pytest.mark.parametrize("module", cases(MODULES))
def test_recovers_the_corpus(module):
    assert_holds(audited(f"{module}:make_app"), importlib.import_module(module).SPECS, module)


@pytest.mark.parametrize("name", cases(OTHERS))
def test_recovers_applications_outside_the_corpus(name):
    found = audited(factory_of(name))
    declared, note = OTHERS[name]
    assert note in "\n".join(found.policy.notes)
    assert_holds(found, declared, name)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("fixed", {"floor": "retry-too-many", "fixed_but_longer": "retry-wait-too-long"}),
        (
            "fixed_with_jitter",
            {"less_jitter": "retry-no-jitter", "more_jitter": "retry-wait-too-long"},
        ),
        (
            "after_delay",
            {"earlier_deadline": "retry-(missing|too-few)", "later_deadline": "past-deadline"},
        ),
        ("Guarded", {"LongerReset": "breaker-probe-missing"}),
    ],
)
@pytest.mark.slow
def test_the_printed_test_notices_a_changed_policy(name, changes):
    test = str(audited(factory_of(name)).policy.test)
    for changed, rule in changes.items():
        with pytest.raises(SpecViolation, match=rule):
            run_printed(test.replace(f"import {name}", f"import {changed} as {name}"), examples=1)


@pytest.mark.slow
def test_the_printed_test_passes_under_other_seeds():
    test = audited(factory_of("fixed_with_jitter")).policy.test
    assert "waits=[(3, 5), (3, 5)]" in str(test)
    for seed in (1, 2):
        run_printed(test, examples=5, seed=seed)


@pytest.mark.slow
def test_shows_the_tutorial_agents_bugs():
    found = audited("fixtures.tutorial_agent:make_app")
    assert [case.finding.rule for case in found.cases if case.fails] == [
        "bad-reply-accepted",  # once for each provider
        "bad-reply-accepted",
        "retry-after-ignored",
        "permanent-retried",
    ]
    warnings = [case.finding.rule for case in found.cases if not case.fails]
    assert warnings == ["wrong-answer", "stacked-retries", "sdk-retried-permanent"]
    for case in found.cases:
        with pytest.raises(SpecViolation, match=case.finding.rule):
            run_pasted(str(case.reproduction))
    assert [spec.max_attempts for spec in found.policy.specs if isinstance(spec, Retry)] == [9, 3]
    assert "retry-after-ignored" in found.policy.test_breaks
    with pytest.raises(SpecViolation, match="retry-after-ignored"):
        run_printed(found.policy.test, examples=1)


@pytest.mark.slow
def test_an_endless_loop_is_a_finding_and_no_policy():
    found = audited("tests.audit.apps:Endless.make_app")
    assert found.cases[0].finding.rule == "retry-storm"
    assert not any(isinstance(spec, Retry) for spec in found.policy.specs)
    assert f"No limit was found to the attempts on {GPT}." in found.policy.notes
    (behaviour,) = found.behaviours
    assert all(each.is_endless for each in behaviour.reactions if each.fault.resend == "expected")
