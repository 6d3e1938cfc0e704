"""One `verify` passes the helpdesk, and finds each of its bugs under the rule that names it.

A whole `verify` takes minutes. So each bug is shown only some scenarios, aimed by a survey of the
correct service, unless LLMFAULT_HELPDESK_WHOLE is set.
"""

import inspect
import logging
import os
import re
from pathlib import Path

import hypothesis
import pytest

from fixtures.helpdesk.bugs import BUGS
from pytest_llmfault import SpecViolation
from pytest_llmfault._explorer import survey
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.leaks import LeakWatch

pytestmark = pytest.mark.slow

# Each bug's rule, and a pattern for the clauses and the actions of the scenarios to play.
FOUND = {
    "fallback-keeps-format": ("invalid-request", "the chain fails"),
    "fallback-drops-history": ("fallback-dropped-context", "in a conversation.*Outage.*gpt-4o'"),
    "leaked-permit": ("call-stuck", "one failure short of fail_max"),
    "stampede": ("breaker-too-many-probes", "overlap the probe"),
    "cut-reply-passes": ("bad-reply-accepted", "a whole reply.*gpt-4o'"),
    "stream-left-open": ("cancel-ignored", "a caller who leaves.*stall"),
    "blocking-backoff": ("loop-blocked", "a service's fault that passes"),
    "unguarded-store": ("degradation-raised", "a service's fault that passes"),
    "store-without-timeout": ("no-timeout", "every service.*hang"),
    "refund-without-key": ("once-repeated", "response is lost"),
    "refund-with-fresh-key": ("once-repeated", "response is lost"),
    "refund-ignores-retry-after": ("retry-after-ignored", "a service's Retry-After"),
    "refund-retries-refusals": ("permanent-retried", "every service.*bad_request"),
    "orders-without-timeout": ("no-timeout", "a tool that fails or hangs"),
    "orders-never-reconnect": ("no-recovery", "a tool whose connection fails"),
    "orders-error-unread": ("unexpected-error", "a tool that fails or hangs"),
    "history-saved-early": ("orphan-tool-call", "a caller who leaves.*tool"),
    "counter-not-raised": ("assertion-failed", "a new prompt in an outage"),
    "job-lost": ("assertion-failed", "a service's fault that passes"),
}
_profiles = []


@pytest.fixture
def helpdesk():
    """It is imported here, since that takes seconds and the quick tests have no use for it."""
    from fixtures.helpdesk import test_service

    logging.disable()
    yield test_service
    logging.disable(logging.NOTSET)


def with_settings(monkeypatch, llmfault, **settings):
    verify, chosen = llmfault.verify, hypothesis.settings(database=None, **settings)
    monkeypatch.setattr(llmfault, "verify", lambda *a, **k: verify(*a, **k, settings=chosen))


def narrow(monkeypatch, pattern):
    find_profiles, attempt_all = survey.find_profiles, Explorer.attempt_all

    async def surveyed_once(explorer, *args, **kwargs):
        if not _profiles:
            with monkeypatch.context() as correct:
                correct.delenv("HELPDESK_BUG")
                apart = Explorer(explorer.executor, explorer.policy, explorer.mode, LeakWatch())
                _profiles.extend(await find_profiles(apart, *args, **kwargs))
        return _profiles

    async def attempt_some(explorer, scenarios):
        some = [each for each in scenarios if re.search(pattern, f"{each.clause} {each.actions}")]
        await attempt_all(explorer, some)

    monkeypatch.setattr(survey, "find_profiles", surveyed_once)
    monkeypatch.setattr(Explorer, "attempt_all", attempt_some)


@pytest.mark.timeout(1800)
def test_the_correct_service_passes(llmfault, helpdesk, monkeypatch):
    with_settings(monkeypatch, llmfault, max_examples=20, derandomize=True)
    helpdesk.test_service(llmfault)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("bug", BUGS)
def test_each_bug_is_found_under_its_rule(llmfault, helpdesk, monkeypatch, bug):
    rule, pattern = FOUND[bug]
    monkeypatch.setenv("HELPDESK_BUG", bug)
    with_settings(monkeypatch, llmfault, phases=[hypothesis.Phase.explicit])
    if not os.environ.get("LLMFAULT_HELPDESK_WHOLE"):
        narrow(monkeypatch, pattern)
    with pytest.raises(SpecViolation) as caught:
        helpdesk.test_service(llmfault)
    assert rule in [finding.rule for finding in caught.value.findings]


def test_the_guide_shows_this_test(helpdesk):
    guide = (Path(__file__).parents[2] / "docs" / "guides" / "service.md").read_text("utf-8")
    for part in (helpdesk.clerk, helpdesk.chat, helpdesk.make_app, helpdesk.test_service):
        assert inspect.getsource(part) in guide
    assert len(inspect.getsourcelines(helpdesk.make_app)[0]) < 20
    assert all(f"| `{bug}` | `{rule}` |" in guide for bug, (rule, _) in FOUND.items())
