"""Dummy API keys, so that an application can build its clients on a machine that has none."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

DUMMY_KEY = "llmfault-dummy-key"
# Each variable, and any other that the same SDK accepts in its place.
KEY_VARIABLES = (
    ("OPENAI_API_KEY",),
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
    ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    ("DEEPSEEK_API_KEY",),
    ("FIREWORKS_API_KEY",),
    ("GROQ_API_KEY",),
    ("MISTRAL_API_KEY",),
    ("OPENROUTER_API_KEY",),
    ("TOGETHER_API_KEY",),
    ("XAI_API_KEY",),
)
KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")


def key_digest(headers: Mapping[str, str]) -> int:
    """Tells one API key from another without keeping either."""
    return hash(tuple(map(headers.get, KEY_HEADERS)))


@contextmanager
def dummy_keys() -> Iterator[None]:
    # CI systems set a secret that is not available to the empty string.
    missing = {
        names[0]: os.environ.get(names[0])
        for names in KEY_VARIABLES
        if not any(map(os.environ.get, names))
    }
    os.environ.update(dict.fromkeys(missing, DUMMY_KEY))
    try:
        yield
    finally:
        for name, before in missing.items():
            if os.environ.get(name) == DUMMY_KEY:
                del os.environ[name]
                if before is not None:
                    os.environ[name] = before
