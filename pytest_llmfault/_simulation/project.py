"""The settings that all of a pytest session's runs share, and the listener to their events.

The plugin loads this module on every run, so it imports nothing of ours.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_llmfault._model.events import Record
    from pytest_llmfault._model.findings import Finding
    from pytest_llmfault._provider.outside import Confinement
    from pytest_llmfault._reports.findings import Case
    from pytest_llmfault._reports.known import KnownFindings
    from pytest_llmfault._reports.reach import Reach

# Each thing that a test must exercise, with the complaint to make, or None if it did.
Exercised = Mapping[Hashable, str | None]


class Listener:
    """Hears what the engine finds. This one does nothing about it."""

    def run_ended(self, record: Record, findings: list[Finding]) -> None:
        """A run is over, and `check` found this in it."""

    def case_found(self, case: Case) -> None:
        """`verify` has shrunk a broken rule."""

    def reach_measured(self, reach: Reach) -> None:
        """`verify` has ended its search."""

    def search_stopped(self) -> None:
        """`verify` has ended before it had tried everything."""

    def warned(self, finding: Finding) -> None:
        """A finding did not fail the test."""

    def defers(self, evidence: Exercised) -> bool:
        """Whether it will judge this evidence later, together with other examples' evidence."""
        return False


@dataclass(frozen=True, kw_only=True)
class Project:
    hosts: Mapping[str, str] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    record: str | None = None  # overrides each cassette's own record mode
    root: str | None = None  # holds the source of an installed application
    confinement: Confinement | None = None  # None lets the application reach anything
    known: KnownFindings | None = None  # set if there is a baseline
    min_reach: float = 0  # the percentage of its handlers that a search must reach
    listener: Listener = field(default_factory=Listener)


# A test may build an `LLMFault` by hand, and nothing could pass it these. The engine never looks
# here. It is a stack because pytest can run inside pytest.
_projects = [Project()]


def current_project() -> Project:
    return _projects[-1]


@contextmanager
def using(project: Project) -> Iterator[None]:
    _projects.append(project)
    try:
        yield
    finally:
        _projects.remove(project)


def host_mapping(text: str) -> tuple[str, str] | None:
    """Reads `host = provider` or `host:port = provider`."""
    host, _, provider = (part.strip() for part in text.partition("="))
    if len(host.split()) != 1 or "/" in host or not provider.replace("-", "_").isidentifier():
        return None
    return host.lower(), provider
