"""Fault injection and simulation testing for code that calls LLMs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_llmfault import apps, faults, specs, strategies
    from pytest_llmfault._harness.harness import LLMFault
    from pytest_llmfault._model.errors import (
        HarnessError,
        Inapplicable,
        NotExercised,
        ResilienceWarning,
        Runaway,
        SpecViolation,
    )
    from pytest_llmfault._model.messages import Request, ToolCall
    from pytest_llmfault._reports.reach import Reach

__all__ = [
    "HarnessError",
    "Inapplicable",
    "LLMFault",
    "NotExercised",
    "Reach",
    "Request",
    "ResilienceWarning",
    "Runaway",
    "SpecViolation",
    "ToolCall",
    "apps",
    "faults",
    "specs",
    "strategies",
]

# pytest imports this package on every run, so nothing else is loaded until it is asked for.
_HOMES = {
    "HarnessError": "_model.errors",
    "Inapplicable": "_model.errors",
    "LLMFault": "_harness.harness",
    "NotExercised": "_model.errors",
    "Reach": "_reports.reach",
    "Request": "_model.messages",
    "ResilienceWarning": "_model.errors",
    "Runaway": "_model.errors",
    "SpecViolation": "_model.errors",
    "ToolCall": "_model.messages",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        if name in __all__:
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
