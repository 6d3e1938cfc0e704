"""What the running pytest session tells every harness, those built by hand included.

The plugin loads this module on every run, so it imports nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_llmfault._model.errors import Finding
    from pytest_llmfault._model.events import Record

RECORD_MODES = ("none", "once", "new_episodes", "all")


class Project:
    def __init__(
        self,
        hosts: Mapping[str, str] | None = None,
        ignore: tuple[str, ...] = (),
        record: str | None = None,
    ) -> None:
        self.hosts = dict(hosts or {})
        self.ignore = ignore
        self.record = record
        # pytest's rootdir, where the source of an installed application is.
        self.root: str | None = None
        # While Hypothesis runs a test: what must be exercised by one example at least, each
        # with the complaint to make if none does, or None once one has.
        self.evidence: dict[Hashable, str | None] | None = None
        # Told of each finished run, with all that `check` found in it.
        self.observers: list[Callable[[Record, list[Finding]], None]] = []
        # Told of each rule that `verify` saw broken: the smallest run, a test to paste, and notes.
        self.on_case: Callable[[Record, Finding, str, tuple[str, ...]], None] | None = None
        # Told of each finding that `check` let pass as a warning.
        self.on_warning: Callable[[Finding], None] | None = None


# A stack, because pytest can run inside pytest.
projects = [Project()]


def host_mapping(text: str) -> tuple[str, str] | None:
    """Reads `host = provider` or `host:port = provider`."""
    host, _, provider = (part.strip() for part in text.partition("="))
    if len(host.split()) != 1 or "/" in host or not provider.replace("-", "_").isidentifier():
        return None
    return host.lower(), provider
