"""The undo log on disk: the original of each path, written before the path is changed.

    STORE/lock                      held while anyone reads or changes the store
    STORE/RUN/alive                 held by a process and its forks, for as long as they live
    STORE/RUN/LAYER/KEY.json        an `OriginalPath`, with a file's `Copies` beside it

A layer's name begins with that of the layer around it.

All of a user's processes share the store, since two of them may change one file at the same time,
as xdist's workers do. The second process then copies the original that the first has saved, and
whichever finishes last restores the file.
"""

import hashlib
import json
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import NamedTuple

from pytest_llmfault._safety.text import plain
from pytest_llmfault._workspace import databases, descriptors, originals
from pytest_llmfault._workspace.guardian import start_guardian
from pytest_llmfault._workspace.locks import lock
from pytest_llmfault._workspace.originals import Copies, OriginalPath
from pytest_llmfault._workspace.other_writers import OtherWriters

# A killed run may have gone on writing to an open file for this long after it last touched the log.
# A later change is assumed to be the user's.
_LAST_WRITES_NS = 10 * 10**9
# Keep the unpatched `os.link`. Under an overlay the patched one falls back to copying, and reading
# a database would drop its locks.
_link = os.link


class _LogEntry(NamedTuple):
    layer: str
    key: str
    original: OriginalPath

    @property
    def copies(self) -> Copies:
        return Copies.at(self.layer, self.original.copies)


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the store. The last process to leave removes it, so no trace of a run remains."""
        path = os.path.join(self.folder, "lock")
        descriptor = lock(path, wait=True)
        if descriptor is None:
            raise TimeoutError(f"{path} stays locked")
        try:
            yield
        finally:
            with suppress(OSError):
                if os.listdir(self.folder) == ["lock"]:
                    os.unlink(path)
                    os.rmdir(self.folder)
            os.close(descriptor)

    def layers_with(self, key: str) -> list[str]:
        layers = (layer for run in _folders(self.folder) for layer in _folders(run))
        return [layer for layer in layers if os.path.exists(os.path.join(layer, key))]

    def recover(self, has_just_died: str = "") -> None:
        """Restores the files of the runs that were killed."""
        if not os.path.isdir(self.folder):
            return
        with self.locked():
            for run in _folders(self.folder):
                died_by = os.stat(run).st_mtime_ns + _LAST_WRITES_NS
                if (descriptor := lock(os.path.join(run, "alive"), wait=False)) is not None:
                    os.close(descriptor)
                    is_known = os.path.basename(run) == has_just_died
                    self.restore_run(run, unless_changed_after=None if is_known else died_by)

    def restore_run(self, run: str, unless_changed_after: int | None) -> None:
        entries = _read(_folders(run))
        if unless_changed_after is not None:
            entries = self._without_later_changes(entries, unless_changed_after)
        _, failed = self.restore(entries, overlays=(), ending=run)
        for path, error in failed.items():
            _say(f"{path} could not be restored yet, and its original is in {run}: {error}")
        if not failed:
            for layer in sorted(_folders(run), reverse=True):
                _delete(layer)
            shutil.rmtree(run, ignore_errors=True)

    def restore(
        self, entries: Collection[_LogEntry], overlays: Collection[str], ending: str
    ) -> tuple[set[str], dict[str, OSError]]:
        """Restores the entries. Returns the paths that had changed, and the failures.

        `ending` is a prefix of the folders of the layers that end now. If another layer has saved
        the same path, that layer will restore it. A folder is restored anyway, since the changes
        inside it may be only ours.
        """
        changed, failed = set(), {}
        # An inner layer's originals include the outer layer's changes, so the outer layer is
        # restored last.
        for layer in sorted({entry.layer for entry in entries}, reverse=True):
            done = []
            for entry in entries:
                original = entry.original
                if entry.layer != layer or original.overlay not in ("", *overlays):
                    continue
                is_shared = any(
                    not other.startswith(ending) for other in self.layers_with(entry.key)
                )
                if is_shared and not stat.S_ISDIR(original.mode):
                    continue
                try:
                    if originals.put_back(original, entry.copies):
                        changed.add(original.path)
                    done.append(original)
                except OSError as error:
                    failed[original.path] = error
            for original in reversed(done):
                with suppress(OSError):
                    originals.set_attributes(original)
        return changed, failed

    def _without_later_changes(self, entries: list[_LogEntry], after: int) -> list[_LogEntry]:
        """The entries whose paths the user has not changed since `after`.

        The others are not restored. A database and its journals count as one file.
        """
        newer = {
            databases.without_suffix(original.path)
            for _, _, original in entries
            if not stat.S_ISDIR(original.mode) and originals.last_change_ns(original.path) > after
        }
        untouched = []
        for entry in entries:
            if databases.without_suffix(entry.original.path) not in newer:
                untouched.append(entry)
            elif stat.S_ISREG(entry.original.mode) and not entry.original.overlay:
                self._set_aside(entry)
        return untouched

    def _set_aside(self, entry: _LogEntry) -> None:
        path = entry.original.path
        kept = os.path.join(self.folder, f"{entry.original.copies}-{os.path.basename(path)[-50:]}")
        _link_or_copy(entry.copies.content, kept)
        _say(
            f"{path} was not restored, since it was changed after the run had ended. "
            f"What it held before the run is in {kept}."
        )


class ProcessLog:
    """One process's part of the store. It exists on disk only once it is needed."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.name = uuid.uuid4().hex
        self.other_writers = OtherWriters()
        self._descriptors: set[int] = set()

    @property
    def folder(self) -> str:
        return os.path.join(self.store.folder, self.name)

    @property
    def exists(self) -> bool:
        return bool(self._descriptors)

    def open(self) -> None:
        if not self.exists:
            with self.store.locked():
                alive = lock(os.path.join(self.folder, "alive"), wait=False)
            guardian = start_guardian(self.store.folder, self.name)
            self._descriptors = {fd for fd in (alive, guardian) if fd is not None}
            descriptors.ours.update(self._descriptors)

    def mark_alive(self) -> None:
        with suppress(OSError):
            os.utime(self.folder)

    def close(self, unless_changed_after: int | None = None) -> None:
        """Restores whatever its layers still hold."""
        if self.exists:
            with self.store.locked():
                self.store.restore_run(self.folder, unless_changed_after)
                descriptors.ours.difference_update(self._descriptors)
                while self._descriptors:
                    os.close(self._descriptors.pop())


