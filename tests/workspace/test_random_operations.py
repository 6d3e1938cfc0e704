"""Whatever a program does to files, and whenever it is killed, they end as they were."""

import contextlib
import itertools
import os
import shutil
import signal
import sqlite3
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from pytest_llmfault import HarnessError
from pytest_llmfault._workspace import Workspace
from tests.workspace import support
from tests.workspace.support import FOLDERS, STORE, make_database, tree

NAMES = (
    *("file", "twin", "link", "locked", "plain.db", "wal.db", "new"),
    *("folder", "folder/file", "folder/new", "folder/inner", "way", "way/file", "new/file"),
)


def plant(folder):
    (folder / "folder/inner").mkdir(parents=True)
    for name in ("file", "locked", "folder/file", "folder/inner/file"):
        (folder / name).write_text(f"{folder.name}/{name}")
    (folder / "locked").chmod(0o444)
    os.link(folder / "file", folder / "twin")
    (folder / "link").symlink_to("folder/file")
    (folder / "way").symlink_to("folder")
    make_database(folder / "plain.db")
    make_database(folder / "wal.db", "wal")


def write(mode):
    def operation(path, other):
        with open(path, mode) as file:
            file.write(other)

    return operation


def write_in_folder(path, other):
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    with contextlib.ExitStack() as exits:
        exits.callback(os.close, folder)
        file = os.open(os.path.basename(path), os.O_WRONLY | os.O_CREAT, dir_fd=folder)
        exits.callback(os.close, file)
        os.write(file, b"x")
        os.fchmod(file, 0o600)


def insert(ending):
    def operation(path, other):
        database = sqlite3.connect(path)
        database.execute("pragma synchronous = off")
        database.execute("pragma cache_size = 1")  # This spills a transaction into the file.
        database.execute("create table if not exists replies (text)")
        database.executemany("insert into replies values (?)", [(other * 20,)] * 20)
        if ending:
            database.commit()
        if ending == "close":
            database.close()

    return operation


OPERATIONS = {
    "write": write("w"),
    "append": write("a"),
    "overwrite": write("r+"),
    "create": write("x"),
    "write and leave open": lambda path, other: LEFT_OPEN.append(open(path, "w", buffering=1)),  # noqa: SIM115
    "write by a folder's descriptor": write_in_folder,
    "truncate": lambda path, other: os.truncate(path, 2),
    "touch": lambda path, other: os.utime(path, (1, 1)),
    "chmod": lambda path, other: os.chmod(path, 0o500),
    "chmod to nothing": lambda path, other: os.chmod(path, 0),
    "remove": lambda path, other: os.remove(path),
    "rename": os.rename,
    "move": shutil.move,
    "copy": shutil.copy2,
    "mkdir": lambda path, other: os.makedirs(path),
    "rmdir": lambda path, other: os.rmdir(path),
    "rmtree": lambda path, other: shutil.rmtree(path),
    "symlink": os.symlink,
    "link": os.link,
    "insert": insert("close"),
    "insert and leave open": insert("commit"),
    "insert with no commit": insert(None),
}
LEFT_OPEN = []
FILLER = [("write", f"work/{number}", "x") for number in range(20)]

# Two operations matter most when they meet, so each example keeps to a few paths.
paths = st.builds("{}/{}".format, st.sampled_from(FOLDERS), st.sampled_from(NAMES))
paths_in = st.sampled_from(FOLDERS).map(lambda top: [f"{top}/{name}" for name in NAMES])
few_paths = st.builds(list.__add__, paths_in, st.lists(paths, max_size=4)).map(st.sampled_from)
programs = few_paths.flatmap(
    lambda some: st.lists(
        st.tuples(st.sampled_from(list(OPERATIONS)), some, some), min_size=3, max_size=14
    )
)


def perform(root, program):
    for name, path, other in program:
        with contextlib.suppress(OSError, sqlite3.Error):
            OPERATIONS[name](str(root / path), str(root / other))


def kill_at(step):
    """Each file operation is a step, including those that save and restore."""
    steps = itertools.count()

    def hook(event, arguments):
        is_step = event.startswith(("open", "os.", "shutil.", "sqlite3."))
        if is_step and event != "os.kill" and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


@contextlib.contextmanager
def planted():
    with tempfile.TemporaryDirectory() as folder:
        root = support.make_folders(Path(folder).resolve())
        for name in FOLDERS:
            plant(root / name)
        yield root


def examples(count):
    count *= int(os.environ.get("LLMFAULT_TEST_EFFORT", 1))
    return settings(
        max_examples=count,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.explicit, Phase.generate],
    )


@pytest.mark.parametrize("back_end", ["undo log", "overlay"])
@examples(40)
@given(programs, programs, st.integers(0, 400))
@example([("write", "home/file", "x")], [("touch", "home/twin", "x"), *FILLER], 120)
@example([], [("rmtree", "work/folder", "x"), ("write and leave open", "work/folder", "x")], 400)
@example(
    [],
    [
        ("chmod to nothing", "work/folder", "x"),
        ("remove", "work/folder/file", "x"),
        ("rename", "work/folder", "work/new"),
    ],
    400,
)
def test_a_kill_at_any_point_leaves_the_tree_unchanged(back_end, outer, inner, step):
    def work():
        if back_end == "overlay":
            support.enter_overlay()
            kill_at(step // 8)
            perform(root, outer + inner)
            return
        kill_at(step)
        # An outer transaction that is left open may lock a database, whose use is then refused.
        with contextlib.suppress(HarnessError), Workspace():
            perform(root, outer)
            with Workspace():
                perform(root, inner)

    if back_end == "overlay":
        support.require_overlay()
    with planted() as root:
        if back_end == "overlay":  # The undo log is then on another mount, and cannot keep a link.
            (root / "elsewhere/twin").unlink()
        before = tree(root)
        assert support.run(root, work) in (0, -signal.SIGKILL)
        support.start_again(root)
        assert tree(root) == before


@pytest.mark.slow
@examples(8)
@given(programs, programs)
def test_each_scenario_starts_from_the_same_files(first, second):
    def seen():
        return {name: state for name, state in tree(root).items() if not name.startswith(STORE)}

    def work():
        before = seen()
        with Workspace():
            for program in first, second:
                with Workspace():
                    perform(root, program)
                    LEFT_OPEN.clear()
                assert seen() == before

    with planted() as root:
        assert support.run(root, work) == 0


def test_the_operations_do_change_an_unprotected_tree():
    for name in OPERATIONS:
        with planted() as root:
            targets = ("file", "new", "plain.db", "folder/inner/file", "folder/inner", "folder")
            program = [(name, f"work/{target}", "home/new") for target in targets]
            (root / "work/folder/inner/file").unlink()
            before = tree(root)
            support.run(root, lambda root=root, program=program: perform(root, program))
            with contextlib.suppress(PermissionError):  # Its mode has changed.
                assert tree(root) != before, name
