"""Reports each change to a file before it is made, using Python's audit events."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import Any, Protocol

import wrapt

from pytest_llmfault._clock import Patches
from pytest_llmfault._workspace import databases
from pytest_llmfault._workspace.audit_events import listen
from pytest_llmfault._workspace.descriptors import path_of

__tracebackhide__ = True

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_DBM_SUFFIXES = ("", ".db", ".dir", ".pag")


class Change(Enum):
    ENTRY = auto()  # The name is made, removed or renamed, or its mode, owner or times change.
    FILE_OBJECT = auto()  # The file is opened for writing, with `open`.
    CONTENT = auto()  # It is written in some other way.
    DATABASE = auto()  # SQLite opens it.


class Watcher(Protocol):
    def before(self, path: str, change: Change) -> None:
        """`path` is absolute, and none of its folders is a link. Raising stops the change."""

    def connected(self, connection: Any) -> None: ...


class _ThreadFlags(threading.local):
    is_paused = False


_this_thread = _ThreadFlags()
_watchers: list[Watcher] = []
_patches = Patches()


def watch(watcher: Watcher) -> None:
    _install_hook()
    _watchers[:] = [watcher]
    for name in {"mkfifo", "mknod"} & vars(os).keys():
        _patches.wrap(os, name, functools.partial(_announcing, _made_node))
    if os.open in os.supports_dir_fd:
        _patches.wrap(os, "open", functools.partial(_announcing, _opened_in_folder))
        os.supports_dir_fd.add(os.open)  # shutil and pathlib look for it there.
    for name in {"dbm.gnu", "dbm.ndbm"} & sys.modules.keys():
        _patch_dbm(sys.modules[name])


def stop_watching() -> None:
    _watchers.clear()
    _patches.undo()


@contextmanager
def unwatched() -> Iterator[None]:
    """Do not report this thread's changes inside the block, because we make them ourselves."""
    was_paused, _this_thread.is_paused = _this_thread.is_paused, True
    try:
        yield
    finally:
        _this_thread.is_paused = was_paused


@functools.cache
def _install_hook() -> None:
    for event, read in _EVENTS.items():
        listen(event, functools.partial(_announce, read))
    for name in ("dbm.gnu", "dbm.ndbm"):
        wrapt.register_post_import_hook(_patch_dbm, name)


def _announce(read: Callable[..., "_Changes"], /, *args: Any, **kwargs: Any) -> None:
    if _watchers and not _this_thread.is_paused:
        watcher = _watchers[0]
        with unwatched():
            found: list[tuple[str, Change]] = []
            # Bad arguments are ignored, since the operation itself will refuse them. Any other
            # error must stop the operation.
            with suppress(TypeError, ValueError, FileNotFoundError):
                found += read(*args, **kwargs)
            for path, change in found:
                watcher.before(path, change)


def _announcing(read: Callable[..., "_Changes"], original: Callable[..., Any]) -> Any:
    """Wraps a function for which Python raises no event, or one that says too little."""

    def call(*args: Any, **kwargs: Any) -> Any:
        _announce(read, *args, **kwargs)
        return original(*args, **kwargs)

    # Like a built-in, and unlike a function, a partial does not bind as a class's attribute.
    return functools.partial(call)


def _patch_dbm(module: Any) -> None:
    if _watchers:
        _patches.wrap(module, "open", functools.partial(_announcing, _opened_dbm))


_Changes = Iterator[tuple[str, Change]]


def _entry(path: Any, folder: int | None = None) -> str:
    """The absolute form of an argument. If it names a link, that is not followed."""
    if isinstance(path, int):
        return path_of(path)
    base = path_of(folder) if folder is not None and folder >= 0 else ""
    parent, name = os.path.split(os.path.join(base, os.fsdecode(path)).rstrip(os.sep))
    if name in ("", os.curdir, os.pardir):
        return os.path.realpath(os.path.join(parent, name))
    return os.path.join(os.path.realpath(parent), name)


def _target(path: Any, folder: int | None = None) -> str:
    return os.path.realpath(_entry(path, folder))


def _opened(path: Any, mode: str | None, flags: int) -> _Changes:
    if flags & _WRITING and not isinstance(path, int):
        yield _target(path), Change.FILE_OBJECT if mode else Change.CONTENT


def _opened_in_folder(path: Any, flags: int, mode: int = 0, *, dir_fd: Any = None) -> _Changes:
    if flags & _WRITING and dir_fd is not None:
        yield _target(path, dir_fd), Change.CONTENT


def _opened_dbm(path: Any, flag: str = "r", *_: object) -> _Changes:
    if not flag.startswith("r"):
        for suffix in _DBM_SUFFIXES:
            yield _target(os.fsdecode(path) + suffix), Change.CONTENT


def _made_node(path: Any, *_: object, dir_fd: int | None = None, **__: object) -> _Changes:
    return _named(path, dir_fd)


def _named(path: Any, folder: int | None = None) -> _Changes:
    yield _entry(path, folder), Change.ENTRY


def _attributes_changed(path: Any, folder: int | None = None) -> _Changes:
    """Reports both a link and its target, since the event does not say which of them changes."""
    yield _entry(path, folder), Change.ENTRY
    yield _target(path, folder), Change.ENTRY


def _renamed(source: Any, target: Any, source_folder: int, target_folder: int) -> _Changes:
    """Reports the old and new name of the path, and of everything inside it if it is a folder."""
    pending = [(_entry(source, source_folder), _entry(target, target_folder))]
    while pending:
        old, new = pending.pop()
        yield old, Change.ENTRY
        yield new, Change.ENTRY
        if os.path.isdir(old) and not os.path.islink(old):
            names = os.listdir(old)
            pending += ((os.path.join(old, name), os.path.join(new, name)) for name in names)


def _linked(source: Any, target: Any, source_folder: int, target_folder: int) -> _Changes:
    """Reports the source too, since it can then be changed through its new name."""
    yield from _attributes_changed(source, source_folder)
    yield from _named(target, target_folder)


def _written(path: Any) -> _Changes:
    yield _target(path), Change.CONTENT


def _bound(sock: object, address: object) -> _Changes:
    if isinstance(address, str | bytes) and address:
        yield from _named(address)


def _connecting(database: Any) -> _Changes:
    if path := databases.file_named(os.fsdecode(database)):
        yield _target(path), Change.DATABASE


def _connected(connection: Any) -> _Changes:
    _watchers[0].connected(connection)
    return iter(())


_EVENTS: dict[str, Callable[..., _Changes]] = {
    "open": _opened,
    "os.chflags": lambda path, flags: _attributes_changed(path),
    "os.chmod": lambda path, mode, folder: _attributes_changed(path, folder),
    "os.chown": lambda path, user, group, folder: _attributes_changed(path, folder),
    "os.link": _linked,
    "os.mkdir": lambda path, mode, folder: _named(path, folder),
    "os.remove": _named,
    "os.rename": _renamed,
    "os.rmdir": _named,
    "os.symlink": lambda source, target, folder: _named(target, folder),
    "os.truncate": lambda path, length: _written(path),
    "os.utime": lambda path, times, ns, folder: _attributes_changed(path, folder),
    "_winapi.CopyFile2": lambda source, target, flags: _written(target),
    "socket.bind": _bound,
    "sqlite3.connect": _connecting,
    "sqlite3.connect/handle": _connected,
}
