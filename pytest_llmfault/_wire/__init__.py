"""The providers' APIs as bytes: reads requests, and writes, reads and damages responses.

Each API is one module of `apis`, and each provider's way of failing is data in `dialects`.
Nothing here knows an HTTP library or an SDK.
"""

from pytest_llmfault._wire.adoption import adopt
from pytest_llmfault._wire.damage import apply, needs_reply, why_inapplicable
from pytest_llmfault._wire.hosts import Hosts
from pytest_llmfault._wire.limits import limit_headers, over_limit
from pytest_llmfault._wire.orphans import orphaned_tool_calls, rejection
from pytest_llmfault._wire.replies import render, synthesize
from pytest_llmfault._wire.routing import may_be_llm, recognize, side_response
from pytest_llmfault._wire.tokens import estimate_tokens

__all__ = [
    "Hosts",
    "adopt",
    "apply",
    "estimate_tokens",
    "limit_headers",
    "may_be_llm",
    "needs_reply",
    "orphaned_tool_calls",
    "over_limit",
    "recognize",
    "rejection",
    "render",
    "side_response",
    "synthesize",
    "why_inapplicable",
]
