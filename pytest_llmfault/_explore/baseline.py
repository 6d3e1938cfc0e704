"""The file of known findings. docs/sweep.md describes its format."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pytest_llmfault._cassette.atomic import replace_file
from pytest_llmfault._explore.sweep_results import Problem, Swept, code_of
from pytest_llmfault._model.validation import check_choice
from pytest_llmfault._reports import plain

VERSION = 1
MAX_BYTES = 10_000_000
_MARK = "llmfault_baseline"


class BadBaseline(Exception):
    """The message names the file and the cause."""


class Bug(NamedTuple):
    """What identifies a finding, wherever its line has moved to."""

    file: str
    function: str
    code: str
    rule: str
    error: str

    @classmethod
    def of(cls, problem: Problem) -> "Bug":
        place = problem.place
        return cls(place.file, place.function, problem.code, problem.rule, problem.error)


class Known(NamedTuple):
    faults: frozenset[str]
    test: str  # one that shows it: only a sweep of that test can tell that it is gone


@dataclass(frozen=True)
class Baseline:
    entries: Mapping[Bug, Known] = field(default_factory=dict)

    def accepts(self, problem: Problem, fault: str) -> bool:
        known = self.entries.get(Bug.of(problem))
        return known is not None and fault in known.faults

    def updated(self, results: Sequence[Swept], kinds: Collection[str], root: Path) -> "Baseline":
        """With all that the sweep found, and without what it looked for in vain."""
        found = _found(results)
        whole = {
            plain(swept.test)
            for swept in results
            if not swept.shortfall and not any(run.outcome == "not judged" for run in swept.runs)
        }
        entries = {}
        for bug in {*self.entries, *found}:
            by_test = found.get(bug, {})
            faults = frozenset().union(*by_test.values())
            test = min(by_test, default="")
            if old := self.entries.get(bug):
                if not by_test and not _still_written(bug, root):
                    continue
                faults |= old.faults.difference(kinds if old.test in whole else ())
                test = old.test if old.test in by_test or not by_test else test
            if faults:
                entries[bug] = Known(faults, test)
        return Baseline(entries)

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        try:
            with path.open("rb") as file:
                return cls(_entries(_document(file.read(MAX_BYTES + 1))))
        except FileNotFoundError:
            cause = "it does not exist. Add --llmfault-update-baseline to write it."
        except OSError as error:
            cause = f"{error.strerror}."
        except ValueError as error:
            cause = str(error)
        raise BadBaseline(plain(f"The baseline {path} cannot be read: {cause}"))

    def write(self, path: Path) -> None:
        findings = [
            {
                **{
                    name: value for name, value in bug._asdict().items() if value or name != "error"
                },
                "faults": sorted(known.faults),
                "test": known.test,
            }
            for bug, known in sorted(self.entries.items())
        ]
        text = json.dumps({_MARK: VERSION, "findings": findings}, indent=2, ensure_ascii=False)
        try:
            replace_file(path, f"{text}\n".encode())
        except OSError as error:
            raise BadBaseline(f"The baseline {path} was not written: {error.strerror}.") from None


def _found(results: Iterable[Swept]) -> dict[Bug, dict[str, set[str]]]:
    """For each bug and each test that shows it, the faults that do."""
    found: dict[Bug, dict[str, set[str]]] = {}
    for swept in results:
        for run in swept.runs:
            for problem in run.problems:
                if not problem.is_warning:
                    by_test = found.setdefault(Bug.of(problem), {})
                    by_test.setdefault(plain(swept.test), set()).add(run.fault)
    return found


def _still_written(bug: Bug, root: Path) -> bool:
    try:
        lines = (root / bug.file).read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return False
    return any(bug.code in code_of(line) for line in lines)


def _document(data: bytes) -> Any:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 1_000_000} MB.")
    if not data.strip():
        raise ValueError("it is empty.")
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer. Run `git lfs pull`.")
    if b"\n<<<<<<< " in data:
        raise ValueError("it holds an unresolved merge conflict.")
    try:
        return json.loads(data)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text.") from None
    except RecursionError:
        raise ValueError("it is nested too deeply.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON, or is cut off ({error}).") from None


def _entries(document: Any) -> dict[Bug, Known]:
    if not isinstance(document, dict) or _MARK not in document:
        raise ValueError(f"it has no {_MARK!r} key, so it is some other file.")
    if document[_MARK] != VERSION:
        raise ValueError(
            f"its format is version {document[_MARK]!r}, and this release reads {VERSION}."
        )
    if not isinstance(document.get("findings"), list):
        raise ValueError("'findings' must be a list.")
    entries: dict[Bug, Known] = {}
    for number, entry in enumerate(document["findings"], 1):
        try:
            bug, known = _entry(entry)
        except ValueError as error:
            raise ValueError(f"finding {number}: {error}") from None
        twin = entries.get(bug, known)  # as a merge may leave
        entries[bug] = Known(twin.faults | known.faults, twin.test)
    return entries


def _entry(entry: Any) -> tuple[Bug, Known]:
    if not isinstance(entry, dict):
        raise ValueError("it must be an object.")
    for name in entry:
        check_choice("key", name, (*Bug._fields, *Known._fields))
    given = {"error": "", **entry}
    for name in (*Bug._fields, "test"):
        if not isinstance(given.get(name), str):
            raise ValueError(f"{name!r} must be a string.")
    faults = given.get("faults")
    if not isinstance(faults, list) or not all(isinstance(kind, str) for kind in faults):
        raise ValueError("'faults' must be a list of fault kinds.")
    given["code"] = code_of(given["code"])
    given["file"] = given["file"].replace("\\", "/")
    return Bug(*(given[name].strip() for name in Bug._fields)), Known(
        frozenset(faults), given["test"].strip()
    )
