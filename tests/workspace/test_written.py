"""Which files a piece of work wrote, and what they hold."""

import os
import sqlite3
import subprocess
from pathlib import Path

import openai
import pytest

from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.forks import ForkExecutor
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Play
from pytest_llmfault._workspace import Workspace, WrittenFiles, use_overlay
from tests.explorer.playing import executor_for
from tests.workspace.support import enter_overlay, make_database, require_overlay, run


def by_name(written):
    return {os.path.basename(path): text for path, text in written.items()}


@pytest.mark.parametrize("kind", [Executor, ForkExecutor])
def test_a_play_reads_what_its_calls_wrote(llmfault, tmp_path, kind):
    make_database(tmp_path / "read.db")

    def ask(prompt):
        messages = [{"role": "user", "content": prompt}]
        reply = openai.OpenAI().chat.completions.create(model="gpt-4o", messages=messages)
        (tmp_path / "draft").write_text(reply.choices[0].message.content)
        (tmp_path / "draft").rename(tmp_path / "answer.txt")
        sqlite3.connect(tmp_path / "read.db").execute("select * from replies").connection.close()

    play = Play(Scenario((Ask("Hi"),)))
    with executor_for(llmfault, lambda: ask, kind) as executor:
        assert finish(executor.observe(play)).written == {}
        written = finish(executor.observe(play._replace(reads_files=True))).written
    assert list(written) == [str(tmp_path.resolve() / "answer.txt")]
    assert by_name(written)["answer.txt"].startswith("Simulated reply")
    assert not (tmp_path / "answer.txt").exists()


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_row_is_found_in_a_database_that_is_still_open(root, mode):
    def work():
        database = sqlite3.connect(make_database("store.db", mode), isolation_level=None)
        database.execute("select * from replies").fetchall()
        with Workspace(), WrittenFiles() as files:
            database.execute("insert into replies values ('made up')")
            written = by_name(files.read())
        assert list(written) == ["store.db"]
        assert "made up" in written["store.db"]

    assert run(root, work) == 0


def test_a_large_file_is_read_at_both_ends(root):
    def work():
        with Workspace(), WrittenFiles() as files:
            Path("large").write_bytes(b"first" + b"\xff" * 10**7 + b"last")
            (text,) = files.read().values()
        assert (text[:5], text[-4:], len(text) < 10**6) == ("first", "last", True)

    assert run(root, work) == 0


def test_under_an_overlay_what_a_subprocess_wrote_is_seen(root):
    require_overlay()

    def work():
        enter_overlay()
        subprocess.run("echo old > earlier", shell=True, check=True)
        use_overlay()
        subprocess.run("echo old > also_earlier", shell=True, check=True)
        with WrittenFiles() as files:
            script = "mkdir ~/d __pycache__; echo new | tee ~/d/made __pycache__/m.pyc >> earlier"
            subprocess.run(script, shell=True, check=True)
            assert by_name(files.read()) == {"made": "new\n", "earlier": "old\nnew\n"}

    assert run(root, work) == 0
