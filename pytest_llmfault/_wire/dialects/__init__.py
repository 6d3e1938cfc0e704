"""How each provider words and shapes its errors. docs/providers.md says how well each is known.

A message may hold {model}, {limit}, {used}, {requested} and {ids}. A kind that a dialect does not
list gets the status and the message of its entry in the catalogue.
"""

from pytest_llmfault._model.messages import Request
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.dialects.anthropic import ANTHROPIC
from pytest_llmfault._wire.dialects.base import ORPHAN, Dialect, Wording
from pytest_llmfault._wire.dialects.bedrock import BEDROCK
from pytest_llmfault._wire.dialects.cohere import COHERE
from pytest_llmfault._wire.dialects.gemini import GEMINI
from pytest_llmfault._wire.dialects.ollama import OLLAMA
from pytest_llmfault._wire.dialects.openai import (
    AZURE,
    DEEPSEEK,
    GROQ,
    MISTRAL,
    OPENAI,
    OPENROUTER,
    XAI,
)
from pytest_llmfault._wire.dialects.vertex import VERTEX, VERTEX_CLAUDE

__all__ = ["ORPHAN", "Wording", "asks_to_wait", "dialect_named", "dialect_of", "speaks"]

_DIALECTS = {
    "openai": OPENAI,
    "anthropic": ANTHROPIC,
    "azure": AZURE,
    "deepseek": DEEPSEEK,
    "openrouter": OPENROUTER,
    "gemini": GEMINI,
    "groq": GROQ,
    "mistral": MISTRAL,
    "xai": XAI,
    "bedrock": BEDROCK,
    "vertex": VERTEX,
    "vertex/messages": VERTEX_CLAUDE,
    "ollama": OLLAMA,
    "cohere": COHERE,
}


def dialect_named(provider: str) -> Dialect:
    return _DIALECTS.get(provider, OPENAI)


def _own(provider: str, api: str) -> Dialect | None:
    dialect = _DIALECTS.get(f"{provider}/{api}") or dialect_named(provider)
    return dialect if api in dialect.apis else None


def speaks(provider: str, api: str) -> bool:
    return _own(provider, api) is not None


def dialect_of(request: Request) -> Dialect:
    """The provider's own, or that of the API's owner where it only imitates the API."""
    return _own(request.provider, request.api) or dialect_named(APIS[request.api].owner)


def asks_to_wait(request: Request) -> bool:
    """Whether the other side ever says how long to wait."""
    return request.api not in APIS or dialect_of(request).retry_after is not None
