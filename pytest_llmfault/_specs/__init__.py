"""Each spec with its rules and its scenarios, and the default rules likewise.

`__all__` lists what `pytest_llmfault.specs` offers to users. The other names are for the engine.
"""

from pytest_llmfault._specs.backoff import Backoff
from pytest_llmfault._specs.breaker.spec import Breaker
from pytest_llmfault._specs.budget import Budget
from pytest_llmfault._specs.classifier import Classifier
from pytest_llmfault._specs.degradation.spec import Degradation
from pytest_llmfault._specs.fallback import Fallback
from pytest_llmfault._specs.logged import Logged
from pytest_llmfault._specs.once import Once
from pytest_llmfault._specs.resume import Resume
from pytest_llmfault._specs.retry import Retry
from pytest_llmfault._specs.spec import Spec as Spec
from pytest_llmfault._specs.timeouts import Timeouts
from pytest_llmfault._specs.tools.spec import Tools
from pytest_llmfault._specs.verdict import Policy as Policy
from pytest_llmfault._specs.verdict import Verdict as Verdict
from pytest_llmfault._specs.verdict import all_rules as all_rules
from pytest_llmfault._specs.verdict import check_rule_ids as check_rule_ids
from pytest_llmfault._specs.verdict import check_specs as check_specs
from pytest_llmfault._specs.verdict import judge as judge

__all__ = [
    "Backoff",
    "Breaker",
    "Budget",
    "Classifier",
    "Degradation",
    "Fallback",
    "Logged",
    "Once",
    "Resume",
    "Retry",
    "Timeouts",
    "Tools",
]