class Layer:
    """The originals of what was changed during one part of a run, such as a scenario."""

    def __init__(self, run: ProcessLog, outer: "Layer | None" = None) -> None:
        self.run = run
        self.outer = outer
        self.name: str = f"{outer.name if outer else ''}{uuid.uuid4().hex[:12]}-"
        self.saved: dict[str, OriginalPath] = {}  # by path, and only what this process saved
        self._by_inode: dict[tuple[int, int], OriginalPath] = {}

    @property
    def folder(self) -> str:
        return os.path.join(self.run.folder, self.name)

    def save(self, path: str, *, is_database: bool = False, overlay: str = "") -> None:
        self.run.open()
        with self.run.store.locked():
            os.makedirs(self.folder, exist_ok=True)
            self.run.mark_alive()
            key = self._key(path, overlay)
            if others := self.run.store.layers_with(key):
                original = _load(others[0], key)
                self._take_copies(original, others[0])
            else:
                if not overlay and not self._holder_of(path):
                    self.run.other_writers.require_none(path)
                original = replace(self._copy(path, is_database), overlay=overlay)
            self._write(key, original)

    def restore(self, overlays: Collection[str], *, postpone: Collection[str] = ()) -> set[str]:
        """Returns the paths that had changed. The outer layer gets what cannot be restored yet."""
        assert self.outer
        self.run.mark_alive()
        if not self._with_inner_layers():
            return set()
        around = {path for postponed in postpone for path in _with_folders(postponed)}
        with self.run.store.locked():
            layers = self._with_inner_layers()
            found = _read(layers)

            def must_wait(entry: _LogEntry, blocked: Collection[str]) -> bool:
                path = entry.original.path
                return path in around or any(
                    enclosing in blocked for enclosing in _with_folders(path)
                )

            due = [entry for entry in found if not must_wait(entry, postpone)]
            changed, failed = self.run.store.restore(due, overlays, ending=self.folder)
            for entry in found:
                original = entry.original
                if original.overlay not in ("", *overlays):
                    continue
                if must_wait(entry, postpone) or must_wait(entry, failed):
                    self.outer._take_over(original, entry.layer)
                elif not original.is_database and self._is_ours_alone(entry):
                    self.run.other_writers.note_restored(original.path)
            for layer in sorted(layers, reverse=True):
                _delete(layer)
        return changed

    def _is_ours_alone(self, entry: _LogEntry) -> bool:
        is_shared = self.run.store.layers_with(entry.key) != [entry.layer]
        return not is_shared and not self._holder_of(entry.original.path)

    def apply(self, overlay: str) -> None:
        """Puts back the entries saved under this overlay's name, without deleting them."""
        with self.run.store.locked():
            self.run.store.restore(_read([self.folder]), [overlay], ending=self.folder)

    def _with_inner_layers(self) -> list[str]:
        """The folders of this layer and of its inner layers, which a killed fork leaves behind."""
        with suppress(OSError):
            return [
                folder for folder in _folders(self.run.folder) if folder.startswith(self.folder)
            ]
        return []

    def _holder_of(self, path: str) -> "Layer | None":
        """The nearest outer layer that has changed the path."""
        holder = self.outer
        while holder and path not in holder.saved:
            holder = holder.outer
        return holder

    def _key(self, path: str, overlay: str) -> str:
        """The entry's file name, which is equal for layers that began with the same original."""
        holder = self._holder_of(path)
        identity = ascii((path, overlay, holder.name if holder else ""))
        return f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"

    def _copy(self, path: str, is_database: bool) -> OriginalPath:
        if (status := originals.status_of(path)) is None:
            return OriginalPath(path)
        inode = status.st_dev, status.st_ino
        if status.st_nlink > 1 and inode in self._by_inode:
            # It may have been changed under its other name already.
            return replace(self._by_inode[inode], path=path)
        times = status.st_atime_ns, status.st_mtime_ns
        original = OriginalPath(path, status.st_mode, (status.st_uid, status.st_gid), times, inode)
        if stat.S_ISDIR(status.st_mode):
            return original
        if stat.S_ISLNK(status.st_mode):
            return replace(original, link_target=os.readlink(path))
        original = replace(original, copies=uuid.uuid4().hex)
        copies = Copies.at(self.folder, original.copies)
        if stat.S_ISREG(status.st_mode):
            version = originals.version_of(path, os.stat(self.run.folder).st_mtime_ns)
            is_database = self._copy_content(path, copies.content, version, is_database)
            original = replace(original, version=version, is_database=is_database)
        with suppress(OSError):  # The store may be on another file system.
            _link(path, copies.hard_link)
        self._by_inode[inode] = original
        return original

    def _copy_content(self, path: str, copy: str, version: str, is_database: bool) -> bool:
        """Returns whether SQLite made the copy. A large file is copied only once in a run."""
        earlier = os.path.join(
            self.run.folder, f"{version}.{'database' if is_database else 'file'}"
        )
        if version and os.path.exists(earlier):
            _link_or_copy(earlier, copy)
            return is_database
        if is_database and not databases.copy(path, copy):
            return self._copy_content(path, copy, version, is_database=False)
        if not is_database:
            shutil.copyfile(path, copy)
        if version:
            _link_or_copy(copy, earlier)
        return is_database

    def _take_over(self, original: OriginalPath, layer: str) -> None:
        if original.path not in self.saved:
            os.makedirs(self.folder, exist_ok=True)
            self._take_copies(original, layer)
            self._write(self._key(original.path, original.overlay), original)

    def _take_copies(self, original: OriginalPath, layer: str) -> None:
        old, new = Copies.at(layer, original.copies), Copies.at(self.folder, original.copies)
        for source, target in (old.content, new.content), (old.hard_link, new.hard_link):
            if os.path.exists(source) and not os.path.exists(target):
                _link_or_copy(source, target)

    def _write(self, key: str, original: OriginalPath) -> None:
        """An entry appears whole or not at all, and only after its copies."""
        draft = os.path.join(self.folder, "draft")
        with open(draft, "w", encoding="ascii") as file:
            json.dump(asdict(original), file)
        os.replace(draft, os.path.join(self.folder, key))
        self.saved[original.path] = original


