"""Which provider a host belongs to."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache

_REMOTE = {
    "api.openai.com": "openai",
    "*.api.openai.com": "openai",
    "api.anthropic.com": "anthropic",
    "*.openai.azure.com": "azure",
    "*.openai.azure.us": "azure",
    "*.cognitiveservices.azure.com": "azure",
    "*.api.cognitive.microsoft.com": "azure",
    "*.services.ai.azure.com": "azure",
    "api.deepseek.com": "deepseek",
    "openrouter.ai": "openrouter",
    "*.openrouter.ai": "openrouter",
    "generativelanguage.googleapis.com": "gemini",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral",
    "codestral.mistral.ai": "mistral",
    "api.together.xyz": "together",
    "api.together.ai": "together",
    "api.x.ai": "xai",
    "*.api.x.ai": "xai",
    "api.fireworks.ai": "fireworks",
    "ollama.com": "ollama",
    "bedrock-runtime*.amazonaws.com": "bedrock",
    "bedrock-agent-runtime*.amazonaws.com": "bedrock",
    "bedrock-mantle.*.api.aws": "bedrock",
    "aiplatform.googleapis.com": "vertex",
    "*-aiplatform.googleapis.com": "vertex",
    "aiplatform.*.rep.googleapis.com": "vertex",
}
# Servers that run on the user's machine, by their default ports.
LOCAL_PORTS = {"11434": "ollama", "8000": "vllm"}
_LOOPBACK = {"localhost", "127.0.0.1", "0.0.0.0", "[::1]", "::1"}
_PORT = re.compile(r"(.+):(\d+)")


class Hosts:
    """The known hosts, and `extra`: from a host, a host:port or a glob to a provider's name."""

    def __init__(self, extra: Mapping[str, str] = {}) -> None:
        self._guarded = tuple((host.lower(), name) for host, name in extra.items())
        self.providers = frozenset([*_REMOTE.values(), *LOCAL_PORTS.values(), *extra.values()])

    def provider_of(self, host: str) -> str | None:
        return _guarded_provider(host, self._guarded) or _local_provider(host)

    def is_guarded(self, host: str) -> bool:
        """Whether nothing may be sent there. A loopback port may be the user's own service."""
        return _guarded_provider(host, self._guarded) is not None


def _split(host: str) -> tuple[str, str]:
    match = _PORT.fullmatch(host)
    name, port = match.groups() if match else (host, "")
    return name.lower().rstrip("."), port


@lru_cache(maxsize=1024)
def _guarded_provider(host: str, extra: tuple[tuple[str, str], ...]) -> str | None:
    name, port = _split(host)
    with_port = [f"{name}:{port}"] if port else [f"{name}:443", f"{name}:80"]
    for spelling in (*with_port, name):  # an entry with a port says more than one without
        for pattern, provider in (*extra, *_REMOTE.items()):
            if spelling == pattern or fnmatchcase(spelling, pattern):
                return provider
    return None


def _local_provider(host: str) -> str | None:
    name, port = _split(host)
    return LOCAL_PORTS.get(port) if name in _LOOPBACK else None
