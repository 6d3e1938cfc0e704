"""The file of known findings. docs/ci.md describes its format."""

import json
import os
import site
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


class BaselineEntry(NamedTuple):
    """A finding as a baseline lists it, or as a run would have it listed."""

    key: BaselineKey
    faults: frozenset[str]  # If a run's finding has none, it is known whatever faults are listed.
    test: str  # This test shows the bug, and only a run of it can tell that the bug is gone.

    def to_data(self) -> list[Any]:
        """The entry as JSON's values, for an xdist worker to send."""
        return [self.key, sorted(self.faults), self.test]

    @classmethod
    def from_data(cls, data: list[Any]) -> "BaselineEntry":
        (*texts, callers), faults, test = data
        return cls(BaselineKey._make([*texts, tuple(callers)]), frozenset(faults), test)


@dataclass
class Searched:
    """What a run found, and where it looked."""

    found: list[BaselineEntry] = field(default_factory=list)
    tests: set[tuple[str, str]] = field(default_factory=set)  # each a finder and a test
    swept_kinds: Collection[str] = ()


@dataclass(frozen=True)
class Baseline:
    """Its paths start from the run's root, as do the paths of what the run finds."""

    entries: Mapping[BaselineKey, BaselineEntry] = field(default_factory=dict)
    # Each key that reading a version 1 file added, with the key that the file holds.
    derived: Mapping[BaselineKey, BaselineKey] = field(default_factory=dict)

    def accepts(self, found: BaselineEntry) -> bool:
        listed = (self.entries[key].faults for key in self._covering(found.key))
        return any(not found.faults or found.faults & faults for faults in listed)

    def _covering(self, key: BaselineKey) -> Iterator[BaselineKey]:
        return (listed for listed in (key, key._replace(callers=None)) if listed in self.entries)

    def _as_written(self, keys: Iterable[BaselineKey]) -> set[BaselineKey]:
        return {self.derived.get(key, key) for key in keys}

    def updated(self, searched: Searched, root: Path) -> "Baseline":
        """Adds what the run found, and drops what it looked for and did not find."""
        found_by_key: dict[BaselineKey, list[BaselineEntry]] = {}
        for entry in searched.found:
            # An entry for any callers stays as it was written.
            found_by_key.setdefault(next(self._covering(entry.key), entry.key), []).append(entry)
        entries = {}
        for key in {*self.entries, *found_by_key}:
            found, old = found_by_key.get(key, []), self.entries.get(key)
            tests = {entry.test for entry in found}
            faults = _fewest_faults(found)
            if old is None:
                entries[key] = BaselineEntry(key, faults, min(tests))
                continue
            faults |= old.faults - _ruled_out(old, searched, is_seen=bool(tests))
            if tests:
                test = old.test if old.test in tests else min(tests)
                entries[key] = BaselineEntry(key, faults, test)
            elif _is_still_in_source(key, root.resolve()) and (faults or _may_recur(old, searched)):
                entries[key] = old._replace(faults=faults)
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
        met = {next(self._covering(entry.key)) for entry in filter(self.accepts, searched.found)}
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
        entries = [_moved(entry, folders.root, folders.written) for entry in self.entries.values()]
        entries.sort(key=lambda entry: (*entry.key[:-1], entry.key.callers or ()))
        findings = []
        for key, faults, test in entries:
            findings.append({**key._asdict(), "faults": sorted(faults), "test": test})
            if not key.error:
                del findings[-1]["error"]
            if key.callers is None:
                del findings[-1]["callers"]
        text = json.dumps({_MARK: VERSION, "findings": findings}, indent=2, ensure_ascii=False)
        try:
            replace_file(path, f"{text}\n".encode())
        except OSError as error:
            raise BadBaseline(f"The baseline {path} was not written: {error.strerror}.") from None


def _fewest_faults(found: Iterable[BaselineEntry]) -> frozenset[str]:
    """Enough faults to accept all that was found. Of a finding's faults, some may be innocent."""
    faults: set[str] = set()
    for kinds in sorted((sorted(entry.faults) for entry in found), key=lambda k: (len(k), k)):
        if faults.isdisjoint(kinds):
            faults.update(kinds)
    return frozenset(faults)