def _delete(layer: str) -> None:
    """Deletes the entries first, so that a kill never leaves an entry without its copies."""
    for name in sorted(os.listdir(layer), key=lambda name: not name.endswith(".json")):
        os.unlink(os.path.join(layer, name))
    os.rmdir(layer)


def _folders(parent: str) -> list[str]:
    with os.scandir(parent) as entries:
        return [entry.path for entry in entries if entry.is_dir()]


def _read(layers: Collection[str]) -> list[_LogEntry]:
    """Outer layers come first, and within each a folder comes before what is in it."""
    found = [
        _LogEntry(layer, key, _load(layer, key))
        for layer in layers
        for key in os.listdir(layer)
        if key.endswith(".json")
    ]
    return sorted(found, key=lambda entry: (entry.layer, entry.original.path))


def _load(layer: str, key: str) -> OriginalPath:
    with open(os.path.join(layer, key), encoding="ascii") as file:
        fields = json.load(file)
    for pair in ("owner", "times", "inode"):
        fields[pair] = tuple(fields[pair])
    return OriginalPath(**fields)


def _with_folders(path: str) -> Iterator[str]:
    yield path
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def _link_or_copy(source: str, target: str) -> None:
    try:
        _link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(source, target)


def _say(text: str) -> None:
    print(f"llmfault: {plain(text)}", file=sys.__stderr__)
