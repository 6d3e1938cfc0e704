"""Audits an application, and compares the policy that it gets with a declared one."""

import logging
from contextlib import contextmanager

import hypothesis
import pytest

from pytest_llmfault import LLMFault, specs
from pytest_llmfault._audit.audit import AuditOptions, audit
from pytest_llmfault._audit.startup import load
from pytest_llmfault._model.targets import Target
from pytest_llmfault._specs.backoff import wait_range


@contextmanager
def without_logs():
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def audited(factory):
    with without_logs(), LLMFault() as llmfault:
        return audit(llmfault._simulation, load(factory), factory, AuditOptions(infers_policy=True))


def run_printed(source, examples):
    """Runs the printed test as pytest would, with so many drawn scenarios."""
    namespace = {}
    exec(str(source), namespace)
    with without_logs(), LLMFault() as llmfault, pytest.MonkeyPatch.context() as patch:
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
    for name in ("max_attempts", "deadline", "on", "retry_after", "target"):
        assert getattr(spec, name) == getattr(declared, name)
    # A cap that no wait reaches cannot be seen, so the waits are compared and not the fields.
    for n in range(declared.max_attempts - 1) if declared.backoff else ():
        assert wait_range(spec.backoff, n) == pytest.approx(wait_range(declared.backoff, n))


def _timeouts(declared, inferred, models):
    (spec,) = inferred
    assert spec.read == declared.read
    assert declared.connect in (None, spec.connect)
    assert declared.total is None or spec.total <= declared.total


def _breaker(declared, inferred, models):
    (spec,) = (each for each in inferred if models(each.target) == models(declared.target))
    for name in ("fail_max", "reset_timeout", "success_threshold", "counts", "on"):
        assert getattr(spec, name) == getattr(declared, name)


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
