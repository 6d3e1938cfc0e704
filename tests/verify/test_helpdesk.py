"""One whole `verify` passes the helpdesk, and finds each of its bugs under the right rule."""

import inspect
import logging
from pathlib import Path

import hypothesis
import pytest

from fixtures.helpdesk.bugs import BUGS
from pytest_llmfault import SpecViolation

pytestmark = pytest.mark.slow

FOUND = {
    "fallback-keeps-format": "invalid-request",
    "fallback-drops-history": "fallback-dropped-context",
    "leaked-permit": "call-stuck",
    "stampede": "breaker-too-many-probes",
    "cut-reply-passes": "bad-reply-accepted",
    "stream-left-open": "cancel-ignored",
    "blocking-backoff": "loop-blocked",
    "unguarded-store": "degradation-raised",
    "store-without-timeout": "no-timeout",
    "refund-without-key": "once-repeated",
    "refund-with-fresh-key": "once-repeated",
    "refund-ignores-retry-after": "retry-after-ignored",
    "refund-retries-refusals": "permanent-retried",
    "orders-without-timeout": "no-timeout",
    "orders-never-reconnect": "no-recovery",
    "orders-error-unread": "unexpected-error",
    "history-saved-early": "orphan-tool-call",
    "counter-not-raised": "assertion-failed",
    "job-lost": "assertion-failed",
}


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


@pytest.mark.timeout(1800)
def test_the_correct_service_passes(llmfault, helpdesk, monkeypatch):
    with_settings(monkeypatch, llmfault, max_examples=20, derandomize=True)
    helpdesk.test_service(llmfault)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("bug", BUGS)
def test_each_bug_is_found_under_its_rule(llmfault, helpdesk, monkeypatch, bug):
    monkeypatch.setenv("HELPDESK_BUG", bug)
    with_settings(monkeypatch, llmfault, phases=[hypothesis.Phase.explicit])
    with pytest.raises(SpecViolation) as caught:
        helpdesk.test_service(llmfault)
    assert FOUND[bug] in [finding.rule for finding in caught.value.findings]


def test_the_guide_shows_this_test(helpdesk):
    guide = (Path(__file__).parents[2] / "docs" / "guides" / "service.md").read_text("utf-8")
    for part in (helpdesk.clerk, helpdesk.chat, helpdesk.make_app, helpdesk.test_service):
        assert inspect.getsource(part) in guide
    assert len(inspect.getsourcelines(helpdesk.make_app)[0]) < 20
    assert all(f"| `{bug}` | `{rule}` |" in guide for bug, rule in FOUND.items())
