"""The undo log with kills, other processes, open handles and a full disk."""

import contextlib
import dbm
import logging
import os
import resource
import shelve
import signal
import sqlite3
import subprocess
import sys
import threading
import types
from logging.handlers import RotatingFileHandler

import pytest

from pytest_llmfault import HarnessError
from pytest_llmfault._workspace import Workspace, undo_log
from tests.workspace.support import (
    STORE,
    finish,
    make_database,
    rows,
    run,
    start,
    start_again,
    tree,
    wait_until,
)


def overwrite_and_die(path):
    def work():
        with Workspace():
            path.write_text("simulated")
            os.kill(os.getpid(), signal.SIGKILL)

    return work


@pytest.fixture
def notes(root):
    (path := root / "work/notes").write_text("real")
    return path


@pytest.fixture
def application(monkeypatch):
    """A module that is not one of the tests."""
    monkeypatch.setitem(sys.modules, "an_application", module := types.ModuleType("an_application"))
    return module


def test_a_killed_run_is_undone_with_no_later_run(root, notes):
    before = tree(root)
    assert run(root, overwrite_and_die(notes), guardian=True) == -signal.SIGKILL
    wait_until(lambda: not (root / STORE).exists())
    assert tree(root) == before


def test_what_the_user_wrote_after_a_kill_stays(root, notes, monkeypatch, capfd):
    run(root, overwrite_and_die(notes))
    assert notes.read_text() == "simulated"
    monkeypatch.setattr(undo_log, "_LAST_WRITES_NS", -(10**9))
    notes.write_text("a day's work")
    start_again(root)
    assert notes.read_text() == "a day's work"
    (kept,) = (root / STORE).glob("*-notes")
    assert kept.read_text() == "real"
    assert str(kept) in capfd.readouterr().err


def test_a_run_that_is_alive_is_left_alone(root, notes):
    def work():
        with Workspace():
            notes.write_text("simulated")
            os.kill(os.getpid(), signal.SIGSTOP)

    os.waitpid(pid := start(root, work), os.WUNTRACED)
    start_again(root)
    assert notes.read_text() == "simulated"
    os.kill(pid, signal.SIGCONT)
    assert (finish(pid), notes.read_text()) == (0, "real")


@pytest.mark.parametrize("order", [1, -1], ids=["first ends first", "first ends last"])
def test_two_processes_that_change_one_file(root, notes, order):
    def work():
        with Workspace():
            notes.write_text(f"simulated by {os.getpid()}")
            os.kill(os.getpid(), signal.SIGSTOP)

    pids = [os.waitpid(start(root, work), os.WUNTRACED)[0] for _ in range(2)]
    for pid in pids[::order]:
        os.kill(pid, signal.SIGCONT)
        assert finish(pid) == 0
    assert notes.read_text() == "real"


@pytest.fixture
def stranger(root, notes):
    """Another program, which has the notes open. It is no child of the run."""
    if sys.platform != "linux":
        pytest.skip("only Linux tells who has a file open")
    with notes.open("a") as file:
        command = [sys.executable, "-S", "-c", "input()"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file)
    yield
    process.communicate(b"\n")


@pytest.mark.usefixtures("stranger")
def test_a_file_that_another_program_has_open_is_not_changed(root, notes, monkeypatch):
    def work():
        with pytest.raises(HarnessError, match="has it open for writing"), Workspace():
            notes.write_text("simulated")

    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    assert (run(root, work), notes.read_text()) == (0, "real")


@pytest.mark.usefixtures("stranger")
def test_a_log_that_another_program_shares_keeps_its_lines(root, notes, application, monkeypatch):
    def work():
        with notes.open("a", buffering=1) as application.log:
            with Workspace():
                application.log.write(" simulated\n")
                subprocess.run(f"printf ' theirs' >> {notes}", shell=True, check=True)
            application.log.write(" later")

    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    assert (run(root, work), notes.read_text()) == (0, "real theirs later")


def test_a_file_that_another_program_keeps_writing_is_given_up(notes, monkeypatch):
    def scenario():
        with Workspace():
            notes.write_text("simulated")

    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    os.utime(notes, (1, 1))
    with Workspace():
        scenario()
        scenario()
        subprocess.run(f"printf ' theirs' >> {notes}", shell=True, check=True)
        with pytest.raises(HarnessError, match="another program writes to it"):
            scenario()
    assert notes.read_text() == "real theirs"


