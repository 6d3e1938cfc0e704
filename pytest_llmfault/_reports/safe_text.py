"""Makes users' text safe to show."""

import os
import re

from pytest_llmfault._model.keys import DUMMY_KEY, KEY_VARIABLES

# A key may follow an escape such as \n, where there is no word boundary.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"
_KEY = re.compile(
    _START + r"(sk-|gsk_|xai-|hf_|pplx-|AIza|AKIA|(?i:bearer |api[-_]?key[\"']?\s*[=:]\s*[\"']?))"
    r"[\w-]{16,}(?:\.[\w-]+)*",
    re.ASCII,
)


def plain(text: str) -> str:
    """One line that cannot steer a terminal, break JUnit's XML or give away an API key."""
    for name in (name for names in KEY_VARIABLES for name in names):
        # Anything shorter is a placeholder such as "test", which is also a word.
        if len(key := os.environ.get(name, "").strip()) >= 8 and key != DUMMY_KEY:
            text = text.replace(key, "***")
    return printable(text)


def printable(text: str) -> str:
    """`plain`, but masking only the keys that their shape gives away."""
    text = _KEY.sub(r"\1***", text)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