def _ruled_out(old: BaselineEntry, searched: Searched, *, is_seen: bool) -> frozenset[str]:
    """The faults with which this run would have seen the bug again, if they still caused it."""
    if (old.key.found_by, old.test) not in searched.tests:
        return frozenset()
    if old.key.found_by == "sweep":
        return frozenset(searched.swept_kinds)
    # Other tests, which did not run, may have brought some of the faults.
    return frozenset() if is_seen else old.faults


def _may_recur(old: BaselineEntry, searched: Searched) -> bool:
    """An entry of `verify` has no faults if only a drawn scenario showed it, which is chance."""
    was_drawn = old.key.found_by == "verify" and not old.faults
    return was_drawn or (old.key.found_by, old.test) not in searched.tests


def _is_still_in_source(key: BaselineKey, root: Path) -> bool:
    """The file of an installed package that is the user's is named from that package on."""
    folders = root, *map(Path, site.getsitepackages())
    return not key.code or any(_may_hold(folder / key.file, key.code) for folder in folders)


def _may_hold(file: Path, code: str) -> bool:
    try:
        lines = file.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return os.path.exists(file)  # A file that cannot be read may still hold it.
    return any(code in code_of(line) for line in lines)


def _start_of(key: BaselineKey, folders: Folders) -> Path:
    """The folder that the paths of a stored entry start from."""
    found = list(folders.holding(key.file))
    if len(found) > 1:
        found.sort(key=lambda pair: not _may_hold(pair[1], key.code))
    return found[0][0] if found else folders.written


def _moved(entry: BaselineEntry, start: Path, to: Path) -> BaselineEntry:
    key = entry.key
    callers = key.callers and tuple(moved(caller, start, to) for caller in key.callers)
    key = key._replace(file=moved(key.file, start, to), callers=callers)
    return BaselineEntry(key, entry.faults, moved(entry.test, start, to))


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


def _entries(document: Any, folders: Folders) -> dict[BaselineKey, BaselineEntry]:
    if not isinstance(document, dict) or _MARK not in document:
        raise ValueError(f"it has no {_MARK!r} key, so it is some other file.")
    if document[_MARK] not in range(1, VERSION + 1):
        raise ValueError(
            f"its format is version {document[_MARK]!r}, and this release reads up to {VERSION}."
        )
    if not isinstance(document.get("findings"), list):
        raise ValueError("'findings' must be a list.")
    entries: dict[BaselineKey, BaselineEntry] = {}
    for number, stored in enumerate(document["findings"], 1):
        try:
            entry = _entry(stored)
        except ValueError as error:
            raise ValueError(f"finding {number}: {error}") from None
        entry = _moved(entry, _start_of(entry.key, folders), folders.root)
        first = entries.get(entry.key, entry)  # A merge may have left one bug in the file twice.
        entries[entry.key] = first._replace(faults=first.faults | entry.faults)
    return entries


def _from_version_1(entries: Mapping[BaselineKey, BaselineEntry]) -> Baseline:
    """An entry under a rule that has since been split may mean either part, so it becomes two.

    An update drops the part that the entry's test does not show.
    """
    derived = {
        key._replace(rule=_SPLIT_SINCE_VERSION_1[key.rule]): key
        for key in entries
        if key.rule in _SPLIT_SINCE_VERSION_1
    }
    added = {new: entries[old]._replace(key=new) for new, old in derived.items()}
    return Baseline({**added, **entries}, derived)


def _entry(entry: Any) -> BaselineEntry:
    if not isinstance(entry, dict):
        raise ValueError("it must be an object.")
    for name in entry:
        check_choice("key", name, (*BaselineKey._fields, "faults", "test"))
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
    return BaselineEntry(BaselineKey(**texts, callers=callers), frozenset(given["faults"]), test)


def _is_list_of_text(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)