def test_a_log_that_rotates(root, application):
    def work():
        application.handler = RotatingFileHandler("log", maxBytes=20, backupCount=1)
        with Workspace():
            for _ in range(5):
                with Workspace():
                    application.handler.emit(logging.makeLogRecord({"msg": "simulated " * 3}))
        print("later", file=application.handler.stream, flush=True)
        assert (root / "work/log").read_text().endswith("later\n")

    (root / "work/log").write_text("real")
    before = tree(root)
    assert run(root, work) == 0
    start_again(root)
    assert tree(root) == before


def test_a_change_that_cannot_be_undone_is_not_made(root, notes):
    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        failure = pytest.raises(HarnessError, match=r"stopped from changing .*notes")
        with failure, Workspace(), contextlib.suppress(OSError):
            notes.unlink()

    assert run(root, work) == 0
    assert notes.read_text() == "real"


def test_a_large_file_is_restored_each_time(notes):
    notes.write_bytes(content := b"real" * 500_000)
    os.utime(notes, (1, 1))
    with Workspace():
        for is_changed in True, False, True:
            with Workspace() as scenario, notes.open("r+b") as file:
                file.write(b"fake" if is_changed else b"")
            assert (notes.read_bytes() == content, bool(scenario.changed)) == (True, is_changed)


def test_a_shelf_and_a_pipe(root):
    with shelve.open(str(root / "work/cache")) as cache:
        cache["Hi"] = "real"
    before = tree(root)
    with Workspace():
        with shelve.open(str(root / "work/cache")) as cache:
            cache["Hi"] = "simulated"
        dbm.open(str(root / "work/new"), "n").close()
        os.mkfifo(root / "work/pipe")
    assert tree(root) == before


def test_a_file_that_the_test_has_open_is_the_tests(notes):
    with notes.open("a") as own:
        with Workspace():
            print(" by its handle", end="", file=own, flush=True)
            with notes.open("a") as again:
                again.write(" and by its name")
        assert notes.read_text() == "real by its handle and by its name"


def test_a_file_that_a_module_has_open_is_rewound(notes, application):
    with notes.open("r+") as application.file:
        application.file.seek(0, os.SEEK_END)
        with Workspace():
            application.file.write(" simulated")
        application.file.write(" later")
    assert notes.read_text() == "real later"


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("commits", [True, False])
def test_a_connection_that_a_module_has_open_is_rewound(root, application, mode, commits):
    path = make_database(root / "work/cache.db", mode)
    with contextlib.closing(sqlite3.connect(path)) as application.database:
        for _ in range(2):
            with Workspace():
                application.database.execute("insert into replies values ('simulated')")
                if commits:
                    application.database.commit()
            assert application.database.execute("select * from replies").fetchall() == [("real",)]
        with application.database:
            application.database.execute("insert into replies values ('later')")
    assert rows(path) == ["real", "later"]


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_database_that_the_test_has_open_too(root, mode):
    path = make_database(root / "work/cache.db", mode)
    with contextlib.closing(sqlite3.connect(path)) as own:
        own.execute("select * from replies").fetchall()
        with Workspace(), sqlite3.connect(path) as database:
            database.execute("delete from replies")
        assert own.execute("select * from replies").fetchall() == [("real",)]


def test_an_abandoned_connection_of_another_thread_is_closed(root):
    path, leaked = make_database(root / "work/cache.db", "wal"), []
    before = tree(root)

    def insert():
        leaked.append(sqlite3.connect(path))
        leaked[0].execute("insert into replies values ('simulated')")

    with Workspace():
        (thread := threading.Thread(target=insert)).start()
        thread.join()
    assert tree(root) == before


def test_a_connection_that_is_opened_on_first_use_keeps_its_file_until_exit(root, application):
    def work():
        with Workspace():
            os.mkdir("data")
            application.database = sqlite3.connect(make_database("data/cache.db", "wal"))
            application.database.execute("select * from replies").fetchall()
        with application.database:
            application.database.execute("insert into replies values ('later')")
        assert rows("data/cache.db") == ["real", "later"]

    before = tree(root)
    assert run(root, work, guardian=True) == 0
    wait_until(lambda: not (root / STORE).exists())
    assert tree(root) == before


def test_what_an_import_makes_lasts_as_long_as_the_module(root):
    (root / "work/lazy.py").write_text("import os\nos.mkdir('logs')")

    def work():
        sys.path.insert(0, os.getcwd())
        with Workspace():
            __import__("lazy")
            (root / "work/logs/today").write_text("simulated")
        assert os.listdir("logs") == []

    assert run(root, work) == 0
    start_again(root)
    assert not (root / "work/logs").exists()


def test_pytests_own_folders_stay(tmp_path_factory):
    with Workspace():
        (folder := tmp_path_factory.mktemp("scenario")).joinpath("cache").write_text("simulated")
    assert list(folder.iterdir()) == []
