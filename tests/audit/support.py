"""Audits an application, and compares the policy that it gets with a declared one."""

import logging
from contextlib import contextmanager

import hypothesis
import pytest

from pytest_llmfault import LLMFault, specs
from pytest_llmfault._audit.audit import AuditOptions, audit
from pytest_llmfault._audit.loading import load
from pytest_llmfault._audit.loading.named import NamedSubject
from pytest_llmfault._model.targets import Target
from pytest_llmfault._specs.backoff import wait_range
from pytest_llmfault._specs.ranges import as_range


@contextmanager
def without_logs():
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def audited(factory):
    with without_logs(), LLMFault() as llmfault:
        return audit(
            llmfault._simulation,
            load(NamedSubject(path=factory)),
            factory,
            AuditOptions(infers_policy=True),
        )


def run_printed(source, examples, seed=0):
    """Runs the printed test as pytest would, with so many drawn scenarios."""
    namespace = {}
    exec(str(source), namespace)
    with without_logs(), LLMFault(seed=seed) as llmfault, pytest.MonkeyPatch.context() as patch:
        verify, settings = (
            llmfault.verify,
            hypothesis.settings(database=None, max_examples=examples),
        )
        patch.setattr(llmfault, "verify", lambda *a, **k: verify(*a, **k, settings=settings))
        namespace["test_policy"](llmfault)


def assert_recovers(found, declared):
    """Each declared spec is matched, as far as behaviour can show it. Traffic shows no function."""
    requests = {each.target: each.endpoint.request for each in found.behaviours}

    def models(target):
        aim = Target.parse(target)
        return [name for name, request in requests.items() if aim.matches(request)]

    for spec in declared:
        if not isinstance(spec, specs.Classifier):
            inferred = [each for each in found.policy.specs if type(each) is type(spec)]
            _COMPARISONS[type(spec)](spec, inferred, models)


def _retry(declared, inferred, models):
    (spec,) = (each for each in inferred if declared.target in (None, each.target))
    for name in ("max_attempts", "on", "retry_after", "target"):
        assert getattr(spec, name) == getattr(declared, name)
    assert declared.max_retry_after in (None, spec.max_retry_after)
    waits = [*map(as_range, declared.waits)]
    if declared.backoff:
        waits = [wait_range(declared.backoff, n) for n in range(declared.max_attempts - 1)]
    if waits:
        assert [*map(as_range, spec.waits)] == [pytest.approx(each, abs=1e-3) for each in waits]
    if declared.deadline is None:
        assert spec.deadline is None
    else:
        # Observation cannot tell whether a deadline counts the wait that is to come.
        _assert_encloses(spec.deadline, declared.deadline, slack=2 * waits[-1][1] + 3)


def _assert_encloses(found, declared, slack):
    (least, most), (low, high) = found, as_range(declared)
    assert low - slack <= least <= low <= high <= most <= high + slack


def _timeouts(declared, inferred, models):
    (spec,) = inferred
    assert spec.read == declared.read
    assert declared.connect in (None, spec.connect)
    assert spec.total in (None, declared.total)


def _breaker(declared, inferred, models):
    (spec,) = (each for each in inferred if models(each.target) == models(declared.target))
    for name in ("fail_max", "success_threshold", "counts", "on"):
        assert getattr(spec, name) == getattr(declared, name)
    _assert_encloses(spec.reset_timeout, declared.reset_timeout, slack=1)


def _fallback(declared, inferred, models):
    (spec,) = inferred
    assert [*map(models, spec.targets)] == [*map(models, declared.targets)]
    assert (spec.ordered, spec.on) == (declared.ordered, declared.on)
    assert declared.permanent in ("either", spec.permanent)


def _degradation(declared, inferred, models):
    (spec,) = inferred
    assert (spec.tiers, spec.reduced) == (declared.tiers, declared.reduced)
    assert (spec.tier is None) == (declared.tier is None)


_COMPARISONS = {
    specs.Retry: _retry,
    specs.Timeouts: _timeouts,
    specs.Breaker: _breaker,
    specs.Fallback: _fallback,
    specs.Degradation: _degradation,
}
