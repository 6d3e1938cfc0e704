"""What the user has named as the subject of an audit."""

import itertools
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from pytest_llmfault._audit.startup import Unauditable
from pytest_llmfault._subjects.web.requests import RequestTemplate


@dataclass(frozen=True, kw_only=True)
class NamedSubject:
    """What to audit, and how it is called. It has either a `path` or a `command`.

    Any text in `args`, `body`, `headers`, `command` and `stdin` may hold `{prompt}`.
    """

    path: str = ""  # `module:name`, where both parts may have dots
    folder: str = ""  # where the module is imported from, if not from the working folder
    args: list[Any] | dict[str, Any] | None = None  # positional arguments, or keywords
    route: str | None = None  # as in "POST /chat"
    body: Any = None  # a list or a dictionary to send as JSON, or a text to send as it is
    headers: Mapping[str, str] = field(default_factory=dict)
    is_web: bool = False  # It has turned out to be the factory of a web application.
    # Found by the audit, in place of `route` and `body`: those that come first, then the call's.
    requests: tuple[RequestTemplate, ...] = ()
    command: tuple[str, ...] = ()
    stdin: str | None = None
    server_port: int | None = None  # set if it is to ask our server

    @property
    def module(self) -> str:
        """Empty for a command."""
        return self.path.partition(":")[0]

    @property
    def name(self) -> str:
        """What reports call it. Baselines store this, so its form must not change."""
        if self.command:
            return shlex.join(self.command)
        return f"{self.path} {self.route}" if self.route else self.path

    @property
    def has_request(self) -> bool:
        """Whether it is to be called as a web application."""
        return bool(self.is_web or self.route or self.headers) or self.body is not None


def located(text: str) -> tuple[str, str]:
    """Returns `module:name`, and the folder to import it from if that is not the working one.

    A shell completes paths, so `pkg/app.py:name` is accepted too.
    """
    module, _, name = text.rpartition(":")
    folder = ""
    if module.endswith(".py"):
        path = PurePath(os.path.relpath(module)).with_suffix("")
        parts = list(itertools.takewhile(str.isidentifier, reversed(path.parts)))[::-1]
        if parts and len(parts) < len(path.parts):
            folder = str(path.parents[len(parts) - 1])
        module = ".".join(parts)
    if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        advice = []
        if script := next((part for part in text.split(":") if part.endswith(".py")), None):
            advice = [f"To audit a script, write: llmfault audit -- python {shlex.quote(script)}"]
        raise Unauditable(f"Cannot read {text!r} as a module and a name in it.", *advice)
    return f"{module}:{name}", folder
