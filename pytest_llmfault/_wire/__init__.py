"""The providers' APIs as bytes: reads requests, and writes, reads and damages responses.

Each API is one module of `apis`, and each provider's way of failing is data in `dialects`.
Nothing here knows an HTTP library or an SDK.
"""

from pytest_llmfault._wire.adoption import adopt
from pytest_llmfault._wire.damage import apply, needs_reply, why_inapplicable
from pytest_llmfault._wire.dialects import asks_to_wait
from pytest_llmfault._wire.hosts import Hosts
from pytest_llmfault._wire.limits import limit_headers, over_limit
from pytest_llmfault._wire.replies import render, synthesize
from pytest_llmfault._wire.routing import (
    apis_at,
    has_text,
    may_be_llm,
    recognize,
    sdk_retry,
    side_response,
)
from pytest_llmfault._wire.tokens import context_tokens, estimate_tokens
from pytest_llmfault._wire.validation import Validator, orphaned_tool_calls

__all__ = [
    "Hosts",
    "Validator",
    "adopt",
    "apis_at",
    "apply",
    "asks_to_wait",
    "context_tokens",
    "estimate_tokens",
    "has_text",
    "limit_headers",
    "may_be_llm",
    "needs_reply",
    "orphaned_tool_calls",
    "over_limit",
    "recognize",
    "render",
    "sdk_retry",
    "side_response",
    "synthesize",
    "why_inapplicable",
]
