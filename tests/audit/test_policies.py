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
    "late_jitter": (
        [Retry(6, backoff=Backoff(1, max=4, jitter=1, scale=(1, 1.25)))],
        "added after the cap",
    ),
    "floor": ([Retry(7, backoff=Backoff(1, min=4, max=10))], ""),
    "cookbook": ([Retry(7, backoff=Backoff(1, min=1, max=20, scale=(0, 1)))], ""),
    "linear": ([Retry(6)], "no exponential curve gives 1 s, 2 s, 3 s, 4 s and 5 s"),
    "before_delay": ([Retry(5, backoff=Backoff(0.5), deadline=70)], "states none"),
    "own_deadline": ([Retry(4, backoff=Backoff(1), deadline=25)], ""),
    "own_generator": ([Retry(4)], "a loose fit"),
    "whole_seconds": ([Retry(3)], "a loose fit"),
    "default_stamina": ([Retry(10, backoff=Backoff(0.1, max=5, jitter=1), deadline=45)], ""),
    "no_retries": ([Retry(1), Timeouts(connect=20, read=20)], "no lesser answer"),
    "only_rate_limits": (
        [Retry(3, on=["rate_limit", "token_rate_limit"])],
        "does not demand retries",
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
    "RateLimitsDoNotCount": ([Breaker(GPT, **ODD_BREAKER, on=NOT_429)], "never open it"),
    "OneBreakerForTwoModels": ([Breaker("openai", **ODD_BREAKER, counts="sdk_calls")], ""),
    "OneDeadline": ([Timeouts(connect=8, read=8, total=40), Fallback(CLAUDE, GPT)], ""),
    "AsyncStream": (
        [Retry(5, backoff=SDK), Timeouts(connect=15, read=15)],
        "Nothing limits a whole call",
    ),
    "InAThread": ([Retry(1), Timeouts(connect=7, read=7, total=7)], ""),
    "Voting": ([Retry(3, backoff=SDK)], ""),
    "Balancing": ([Degradation("full", "static")], "healthy calls pass it by"),
    "TakingTurns": ([Degradation("full", "static")], "is left out, since it would fail"),
    "LargerOnOverflow": ([Fallback("openai/gpt-4o-mini", GPT, on="context_overflow")], ""),
    "Retrieving": ([Retry(3, backoff=SDK), Fallback(GPT, CLAUDE)], ""),
}


def cases(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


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
    found = audited(f"tests.audit.apps:{name}" + ".make_app" * name[0].isupper())
    declared, note = OTHERS[name]
    assert note in "\n".join(found.policy.notes)
    assert_holds(found, declared, name)


@pytest.mark.parametrize(
    ("mistake", "rule"), [("floor", "retry-too-many"), ("fixed_with_jitter", "retry-wait")]
)
@pytest.mark.slow
def test_the_printed_test_notices_a_changed_policy(mistake, rule):
    test = str(audited("tests.audit.apps:fixed").policy.test).replace(
        "import fixed", f"import {mistake} as fixed"
    )
    with pytest.raises(SpecViolation, match=rule):
        run_printed(test, examples=1)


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
