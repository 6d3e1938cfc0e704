"""Describes trees of files, and runs code in a process that a test may kill."""

import contextlib
import functools
import gc
import os
import sqlite3
import stat
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

from pytest_llmfault._workspace import Workspace, is_overlaid, undo_log, use_overlay
from pytest_llmfault._workspace.process import process

FOLDERS = ("work", "home", "temporary", "elsewhere")
STORE = "home/.llmfault-undo"


def make_folders(root):
    for name in FOLDERS:
        (root / name).mkdir()
    return root


def tree(root):
    """Each path's type, mode and content. A file also has its time, and its other names."""
    found, names = {}, {}
    pending = sorted(Path(root).iterdir())
    while pending:
        status = (path := pending.pop()).lstat()
        name = str(path.relative_to(root))
        found[name] = [stat.filemode(status.st_mode)]
        if stat.S_ISLNK(status.st_mode):
            found[name].append(os.readlink(path))
        elif stat.S_ISDIR(status.st_mode):
            pending += sorted(path.iterdir())
        elif stat.S_ISREG(status.st_mode):
            names.setdefault(status.st_ino, set()).add(name)
            found[name] += path.read_bytes(), status.st_mtime_ns, names[status.st_ino]
    return found


def make_database(path, mode="delete"):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(f"pragma journal_mode = {mode}")
        database.execute("create table replies (text)")
        database.execute("insert into replies values ('real')")
    return path


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return [text for (text,) in database.execute("select text from replies")]


def start(root, work, *, guardian=False):
    """Runs `work` in a fork whose working, home and temporary folders lie in `root`."""
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        os.chdir(root / "work")
        os.environ["HOME"], tempfile.tempdir = str(root / "home"), str(root / "temporary")
        process.__init__()
        gc.freeze()  # A collection would copy all of pytest's memory.
        if not guardian:
            undo_log.start_guardian = lambda store, run: None
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def finish(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def run(root, work, **options):
    return finish(start(root, work, **options))


def start_again(root):
    def nothing():
        with Workspace():
            pass

    assert run(root, nothing) == 0


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def enter_overlay():
    space = Workspace()
    space.begin(for_fork=True)
    space.enter_in_fork()
    use_overlay()
    assert is_overlaid()


@functools.cache
def has_overlay():
    with tempfile.TemporaryDirectory() as folder:
        return run(make_folders(Path(folder)), enter_overlay) == 0


def require_overlay():
    if not has_overlay():
        pytest.skip("this kernel gives no overlay to this user")
