"""One module for each spec."""

from pytest_llmfault._checks.specs.backoff import Backoff
from pytest_llmfault._checks.specs.breaker import Breaker
from pytest_llmfault._checks.specs.budget import Budget
from pytest_llmfault._checks.specs.classifier import Classifier
from pytest_llmfault._checks.specs.degradation import Degradation
from pytest_llmfault._checks.specs.fallback import Fallback
from pytest_llmfault._checks.specs.logged import Logged
from pytest_llmfault._checks.specs.resume import Resume
from pytest_llmfault._checks.specs.retry import Retry
from pytest_llmfault._checks.specs.timeouts import Timeouts
from pytest_llmfault._checks.specs.tools import Tools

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
