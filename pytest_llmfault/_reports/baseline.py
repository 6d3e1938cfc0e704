"""The file of known findings. docs/ci.md describes its format."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pytest_llmfault._analysis.wording import count
from pytest_llmfault._model.validation import check_choice
from pytest_llmfault._reports.folders import Folders, moved
from pytest_llmfault._safety.files import replace_file
from pytest_llmfault._safety.text import plain

VERSION = 2
MAX_BYTES = 10_000_000
_MARK = "llmfault_baseline"
_FINDERS = ("sweep", "check", "verify", "audit")
_TEXTS = ("file", "function", "code", "rule", "error", "found_by")
# Release 0.1.0, which wrote version 1, reported the second rule of each pair as the first.
_SPLIT_SINCE_VERSION_1 = {"retry-storm": "endless-loop", "wrong-answer": "context-leaked"}


class BadBaseline(Exception):
    """The message names the file and the cause."""


def code_of(line: str) -> str:
    """Normalises the spacing of a line of source, and masks any key in it."""
    return plain(" ".join(line.split()))


class BaselineKey(NamedTuple):
    """The fields that identify a finding, even after its line has moved."""

    file: str
    function: str
    code: str
    rule: str
    error: str
    # An accepted bug must still fail the test that was pasted to reproduce it, which uses `check`.
    found_by: str
    # The application's functions that lead there, the outermost first. None stands for any.
    callers: tuple[str, ...] | None


class Sighting(NamedTuple):
    bug: BaselineKey
    faults: frozenset[str]  # With none, the faults play no part in telling whether it is new.
    test: str


class Known(NamedTuple):
    faults: frozenset[str]
    test: str  # This test shows the bug, and only a run of it can tell that the bug is gone.


@dataclass
class Searched:
    """What a run saw, and where it would have seen more if there had been any."""

    sightings: list[Sighting] = field(default_factory=list)
    tests: set[tuple[str, str]] = field(default_factory=set)  # each a finder and a test
    swept_kinds: Collection[str] = ()


@dataclass(frozen=True)
class Baseline:
    """Its paths start from the run's root, as those of a sighting do."""

    entries: Mapping[BaselineKey, Known] = field(default_factory=dict)
    # Each entry that reading a version 1 file added, with the entry that the file holds.
    derived: Mapping[BaselineKey, BaselineKey] = field(default_factory=dict)

    def accepts(self, seen: Sighting) -> bool:
        listed = (self.entries[bug].faults for bug in self._covering(seen.bug))
        return any(not seen.faults or seen.faults & faults for faults in listed)

    def _covering(self, bug: BaselineKey) -> Iterator[BaselineKey]:
        return (each for each in (bug, bug._replace(callers=None)) if each in self.entries)

    def _as_written(self, bugs: Iterable[BaselineKey]) -> set[BaselineKey]:
        return {self.derived.get(bug, bug) for bug in bugs}

    def updated(self, searched: Searched, root: Path) -> "Baseline":
        """Adds what the run found, and drops what it looked for and did not find."""
        found: dict[BaselineKey, list[Sighting]] = {}
        for seen in searched.sightings:
            # An entry for any callers stays as it was written.
            found.setdefault(next(self._covering(seen.bug), seen.bug), []).append(seen)
        entries = {}
        for bug in {*self.entries, *found}:
            sightings, old = found.get(bug, []), self.entries.get(bug)
            tests = {seen.test for seen in sightings}
            faults = _fewest_faults(sightings)
            if old is None:
                entries[bug] = Known(faults, min(tests))
                continue
            faults |= old.faults - _ruled_out(bug, old, searched, is_seen=bool(tests))
            if tests:
                entries[bug] = Known(faults, old.test if old.test in tests else min(tests))
            elif _is_still_in_source(bug, root.resolve()) and (
                faults or _may_recur(bug, old, searched)
            ):
                entries[bug] = Known(faults, old.test)
        return Baseline(entries)

    def settle(
        self, searched: Searched, root: Path, path: Path, name: str, *, flag: str, updates: bool
    ) -> list[str]:
        """Writes the file if the run `updates` it, and says what became of the known findings."""
        after = self.updated(searched, root)
        gone = len(self._as_written(self.entries) - self._as_written(after.entries))
        if updates:
            after.write(path, root)
            added = len(after.entries.keys() - self.entries.keys())
            total = count(len(after.entries), "known finding")
            return [plain(f"Wrote {total} to {name}: {added} added, {gone} dropped.")]
        met = {next(self._covering(seen.bug)) for seen in searched.sightings if self.accepts(seen)}
        notes = [f"{name} accepted {count(len(met), 'known finding')}."] if met else []
        if gone:
            stale = f"{name} lists {count(gone, 'finding')} that this run no longer shows."
            notes.append(f"{stale} Add {flag} to tidy it.")
        return [*map(plain, notes)]

    @classmethod
    def read(
        cls, path: Path, root: Path | None = None, flag: str = "--llmfault-update-baseline"
    ) -> "Baseline":
        try:
            with path.open("rb") as file:
                document = _document(file.read(MAX_BYTES + 1))
            entries = _entries(document, Folders(path, root or path.parent))
            return _from_version_1(entries) if document[_MARK] == 1 else cls(entries)
        except FileNotFoundError:
            cause = f"it does not exist. Add {flag} to write it."
        except OSError as error:
            cause = f"{error.strerror}."
        except ValueError as error:
            cause = str(error)
        raise BadBaseline(plain(f"The baseline {path} cannot be read: {cause}"))

    def write(self, path: Path, root: Path | None = None) -> None:
        folders = Folders(path, root or path.parent)
        entries = dict(_moved(*e, folders.root, folders.written) for e in self.entries.items())
        findings = []
        for bug in sorted(entries, key=lambda bug: (*bug[:-1], bug.callers or ())):
            known = entries[bug]
            findings.append({**bug._asdict(), "faults": sorted(known.faults), "test": known.test})
            if not bug.error:
                del findings[-1]["error"]
            if bug.callers is None:
                del findings[-1]["callers"]
        text = json.dumps({_MARK: VERSION, "findings": findings}, indent=2, ensure_ascii=False)
        try:
            replace_file(path, f"{text}\n".encode())
        except OSError as error:
            raise BadBaseline(f"The baseline {path} was not written: {error.strerror}.") from None


