"""`verify` passes every correct application, and names the cause of every planted bug.

LLMFAULT_CORPUS_SEEDS says how many seeds the slow tests use. Unless it is set, their search for a
planted bug ends once the bug has shown.
"""

import importlib
import logging
import os

import hypothesis
import pytest
import stamina
from hypothesis import core

from fixtures import corpus, hardened_agent, tutorial_agent
from fixtures.corpus.bugs import BUGS
from pytest_llmfault import LLMFault, SpecViolation
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._specs import all_rules
from tests.explorer.pasting import QUICK, reproductions, run_pasted

SEEDS = range(int(os.environ.get("LLMFAULT_CORPUS_SEEDS", "1")))
DEFAULT = hypothesis.settings(hypothesis.settings.get_profile("default"), database=None)
CORRECT = {name: importlib.import_module(f"fixtures.corpus.{name}") for name in corpus.STYLES}
CORRECT["hardened_agent"] = hardened_agent


@pytest.fixture(autouse=True)
def _without_logs():
    logging.disable()
    stamina.instrumentation.set_on_retry_hooks([])
    yield
    stamina.instrumentation.set_on_retry_hooks(None)
    logging.disable(logging.NOTSET)


@pytest.fixture(params=SEEDS)
def seeded(request, monkeypatch):
    monkeypatch.setattr(core, "global_force_seed", request.param)  # as --hypothesis-seed does
    with LLMFault(seed=request.param) as llmfault:
        yield llmfault


def assert_passes(llmfault, name, settings):
    app = CORRECT[name]
    coverage = llmfault.verify(app.make_app, *app.SPECS, settings=settings)
    # The SDK resends every 429, whatever its cause.
    assert {warning.rule for warning in coverage.warnings} <= {"sdk-retried-permanent"}
    assert all(coverage.clauses[repr(spec)] for spec in app.SPECS)


def assert_found(llmfault, name, settings):
    bug = BUGS[name]
    options = {}
    if all_rules()[bug.rule].level == "warning":
        options = {"strict": True, "ignore": {"sdk-retried-permanent"} - {bug.rule}}
    with pytest.raises(SpecViolation) as raised:
        llmfault.verify(bug.app.make_app, *bug.specs, settings=settings, **options)
    pasted = reproductions(raised.value)
    assert bug.rule in pasted
    assert len(pasted) == len(raised.value.findings)
    for rule, source in pasted.items():
        with pytest.raises(AssertionError, match=rule):
            run_pasted(source)
        run_pasted(source, **{name: bug.correct})


@pytest.mark.slow
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_application_passes(seeded, name):
    assert_passes(seeded, name, DEFAULT)


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_found_and_reproduced(seeded, name, monkeypatch):
    attempt_all = Explorer.attempt_all

    async def attempt_until_found(explorer, scenarios):
        for start in range(0, len(scenarios), 8):
            if BUGS[name].rule not in explorer.trials.failing_rules():
                await attempt_all(explorer, scenarios[start : start + 8])

    if "LLMFAULT_CORPUS_SEEDS" not in os.environ:
        monkeypatch.setattr(Explorer, "attempt_all", attempt_until_found)
    assert_found(seeded, name, hypothesis.settings(QUICK, derandomize=False))


# The older SDKs ignore a Retry-After above 60 s, which is a true finding.
LEANS_ON_THE_SDK = pytest.mark.current_sdks


@pytest.mark.parametrize("name", ["racing", pytest.param("streaming", marks=LEANS_ON_THE_SDK)])
def test_some_correct_applications_pass(llmfault, name):
    assert_passes(llmfault, name, QUICK)


@pytest.mark.parametrize(
    "name",
    [
        "OpensOneLate",
        "ClassifierNeedsAStatus",
        pytest.param("CacheKeyIsASuffix", marks=LEANS_ON_THE_SDK),
    ],
)
def test_some_planted_bugs_are_found(llmfault, name):
    assert_found(llmfault, name, QUICK)


def test_every_rule_of_the_main_specs_has_a_planted_bug():
    # These need tools, services or the test's own code, and so have applications of their own.
    elsewhere = ("budget-", "tools-", "resume-", "logged-", "once-", "assertion-")
    rules = {rule for rule in all_rules() if not rule.startswith(elsewhere)}
    assert rules - {bug.rule for bug in BUGS.values()} == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["handwritten", "breaker_inside"])
def test_slow_or_fixed_replies_raise_no_alarm(llmfault, name):
    llmfault.simulate(latency=2)
    llmfault.reply("The same reply to every prompt.")
    assert_passes(llmfault, name, QUICK)


@pytest.mark.slow
def test_one_run_reports_each_of_the_tutorial_agents_bugs_once(llmfault):
    with pytest.raises(SpecViolation) as raised:
        llmfault.verify(tutorial_agent.make_app, *tutorial_agent.SPECS, settings=QUICK)
    rules = [finding.rule for finding in raised.value.findings]
    assert len(rules) == len(set(rules))
    assert set(rules) >= {
        "classifier-raised",
        "degradation-cached-other-prompt",
        "degradation-wrong-tier",
        "fallback-missing",
        "retry-after-ignored",
        "retry-multiplied-by-sdk",
        "retry-permanent-fault",
        "timeouts-total-exceeded",
    }
