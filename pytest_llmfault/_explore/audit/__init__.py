"""`llmfault audit`: what an application does under each fault, and the policy that this implies."""

from pytest_llmfault._explore.audit.auditing import Audit, audit
from pytest_llmfault._explore.audit.opening import Unauditable

__all__ = ["Audit", "Unauditable", "audit"]
