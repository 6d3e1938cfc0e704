"""Refuses the requests that litellm would send from Rust, where we could not intercept them."""

import os
import sys
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from pytest_llmfault._clock import local_of, outwards
from pytest_llmfault._transports.guard import guarding_provider
from pytest_llmfault._transports.patches import before

__tracebackhide__ = True

_OFFLINE_ROUTES = ("token_counter", "tokenizer")


def install(rust_runtime: ModuleType) -> None:
    for name in {"attempt", "aattempt"} & vars(rust_runtime).keys():
        before(rust_runtime, name, _check)


def _check(*args: Any, context: object = None, **kwargs: Any) -> None:
    provider, route = guarding_provider(), getattr(context, "route", "native")
    if provider is None or route in _OFFLINE_ROUTES:
        return
    if urlsplit(_base_url(getattr(context, "provider", ""))).netloc not in provider.listening:
        provider.refuse(
            f"Refused litellm's {route} route: it sends its requests from Rust, so no fault "
            "could reach them. Nothing was sent. Point its api_base at llmfault.serve()."
        )


def _base_url(provider: str) -> str:
    """Empty if neither the call nor the environment gives one."""
    for frame in outwards(sys._getframe()):
        if frame.f_globals.get("__name__") == "litellm.rust_bridge.dispatch":
            given = local_of(frame, "kwargs") or {}
            if url := given.get("api_base") or given.get("base_url"):
                return str(url)
    names = (f"{provider.upper()}_API_BASE", f"{provider.upper()}_BASE_URL")
    return next(filter(None, map(os.environ.get, names)), "")
