"""Tells which findings of `check`, `verify` and the audit a baseline accepts."""

import linecache
import os
from collections.abc import Callable
from pathlib import Path

from pytest_llmfault._analysis.attempts import fault_met
from pytest_llmfault._model.code import Site
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._reports.baseline import Baseline, BaselineKey, Searched, Sighting, code_of
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._safety.text import plain
from pytest_llmfault._specs.defaults.conduct import UNEXPECTED_ERROR

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def portable(site: Site, root: Path) -> Site:
    """Names the site's file in the same way on every machine."""
    try:
        file = Path(os.path.relpath(site.file, root) if os.path.isabs(site.file) else site.file)
    except ValueError:  # The file is on another drive.
        file = Path(Path(site.file).name)
    return site._replace(file=file.as_posix())


def callers_of(breach: Finding, root: Path, is_test: Callable[[Site], bool]) -> tuple[str, ...]:
    """The application's functions that lead to the breach's line. Many may share one wrapper."""
    blamed = [site for site in breach.path if _LIBRARY_FOLDERS.isdisjoint(Path(site.file).parts)]
    sending = (
        [frame.site for frame in attempt.path if frame.role == "application"]
        for attempt in reversed(breach.attempts)
    )
    path = next((each for each in (blamed, *sending) if each[-1:] == [breach.site]), blamed)
    start = next((index for index, site in enumerate(path) if is_test(site)), 0)
    # Comprehensions have frames of their own in some Pythons only.
    named = (site for site in path[start:] if not is_test(site) and site.function[:1] != "<")
    functions = dict.fromkeys(_function(site, root) for site in named)
    if breach.site:
        functions.pop(_function(breach.site, root), None)
    return tuple(functions)


def _function(site: Site, root: Path) -> str:
    return plain(f"{portable(site, root).file}::{site.function}")


class KnownFindings:
    """Judges findings by a baseline, and notes those that it accepts. An update accepts all."""

    def __init__(self, baseline: Baseline, root: Path, *, updates: bool) -> None:
        self._baseline, self._root, self._updates = baseline, root, updates
        self.begin("")

    def begin(self, test: str, function: str = "") -> None:
        """`function` is the test's own, which is no part of the application."""
        self._test, self._function = plain(test), function
        self.searched = Searched()

    def note_search(self, finder: str) -> None:
        self.searched.tests.add((finder, self._test))

    def accepts(
        self, finder: str, record: Record, breach: Finding, *, any_fault: bool = False
    ) -> bool:
        met = () if any_fault else filter(None, map(fault_met, breach.attempts))
        faults = frozenset(fault.kind for fault in met)
        seen = Sighting(self._bug(finder, record, breach), faults, self._test)
        if is_known := self._updates or self._baseline.accepts(seen):
            self.searched.sightings.append(seen)
        return is_known

    def accepts_case(self, finder: str, case: Case) -> bool:
        """For a finding that compares several runs, and so is in no run's verdict."""
        return case.fails and self.accepts(finder, case.record, case.finding)

    def _bug(self, finder: str, record: Record, breach: Finding) -> BaselineKey:
        if (site := breach.site) is None:
            # The rule alone would accept every such finding of the project.
            file, _, name = self._test.partition("::")
            return BaselineKey(file, name, "", breach.rule, "", finder, ())
        linecache.checkcache(site.file)
        errors = (call.raised for call in record.calls if call.number == breach.call)
        error = next(errors, None) if breach.rule == UNEXPECTED_ERROR.id else None
        return BaselineKey(
            plain(portable(site, self._root).file),
            plain(site.function),
            code_of(linecache.getline(site.file, site.line)),
            breach.rule,
            "" if error is None else plain(error.name),
            finder,
            callers_of(breach, self._root, self._is_test),
        )

    def _is_test(self, site: Site) -> bool:
        return site.function == self._function
