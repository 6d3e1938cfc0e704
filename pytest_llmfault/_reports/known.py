"""Tells which findings a baseline accepts, for `check`, `verify`, the audit and the sweep."""

import linecache
import os
from collections.abc import Callable
from pathlib import Path

from pytest_llmfault._analysis.attempts import fault_met
from pytest_llmfault._model.code import Site
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.owners import Owners
from pytest_llmfault._reports.baseline import (
    Baseline,
    BaselineEntry,
    BaselineKey,
    Searched,
    code_of,
)
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._reports.stored import is_in_a_library
from pytest_llmfault._safety.text import plain
from pytest_llmfault._specs.defaults.behaviour import UNEXPECTED_ERROR


def portable(site: Site, root: Path) -> Site:
    """Names the site's file in the same way on every machine."""
    owner = Owners().of(site.file)
    if owner.is_the_users and owner.short_name:
        return site._replace(file=owner.short_name)
    try:
        file = Path(os.path.relpath(site.file, root) if os.path.isabs(site.file) else site.file)
    except ValueError:  # The file is on another drive.
        file = Path(Path(site.file).name)
    return site._replace(file=file.as_posix())


def baseline_key(
    finding: Finding,
    record: Record,
    *,
    finder: str,
    root: Path,
    is_test: Callable[[Site], bool],
    default_site: Site,
) -> BaselineKey:
    """The key under which a baseline stores a finding. Users' files hold these, so none may change.

    A finding with no line of the application is stored at `default_site`, since its rule alone
    would accept every such finding of the project.
    """
    if finding.site is None:
        place, code = default_site, ""
    else:
        linecache.checkcache(finding.site.file)
        place = portable(finding.site, root)
        code = code_of(linecache.getline(finding.site.file, finding.site.line))
    error, callers = _error_name(finding, record), _callers(finding, root, is_test)
    if finding.site is None and finder != "sweep":
        # Here `default_site` names one test, which is narrow enough. A sweep's names a whole file.
        error, callers = "", ()
    file, function = plain(place.file), plain(place.function)
    return BaselineKey(file, function, code, finding.rule, plain(error), finder, callers)


def _error_name(finding: Finding, record: Record) -> str:
    """The exception that reached the caller, which may wrap the one that is the bug.

    A sweep's finding belongs to no call, and is stored under the bug's own exception.
    """
    if finding.rule != UNEXPECTED_ERROR.id:
        return ""
    raised = next((call.raised for call in record.calls if call.number == finding.call), None)
    return raised.name if raised else finding.error


def _callers(finding: Finding, root: Path, is_test: Callable[[Site], bool]) -> tuple[str, ...]:
    """The application's functions that lead to the finding's line. Many may share one wrapper."""
    blamed = [site for site in finding.path if not is_in_a_library(site)]
    sending = (
        [frame.site for frame in attempt.path if frame.role == "application"]
        for attempt in reversed(finding.attempts)
    )
    path = next((sites for sites in (blamed, *sending) if sites[-1:] == [finding.site]), blamed)
    start = next((index for index, site in enumerate(path) if is_test(site)), 0)
    # Comprehensions have frames of their own in some Pythons only.
    named = (site for site in path[start:] if not is_test(site) and site.function[:1] != "<")
    functions = dict.fromkeys(_function(site, root) for site in named)
    if finding.site:
        functions.pop(_function(finding.site, root), None)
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

    def covers(self, found: BaselineEntry) -> bool:
        return self._updates or self._baseline.accepts(found)

    def accepts(
        self, finder: str, record: Record, finding: Finding, *, any_fault: bool = False
    ) -> bool:
        file, _, name = self._test.partition("::")
        key = baseline_key(
            finding,
            record,
            finder=finder,
            root=self._root,
            is_test=self._is_test,
            default_site=Site(file, 0, name),
        )
        met = () if any_fault else filter(None, map(fault_met, finding.attempts))
        found = BaselineEntry(key, frozenset(fault.kind for fault in met), self._test)
        if is_known := self.covers(found):
            self.searched.found.append(found)
        return is_known

    def accepts_case(self, finder: str, case: Case) -> bool:
        """For a finding that compares several runs, and so is in no run's verdict."""
        return case.fails and self.accepts(finder, case.record, case.finding)

    def _is_test(self, site: Site) -> bool:
        """Other functions in the test's file count as callers, and stored keys list them."""
        return site.function == self._function
