"""Short ways to read a harness's history and verdict."""

import pytest

from pytest_llmfault import SpecViolation


def statuses(harness):
    return [attempt.status for attempt in harness.history.attempts]


def providers(harness):
    return [attempt.provider for attempt in harness.history.attempts]


def broken_rules(harness, *specs, **options):
    """The rules that a strict check reports, of which there must be one at least."""
    with pytest.raises(SpecViolation) as violation:
        harness.check(*specs, strict=True, **options)
    return {finding.rule for finding in violation.value.findings}
