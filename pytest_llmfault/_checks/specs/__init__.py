"""One module for each spec."""

from pytest_llmfault._checks.specs.backoff import Backoff
from pytest_llmfault._checks.specs.breaker import Breaker
from pytest_llmfault._checks.specs.classifier import Classifier
from pytest_llmfault._checks.specs.degradation import Degradation
from pytest_llmfault._checks.specs.fallback import Fallback
from pytest_llmfault._checks.specs.retry import Retry
from pytest_llmfault._checks.specs.timeouts import Timeouts

__all__ = ["Backoff", "Breaker", "Classifier", "Degradation", "Fallback", "Retry", "Timeouts"]
