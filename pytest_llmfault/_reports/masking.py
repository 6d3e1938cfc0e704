"""Users' text and values, as a report stores them."""

import os
import re
from collections.abc import Callable

from pytest_llmfault._model.keys import DUMMY_KEY, KEY_VARIABLES
from pytest_llmfault._reports.safe_text import printable

_SHORTEST_KEY = 8  # anything shorter is a placeholder such as "test", which is also a word
_KEY_START = 16  # enough to know a key by, if a message has cut it short
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Mask:
    """Makes text safe as `plain` does, and hides the keys that the environment has held."""

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._pattern: re.Pattern[str] | None = None
        self.learn()

    def learn(self) -> None:
        """Looks at the environment again. A key stays hidden after it has left it."""
        values = (os.environ.get(name, "").strip() for names in KEY_VARIABLES for name in names)
        keys = {value for value in values if len(value) >= _SHORTEST_KEY} - {DUMMY_KEY}
        if not keys <= self._keys:
            self._keys |= keys
            whole = [re.escape(key) for key in sorted(self._keys, key=len, reverse=True)]
            starts = [re.escape(key[:_KEY_START]) + r"[\w+/=-]*" for key in self._keys]
            self._pattern = re.compile("|".join(whole + starts))

    def text(self, text: str, limit: int = 2000) -> str:
        """At most `limit` characters, in which only a line break is not printable."""
        # The margin keeps a key that spans the limit long enough to be recognised.
        text = text[: limit + 200]
        if self._pattern:
            text = self._pattern.sub("***", text)
        text = "\n".join(map(printable, text.replace("\r\n", "\n").split("\n")))
        return text if len(text) <= limit else f"{text[: limit - 3]}..."

    def value(self, value: object, limit: int = 2000, show: Callable[[object], str] = repr) -> str:
        """A string as it is, and anything else as its `repr`, less what differs between runs."""
        try:
            shown = value if isinstance(value, str) else _ADDRESS.sub("", show(value))
        except Exception:
            shown = f"<{type(value).__name__}>"
        return self.text(shown, limit)
