"""Policies for `check` and `verify`. Each is a frozen value whose `repr` can be pasted."""

from pytest_llmfault._checks.specs import (
    Backoff,
    Breaker,
    Budget,
    Classifier,
    Degradation,
    Fallback,
    Logged,
    Resume,
    Retry,
    Timeouts,
    Tools,
)

__all__ = [
    "Backoff",
    "Breaker",
    "Budget",
    "Classifier",
    "Degradation",
    "Fallback",
    "Logged",
    "Resume",
    "Retry",
    "Timeouts",
    "Tools",
]