def _fewest_faults(sightings: Iterable[Sighting]) -> frozenset[str]:
    """Enough faults to accept each sighting. Of several in one finding, some may be innocent."""
    faults: set[str] = set()
    for kinds in sorted((sorted(seen.faults) for seen in sightings), key=lambda k: (len(k), k)):
        if faults.isdisjoint(kinds):
            faults.update(kinds)
    return frozenset(faults)


def _ruled_out(
    bug: BaselineKey, old: Known, searched: Searched, *, is_seen: bool
) -> frozenset[str]:
    """The faults of an entry that this run would have seen again, if they still caused it."""
    if (bug.found_by, old.test) not in searched.tests:
        return frozenset()
    if bug.found_by == "sweep":
        return frozenset(searched.swept_kinds)
    # Other tests, which did not run, may have brought some of the faults.
    return frozenset() if is_seen else old.faults


def _may_recur(bug: BaselineKey, old: Known, searched: Searched) -> bool:
    """An entry of `verify` has no faults if only a drawn scenario showed it, which is chance."""
    was_drawn = bug.found_by == "verify" and not old.faults
    return was_drawn or (bug.found_by, old.test) not in searched.tests


def _is_still_in_source(bug: BaselineKey, root: Path) -> bool:
    return not bug.code or _may_hold(root / bug.file, bug.code)


def _may_hold(file: Path, code: str) -> bool:
    try:
        lines = file.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return os.path.exists(file)  # A file that cannot be read may still hold it.
    return any(code in code_of(line) for line in lines)


def _start_of(bug: BaselineKey, folders: Folders) -> Path:
    """The folder that the paths of a stored entry start from."""
    found = list(folders.holding(bug.file))
    if len(found) > 1:
        found.sort(key=lambda pair: not _may_hold(pair[1], bug.code))
    return found[0][0] if found else folders.written


def _moved(bug: BaselineKey, known: Known, start: Path, to: Path) -> tuple[BaselineKey, Known]:
    callers = bug.callers and tuple(moved(each, start, to) for each in bug.callers)
    return (
        bug._replace(file=moved(bug.file, start, to), callers=callers),
        known._replace(test=moved(known.test, start, to)),
    )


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


def _entries(document: Any, folders: Folders) -> dict[BaselineKey, Known]:
    if not isinstance(document, dict) or _MARK not in document:
        raise ValueError(f"it has no {_MARK!r} key, so it is some other file.")
    if document[_MARK] not in range(1, VERSION + 1):
        raise ValueError(
            f"its format is version {document[_MARK]!r}, and this release reads up to {VERSION}."
        )
    if not isinstance(document.get("findings"), list):
        raise ValueError("'findings' must be a list.")
    entries: dict[BaselineKey, Known] = {}
    for number, entry in enumerate(document["findings"], 1):
        try:
            bug, known = _entry(entry)
        except ValueError as error:
            raise ValueError(f"finding {number}: {error}") from None
        bug, known = _moved(bug, known, _start_of(bug, folders), folders.root)
        twin = entries.get(bug, known)  # A merge may have left the same bug in the file twice.
        entries[bug] = Known(twin.faults | known.faults, twin.test)
    return entries


def _from_version_1(entries: Mapping[BaselineKey, Known]) -> Baseline:
    """An entry under a rule that has since been split may mean either part, so it becomes two.

    An update drops the part that the entry's test does not show.
    """
    derived = {
        bug._replace(rule=_SPLIT_SINCE_VERSION_1[bug.rule]): bug
        for bug in entries
        if bug.rule in _SPLIT_SINCE_VERSION_1
    }
    return Baseline({**{new: entries[old] for new, old in derived.items()}, **entries}, derived)


def _entry(entry: Any) -> tuple[BaselineKey, Known]:
    if not isinstance(entry, dict):
        raise ValueError("it must be an object.")
    for name in entry:
        check_choice("key", name, (*BaselineKey._fields, *Known._fields))
    given = {"error": "", "found_by": "sweep", **entry}
    for name in (*_TEXTS, "test"):
        if not isinstance(given.get(name), str):
            raise ValueError(f"{name!r} must be a string.")
    check_choice("found_by", given["found_by"], _FINDERS)
    faults, callers = given.get("faults"), given.get("callers")
    if not _is_list_of_text(faults):
        raise ValueError("'faults' must be a list of fault kinds.")
    if callers is not None and not _is_list_of_text(callers):
        raise ValueError("'callers' must be a list of functions, such as 'app.py::ask'.")
    given["code"] = code_of(given["code"])
    given["file"] = given["file"].replace("\\", "/")
    # An earlier release may have masked less than this one does.
    texts = {name: plain(given[name].strip()) for name in (*_TEXTS, "test")}
    test = texts.pop("test")
    callers = None if callers is None else tuple(c.replace("\\", "/").strip() for c in callers)
    return BaselineKey(**texts, callers=callers), Known(frozenset(given["faults"]), test)


def _is_list_of_text(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)
