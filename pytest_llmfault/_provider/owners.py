"""Tells whose code an installed file is: a provider's SDK, a library, or mere plumbing."""

import os
import re
from typing import Literal

Role = Literal["library", "sdk", "retrier"]

_SDKS = frozenset(
    {
        *("aiobotocore", "anthropic", "azure.ai", "azure.core", "boto3", "botocore", "cohere"),
        *("google.api_core", "google.genai", "groq", "huggingface_hub", "mistralai", "ollama"),
        *("openai", "together"),
    }
)
# Stainless and Speakeasy generate most providers' SDKs, each with a file of this name.
_SIGNS_OF_AN_SDK = ("_base_client.py", "basesdk.py")
# Their loops do as they were told, so the line to mend is where they were set up.
_RETRIERS = frozenset({"backoff", "retry", "retrying", "stamina", "tenacity"})
_PLUMBING = frozenset(
    {
        *("_pytest", "hypothesis", "pluggy", "pytest", "pytest_asyncio", "xdist", "execnet"),
        *("aiohttp", "httpcore", "httpcore2", "httpx", "httpx2", "httpx_aiohttp", "httpx_sse"),
        *("requests", "responses", "respx", "urllib3", "vcr", "fastapi", "starlette"),
        *("anyio", "gevent", "nest_asyncio", "outcome", "trio", "uvloop"),
        *("decorator", "opentelemetry", "pybreaker", "pydantic", "typing_extensions", "wrapt"),
    }
)
_NAMESPACES = ("azure", "google")
_INSTALLED = re.compile(r"(.*(?:site|dist)-packages)[/\\](.*)")


def package_of(file: str) -> tuple[Role, str] | None:
    """The role and the import name. None for the standard library, and for plumbing."""
    if not (installed := _INSTALLED.match(file)):
        return None
    parts = re.split(r"[/\\]", installed[2].removesuffix(".py"))
    parts = parts[: 2 if parts[0] in _NAMESPACES else 1]
    name, folder = ".".join(parts), os.path.join(installed[1], *parts)
    if name in _PLUMBING or name == __name__.partition(".")[0]:
        return None
    if name in _RETRIERS:
        return "retrier", name
    is_generated = any(os.path.exists(os.path.join(folder, sign)) for sign in _SIGNS_OF_AN_SDK)
    return "sdk" if name in _SDKS or is_generated else "library", name
