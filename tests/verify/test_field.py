"""`verify` passes the fixed form of each rebuilt report, and names the bugs that it can see.

Only the directed scenarios are played, so that no finding here depends on a lucky draw.
"""

import functools
import importlib
import pkgutil

import hypothesis
import pytest

from fixtures import field
from pytest_llmfault import SpecViolation
from tests.audit.support import without_logs

pytestmark = [pytest.mark.slow, pytest.mark.current_sdks]

CASES = [each.name for each in pkgutil.iter_modules(field.__path__) if each.name != "support"]
# The others do what some correct application does too, and break no spec of their owner's.
FOUND = {
    "agent_outlives_stream": "cancel-ignored",
    "apology_cached": "no-recovery",
    "breaker_counts_lifetime": "breaker-opened-early",
    "dead_providers_always_tried": "breaker-opened-late",
    "default_timeout_lost": "no-timeout",
    "empty_completion_forwarded": "bad-reply-accepted",
    "every_caller_probes": "breaker-too-many-probes",
    "failed_calls_escape_cap": "assertion-failed",
    "failed_operation_cached": "no-recovery",
    "failed_stream_uses_quota": "assertion-failed",
    "fallback_keeps_model_id": "invalid-request",
    "finish_reason_dropped": "bad-reply-accepted",
    "half_stream_not_retried": "retry-missing",
    "interrupted_stream": "bad-reply-accepted",
    "invalid_arguments_halt": "tools-broken-arguments-unhandled",
    "memory_lost_with_embedding": "assertion-failed",
    "no_choices_crash": "unexpected-error",
    "only_429_retried": "retry-missing",
    "overload_event_not_retried": "retry-missing",
    "raising_tool_spoils_history": "orphan-tool-call",
    "rate_limit_not_retried": "retry-missing",
    "refused_batch_requeued": "permanent-retried",
    "rejected_reply_keeps_generating": "cancel-ignored",
    "rejected_requests_costed": "assertion-failed",
    "responses_error_swallowed": "bad-reply-accepted",
    "retries_everything": "retry-permanent-fault",
    "retry_after_unread": "retry-after-ignored",
    "retry_ends_at_stream_open": "retry-missing",
    "session_wedged_by_api_error": "orphan-tool-call",
    "shared_breaker_key": "breaker-blocks-others",
    "stale_retry_after": "retry-after-ignored",
    "sticky_fallback": "no-recovery",
    "timeout_returns_fragment": "bad-reply-accepted",
    "tool_error_ends_run": "tools-failure-not-fed-back",
    "unbounded_tool_loop": "endless-loop",
}
XFAIL = {
    "refused_batch_requeued": pytest.mark.xfail(
        reason="cancel-ignored warns of a job that is meant to outlive its call, since every"
        " healthy call waits for that job, as it would for one that it forgot to cancel",
        raises=AssertionError,
        strict=True,
    )
}


def broken(llmfault, name, *, buggy):
    case = importlib.import_module(f"fixtures.field.{name}")
    options = {"strict": True, "settings": hypothesis.settings(database=None, phases=[])}
    options |= getattr(case, "OPTIONS", {})
    try:
        with without_logs():
            llmfault.verify(functools.partial(case.make_app, buggy), *case.SPECS, **options)
    except SpecViolation as violation:
        return [finding.rule for finding in violation.findings]
    return []


@pytest.mark.parametrize("name", [pytest.param(n, marks=XFAIL.get(n, ())) for n in CASES])
def test_the_fixed_form_passes(llmfault, name):
    assert broken(llmfault, name, buggy=False) == []


@pytest.mark.parametrize("name", FOUND)
def test_the_bug_is_found(llmfault, name):
    assert FOUND[name] in broken(llmfault, name, buggy=True)
