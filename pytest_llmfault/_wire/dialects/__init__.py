"""How each provider words and shapes its errors. docs/providers.md says how well each is known.

A message may hold {model}, {limit}, {used}, {requested} and {ids}. A kind that a dialect does not
list gets the status and the message of its entry in the catalogue.
"""

from pytest_llmfault._model.messages import Request
from pytest_llmfault._wire.apis import APIS
from pytest_llmfault._wire.dialects.anthropic import ANTHROPIC
from pytest_llmfault._wire.dialects.base import ORPHAN, Dialect, Shape
from pytest_llmfault._wire.dialects.gemini import GEMINI
from pytest_llmfault._wire.dialects.openai import AZURE, DEEPSEEK, OPENAI, OPENROUTER

__all__ = ["ORPHAN", "Shape", "dialect_named", "dialect_of"]

_DIALECTS = {
    "openai": OPENAI,
    "anthropic": ANTHROPIC,
    "azure": AZURE,
    "deepseek": DEEPSEEK,
    "openrouter": OPENROUTER,
    "gemini": GEMINI,
}


def dialect_named(provider: str) -> Dialect:
    return _DIALECTS.get(provider, OPENAI)


def dialect_of(request: Request) -> Dialect:
    """The provider's own, or that of the API's owner where it only imitates the API."""
    dialect = dialect_named(request.provider)
    return dialect if request.api in dialect.apis else dialect_named(APIS[request.api].owner)
