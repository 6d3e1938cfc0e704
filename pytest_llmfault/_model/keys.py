"""The variables and headers in which SDKs look for API keys and send them."""

from collections.abc import Mapping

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


def key_digest(headers: Mapping[str, str]) -> int:
    """Tells one API key from another, so that the history need not hold either."""
    keys = tuple(map(headers.get, KEY_HEADERS))
    secrets.note_sent(keys)
    # AWS's header goes on from the key's id to a date and a signature, which vary.
    return hash(tuple(k.partition("/")[0] if k and k.startswith("AWS4-") else k for k in keys))
