"""Recognises secrets by their name, by their shape, or by their presence in the environment."""

import os
import re
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

_SHORTEST = 8  # Anything shorter is a placeholder such as "test", which is also a word.
_SHORTEST_WORD = _SHORTEST_TOKEN = 16
_OURS = "llmfault-"  # Our dummy keys start with this.
_TEMPLATES = (".dist", ".example", ".sample", ".template")

#: A key may follow an escape such as \n, \xa0 or %20, which leaves no word boundary.
KEY_START = (
    r"(?:(?<![A-Za-z0-9])|(?<=\\[abfnrtv])|(?<=\\x[0-9a-f]{2})|(?<=\\u[0-9a-fA-F]{4})"
    r"|(?<=\\U[0-9a-f]{8})|(?<=%[0-9A-F]{2}))"
)
#: Providers' keys start with one of these.
KEY_PREFIX = r"sk-|gsk_|xai-|hf_|pplx-|AIza|AKIA"

# These patterns read names in the form that `_words` gives them.
_CREDENTIAL = re.compile(
    r"(^|_)("
    r"(api|access|secret|private|embedding|subscription)_?key(_string)?"
    r"|(api|access|auth|authorization|bearer|refresh|session|security|ad)_?token"
    r"|authorization|secret|password|passwd|credentials?|connection_string"
    r")$|^token$"
)
_SUSPECT = re.compile(
    r"(key|token|secret|password|passwd|credentials?|auth|authorization|authentication|signature"
    r"|jwt|(^|_)sig|(^|_)pat)(_|$)"
)
_HARMLESS = re.compile(
    r"idempoten|cache|public"
    r"|_(dir|endpoint|file|header|limit|method|mode|name|path|prefix|sock|type|uri|url|usage)$"
)
_URL_PASSWORD = re.compile(r"://[^/@\s:]*:([^/@\s]+)@")

# The keys that the latest requests carried. They may come from a vault, and have no known shape.
sent: deque[str] = deque(maxlen=32)
_in_env_files: dict[str, str] = {}
_ASSIGNMENT = re.compile(
    r"""^\s*(?:export\s+)?(\w+)\s*=[ \t]*(["']?)(.*?)\2(?:\s+#.*)?\s*$""", re.M
)


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()


@lru_cache(maxsize=1024)
def is_credential(name: str) -> bool:
    """Whether a field, header or parameter of this name is sure to hold a secret."""
    return bool(_CREDENTIAL.search(_words(name)))


@lru_cache(maxsize=1024)
def may_be_credential(name: str) -> bool:
    """Whether the name suggests a secret, as `x-portkey-virtual-key` does, or `ticket_key`."""
    words = _words(name)
    return is_credential(name) or bool(_SUSPECT.search(words) and not _HARMLESS.search(words))


def is_distinctive(value: str) -> bool:
    """Whether the value is unlikely to occur by chance. Local servers take keys like "anything"."""
    return len(value) >= (_SHORTEST_WORD if value.isalpha() else _SHORTEST)


def looks_random(value: str) -> bool:
    """Whether the value has the length and the mix of characters of a generated token."""
    return len(value) >= _SHORTEST_TOKEN and all(re.search(c, value) for c in (r"\d", "[A-Za-z]"))


def note_sent(headers: Iterable[str | None]) -> None:
    """Remembers the keys in a request's credential headers, so that our output can hide them."""
    for header in filter(None, headers):
        _note(header.rpartition(" ")[2])  # without "Bearer"


def note_url(url: str, *, with_path: bool = False) -> None:
    """Remembers the credentials in a URL, since an application may quote one without the URL."""
    parts = urlsplit(url)
    in_query = [value for name, value in parse_qsl(parts.query) if is_credential(name)]
    in_path = parts.path.split("/") if with_path else []
    for part in (parts.username or "", parts.password or "", *in_query, *in_path):
        _note(unquote(part))


def _note(key: str) -> None:
    if key not in sent and looks_random(key) and not key.startswith(_OURS):
        sent.append(key)


def known() -> list[str]:
    return [*in_environment(), *_in_env_files, *sent.copy()]


def note_env_files() -> None:
    """Remembers the secrets in `.env` files, which settings may read without exporting them."""
    here = Path.cwd()
    variants = (file for file in here.glob(".env.*") if file.suffix not in _TEMPLATES)
    _in_env_files.clear()
    for file in (*(folder / ".env" for folder in (here, *here.parents)), *variants):
        with suppress(OSError):
            if file.is_file():
                found = _ASSIGNMENT.findall(file.read_text("utf-8-sig", errors="replace"))
                _in_env_files.update(_secrets_among({n.upper(): value for n, _, value in found}))


def in_env_files() -> Mapping[str, str]:
    """Each secret that `note_env_files` has found, with the name of its variable."""
    return _in_env_files


def in_environment() -> Mapping[str, str]:
    """Each secret that the environment holds now, with the name of its variable."""
    # A report asks once for each string, and decoding the whole environment each time is slow.
    stored = getattr(os.environ, "_data", os.environ)
    return _in_environment(tuple(stored.items()))


@lru_cache(maxsize=1)
def _in_environment(state: object) -> Mapping[str, str]:
    return _secrets_among(os.environ.copy())


def _secrets_among(variables: Mapping[str, str]) -> dict[str, str]:
    found = {}
    for name, value in variables.items():
        value = value.strip()
        if len(value) < _SHORTEST or value.startswith(_OURS):
            continue
        if "@" in value and (in_url := _URL_PASSWORD.search(value)):
            if is_distinctive(in_url[1]):
                found[in_url[1]] = name
        elif name.endswith("_API_KEY") or (
            # Some such variables name a file that holds the secret.
            may_be_credential(name) and is_distinctive(value) and not os.path.exists(value)
        ):
            found[value] = name
    return found
