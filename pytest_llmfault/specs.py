"""Policies for `check` and `verify`. Each is a frozen value whose `repr` can be pasted."""

from pytest_llmfault._checks.specs import (
    Backoff,
    Breaker,
    Classifier,
    Degradation,
    Fallback,
    Retry,
    Timeouts,
)

__all__ = ["Backoff", "Breaker", "Classifier", "Degradation", "Fallback", "Retry", "Timeouts"]
