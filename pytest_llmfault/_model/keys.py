"""The variables and headers in which SDKs look for API keys and send them."""

import re
from collections.abc import Mapping
from functools import lru_cache

from pytest_llmfault._safety import secrets

DUMMY_KEY = "llmfault-dummy-key"
# Each variable, and any other that the same SDK accepts in its place.
KEY_VARIABLES = (
    ("OPENAI_API_KEY",),
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
    ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    ("COHERE_API_KEY", "CO_API_KEY"),
    ("DEEPSEEK_API_KEY",),
    ("FIREWORKS_API_KEY",),
    ("GROQ_API_KEY",),
    ("MISTRAL_API_KEY",),
    ("OPENROUTER_API_KEY",),
    ("TOGETHER_API_KEY",),
    ("XAI_API_KEY",),
)
AWS_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
# Protocols and SDKs define these headers to describe one request, so they hold no credential.
_ABOUT_ONE_REQUEST = re.compile(
    r"content-.*|date|idempotency-key|(x-)?((ms-)?client-)?request-id|x-correlation-id"
    r"|traceparent|tracestate|baggage|b3|x-b3-.*|sentry-trace|uber-trace-id|newrelic"
    r"|x-datadog-.*|x-amzn-trace-id|x-cloud-trace-context"
    r"|x-stainless-.*|amz-sdk-.*|x-amz-date|x-amz-content-sha256"
)
_COUNT_OR_TIME = re.compile(r"[\d.:TZ +-]*")


def key_digest(headers: Mapping[str, str]) -> int:
    """A hash of the credentials, so that the history can compare them without holding them.

    It covers nearly every header, since a service or a gateway may take credentials in any of them.
    """
    keys = tuple(map(headers.get, KEY_HEADERS))
    secrets.note_sent(keys)
    return _digest(keys, tuple(headers.items()))


@lru_cache(maxsize=32)  # A client sends the same headers again and again.
def _digest(keys: tuple[str | None, ...], headers: tuple[tuple[str, str], ...]) -> int:
    # In AWS's header the key's id is followed by a date and a signature, which vary.
    ids = tuple(k.partition("/")[0] if k and k.startswith("AWS4-") else k for k in keys)
    others = frozenset(
        value
        for name, value in headers
        if name.lower() not in KEY_HEADERS
        and not _ABOUT_ONE_REQUEST.fullmatch(name.lower())
        and not _COUNT_OR_TIME.fullmatch(value)
    )
    return hash((ids, others))
