"""The stored form of a finding, which a report holds and an xdist worker sends.

docs/reports.md describes it: add fields, and never change one. A report of an earlier release
lacks some fields, so whatever reads those uses `get`.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_llmfault._model.code import Site
from pytest_llmfault._model.findings import Bug, Finding
from pytest_llmfault._model.owners import Owners
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._safety.text import plain

_MOST_EVIDENCE = 40


def finding_data(
    finding: Finding,
    *,
    cases: int = 1,
    root: Path | None = None,
    make_safe: Callable[[str], str] = plain,
) -> Data:
    """`cases` is how often the run showed the bug. `make_safe` masks and escapes each text."""

    def site_data(site: Site | None) -> Data | None:
        if site is None:
            return None
        file = make_safe(Path(short_file(site.file, root)).as_posix())
        return {"file": file, "line": site.line, "function": make_safe(site.function)}

    entered_from, passed_through = _way_into_library(finding.path)
    return {
        "rule": finding.rule,
        "level": finding.level,
        "message": make_safe(finding.message),
        "expected": make_safe(finding.expected),
        "observed": make_safe(finding.observed),
        "fix": make_safe(finding.fix),
        "impact": finding.impact,
        "owner": make_safe(finding.owner),
        "error": make_safe(finding.error),
        "site": site_data(finding.site),
        "at": site_data(finding.at),
        "path": [site_data(site) for site in finding.path],
        "from": site_data(entered_from),
        "through": [make_safe(function) for function in passed_through],
        "call": finding.call,
        "attempts": [attempt.number for attempt in finding.attempts[:_MOST_EVIDENCE]],
        "cases": cases,
    }


def bug_of(finding: Data) -> Bug:
    """Reads back the `Finding.bug` of a stored finding."""
    at = finding.get("at") or finding["site"]
    site = Site(at["file"], at["line"], at["function"]) if at else None
    return Bug(finding["rule"], site, finding.get("error", ""))


def short_file(file: str, root: Path | None = None) -> str:
    """An installed file from its package on, and any other from the project's root."""
    return Owners().of(file).short_name or file.removeprefix(f"{root or Path.cwd()}{os.sep}")


def is_in_a_library(site: Site) -> bool:
    owner = Owners().of(site.file)
    return bool(owner.short_name) and not owner.is_the_users


def _way_into_library(path: Sequence[Site]) -> tuple[Site | None, list[str]]:
    """If a path ends in a library: the application's last line, and the functions in between."""
    entered_from, in_library = None, list(path)
    for index, site in enumerate(path):
        if not is_in_a_library(site):
            entered_from, in_library = site, list(path[index + 1 :])
    if not in_library:
        return None, []
    functions = (site.function for site in in_library[:-1] if not site.function.startswith("<"))
    return entered_from, list(dict.fromkeys(functions))
