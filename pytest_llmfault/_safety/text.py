"""Makes users' text safe to show. Our errors, terminal output and reports all pass through here."""

import re
from collections.abc import Iterable
from functools import lru_cache

from pytest_llmfault._safety import secrets
from pytest_llmfault._safety.showing import show
from pytest_llmfault._safety.urls import hide_in_urls

_KEY = re.compile(
    rf"{secrets.KEY_START}({secrets.KEY_PREFIX}|(?i:bearer |api[-_]?key[\"']?\s*[=:]\s*[\"']?))"
    r"[\w-]{16,}(?:\.[\w-]+)*",
    re.ASCII,
)
_KEY_START = 16  # This many characters identify a key that a message has cut short.


def plain(text: str) -> str:
    """Returns one line that cannot control a terminal, break JUnit's XML or reveal an API key."""
    return _escaped(masked(text))


def plain_lines(text: str) -> str:
    """Works as `plain` does, but keeps the line breaks."""
    return _escaped_lines(masked(text))


def masked(text: str, *, also: Iterable[str] = (), keep_prefix: bool = True) -> str:
    """The text with `***` for known secrets, whatever looks like a key, and parts of URLs."""
    text = hide_in_urls(text)
    if keys := frozenset((*secrets.known(), *also)):
        text = _pattern(keys).sub("***", text)
    return _KEY.sub(r"\1***" if keep_prefix else "***", text)


@lru_cache(maxsize=8)
def _pattern(keys: frozenset[str]) -> re.Pattern[str]:
    # A message may quote a key with its backslashes and quotes escaped, or cut it short.
    whole = sorted({*keys, *(repr(key)[1:-1] for key in keys)}, key=len, reverse=True)
    starts = [re.escape(key[:_KEY_START]) + r"[\w+/=-]*" for key in keys]
    return re.compile("|".join([*map(re.escape, whole), *starts]))


def _escaped(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _escaped_lines(text: str) -> str:
    return "\n".join(map(_escaped, text.replace("\r\n", "\n").split("\n")))


class SafeMessage(BaseException):
    """A base of the exceptions and warnings that users see, whose messages may quote anything."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(plain_lines(arg) if isinstance(arg, str) else arg for arg in args))


class Mask:
    """Makes text safe as `plain_lines` does, and hides the keys that the environment has held."""

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self.learn()

    def learn(self) -> None:
        """Reads the environment again. A key stays hidden after its variable has been removed."""
        self._keys.update(secrets.in_environment())

    def text(self, text: str, limit: int = 2000) -> str:
        """Returns at most `limit` characters, all printable apart from line breaks."""
        # The margin keeps a key that spans the limit long enough to be recognised.
        text = _escaped_lines(masked(text[: limit + 200], also=self._keys))
        return text if len(text) <= limit else f"{text[: limit - 3]}..."

    def value(self, value: object, limit: int = 2000) -> str:
        """Shows a string as it is, and anything else as `show` does."""
        is_text = issubclass(type(value), str)
        return self.text(str.__str__(value) if is_text else show(value), limit)
