"""A provider's list of models."""

import re
from collections.abc import Callable, Iterable, Sequence

from pytest_llmfault._wire.apis.base import CREATED
from pytest_llmfault._wire.documents import Json
from pytest_llmfault._wire.hosts import Hosts
from pytest_llmfault._wire.models import maker_of

LISTING_PATHS = ("/models", "/api/tags")

_OURS = "simulated-model"
_DATE = "2026-01-01T00:00:00Z"
# These providers serve no other maker's models.
_MAKERS = ("openai", "anthropic", "gemini")
# LiteLLM and LangChain write the provider before the name, as in "openai/gpt-4o".
_PROVIDER_PREFIX = re.compile(r"[a-z_-]+[/:](?=[A-Za-z])")


def model_list(
    host: str, path: str, hosts: Hosts, named: Callable[[], Iterable[str]]
) -> Json | None:
    """The answer to a GET, if it asks a provider for its models. The program has `named` some."""
    provider = hosts.provider_of(host)
    if path.endswith("/api/tags") and provider == "ollama":
        return _ollama(_listed(named(), provider))
    is_providers = hosts.is_guarded(host) or (provider and path == "/v1/models")
    if not path.endswith("/models") or not is_providers:
        return None
    return _WRITERS.get(provider or "", _openai)(_listed(named(), provider))


def _listed(named: Iterable[str], provider: str | None) -> list[str]:
    """Ours comes first, so that a program which takes the first model always takes the same."""
    names = set(named)
    names |= {name[found.end() :] for name in names if (found := _PROVIDER_PREFIX.match(name))}
    if provider in _MAKERS:
        names = {name for name in names if maker_of(name) in (provider, None)}
    return [_OURS, *sorted(names - {_OURS})]


def _openai(names: Sequence[str]) -> Json:
    entry = {"object": "model", "created": CREATED, "owned_by": "system"}
    return {"object": "list", "data": [{"id": name, **entry} for name in names]}


def _anthropic(names: Sequence[str]) -> Json:
    entry = {"type": "model", "created_at": _DATE, "lifecycle": "active"}
    data = [{"id": name, "display_name": name, **entry} for name in names]
    return {"data": data, "has_more": False, "first_id": names[0], "last_id": names[-1]}


def _gemini(names: Sequence[str]) -> Json:
    """Gemini and Cohere also have an OpenAI-compatible endpoint, whose path ends alike."""
    paths = dict.fromkeys(f"models/{name.removeprefix('models/')}" for name in names)
    models = [{"name": path, "supportedGenerationMethods": ["generateContent"]} for path in paths]
    return {"models": models, **_openai(names)}


def _cohere(names: Sequence[str]) -> Json:
    return {"models": [{"name": name, "endpoints": ["chat"]} for name in names], **_openai(names)}


def _ollama(names: Sequence[str]) -> Json:
    """Ollama lists a name with its tag, and a program may look for it with or without."""
    tagged = [f"{name}:latest" for name in names if ":" not in name]
    entry = {"modified_at": _DATE, "size": 1, "digest": "0" * 64, "details": {"format": "gguf"}}
    every = dict.fromkeys([*names, *tagged])
    return {"models": [{"name": name, "model": name, **entry} for name in every]}


_WRITERS = {"anthropic": _anthropic, "gemini": _gemini, "cohere": _cohere}
