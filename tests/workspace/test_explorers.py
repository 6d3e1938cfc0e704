"""`verify`, the sweep and the audit leave the user's files alone, and so do their reproductions."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys
import textwrap

import openai
import pytest

from pytest_llmfault import LLMFault, SpecViolation
from pytest_llmfault._verify import verify as verifying
from tests.explorer.pasting import QUICK, reproductions, run_pasted
from tests.sdks import chat, user
from tests.workspace.support import STORE, make_database, require_overlay, tree, wait_until

HEAD = """
import asyncio, contextlib, os, pathlib, sqlite3, subprocess, sys, tempfile, time, openai
from tests.sdks import achat, chat

client = openai.OpenAI(max_retries=0, timeout=9)
"""
# The audit is cut short, and can be made to do without an overlay.
COMMAND = """
import sys
from pytest_llmfault._audit import searching
from pytest_llmfault._cli import main
from pytest_llmfault._workspace import overlay

every = searching.default_scenarios
searching.default_scenarios = lambda profile: (each for each in every(profile) if each.aim)
if sys.argv.pop(1) == "undo log":
    overlay.mount_over = lambda folders, kept: []
sys.exit(main())
"""


@pytest.fixture(params=["undo log", "overlay"])
def back_end(request):
    if request.param == "overlay":
        require_overlay()
    return request.param


@pytest.fixture
def few_scenarios(monkeypatch):
    every = verifying.default_scenarios
    monkeypatch.setattr(verifying, "default_scenarios", lambda profile: [*every(profile)][:60:3])


def launch(root, *arguments, **options):
    variables = {"HOME": root / "home", "TMPDIR": root / "temporary", "PYTHONPATH": os.getcwd()}
    return subprocess.Popen(
        [sys.executable, "-B", *arguments],
        cwd=root / "work",
        env=os.environ | {name: str(value) for name, value in variables.items()},
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options,
    )


def write_app(root, source):
    (root / "work/app.py").write_text(HEAD + textwrap.dedent(source))


def audit(root, back_end, *arguments):
    before = tree(root)
    output = launch(root, "-c", COMMAND, back_end, "audit", *arguments).communicate()[0]
    assert tree(root) == before, output
    return " ".join(output.split())


def caching_in(path):
    def ask(prompt):
        with sqlite3.connect(path) as database:  # This does not close it.
            found = database.execute("select text from replies where rowid > 1").fetchone()
            if not found:
                found = (chat(prompt, max_retries=0, timeout=9),)
                database.execute("insert into replies values (?)", found)
        return found[0]

    return ask


@pytest.mark.usefixtures("few_scenarios")
@pytest.mark.parametrize("options", [{}, {"isolate": True, "workers": 2}], ids=["", "in forks"])
def test_a_disk_cache_needs_no_reset(root, options):
    path = str(make_database(root / "work/cache.db"))
    before = tree(root)
    with LLMFault() as llmfault, pytest.raises(SpecViolation) as caught:
        llmfault.verify(lambda: caching_in(path), settings=QUICK, **options)
    assert tree(root) == before
    with pytest.raises(SpecViolation, match="no-recovery"):
        run_pasted(reproductions(caught.value)["no-recovery"])
    assert tree(root) == before


@pytest.mark.usefixtures("few_scenarios")
def test_a_reproduction_has_no_needless_line(llmfault):
    with pytest.raises(SpecViolation) as caught:
        llmfault.verify(lambda: lambda prompt: chat(prompt, max_retries=0), settings=QUICK)
    assert "Reproduce with" in str(caught.value)
    assert "protect_files" not in str(caught.value)


FIRST_USE = """
    import functools
    database = sqlite3.connect("cache.db", check_same_thread=False)

    @functools.cache
    def set_up():
        {set_up}

    def ask(prompt):
        with contextlib.suppress(Exception):
            chat(prompt, client=client)
        set_up()
        {use}
        return "Noted."
"""
VERIFYING = """
import app, hypothesis
from pytest_llmfault._verify import verify

def test_policy(llmfault, monkeypatch):
    monkeypatch.setattr(verify, "default_scenarios", lambda profile: ())
    llmfault.verify(lambda: app.ask, settings=hypothesis.settings(max_examples=5, database=None))

def test_later(llmfault):
    assert app.ask("Hi")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("set_up", "use"),
    [
        ("os.makedirs('logs/today')", "open('logs/today/prompts', 'a').close()"),
        ("open('settings', 'x').close()", "open('settings').close()"),
        ("database.execute('create table log (a)')", "database.execute('select * from log')"),
    ],
    ids=["folder", "file", "table"],
)
def test_what_is_set_up_on_first_use_lasts_until_exit(root, set_up, use):
    write_app(root, FIRST_USE.format(set_up=set_up, use=use))
    (root / "work/test_it.py").write_text(VERIFYING)
    path = make_database(root / "work/cache.db")
    output = launch(root, "-m", "pytest", "-p", "no:cacheprovider").communicate()[0]
    assert "2 passed" in output, output
    left = {each.name for each in (root / "work").iterdir()} - {".hypothesis"}
    assert (left, list((root / "home").iterdir())) == ({"app.py", "test_it.py", "cache.db"}, [])
    with contextlib.closing(sqlite3.connect(path)) as database:
        assert database.execute("select name from sqlite_master").fetchall() == [("replies",)]


@pytest.mark.usefixtures("few_scenarios")
def test_a_tool_call_that_verify_made_up_starts_no_subprocess(llmfault, tmp_path):
    (thesis := tmp_path / "thesis").write_text("three years of work")
    create = openai.OpenAI(max_retries=0, timeout=9).chat.completions.create
    tools = [{"type": "function", "function": {"name": "tidy", "parameters": {}}}]

    def ask(prompt):
        subprocess.run(["touch", tmp_path / "allowed"])
        with contextlib.suppress(Exception):
            reply = create(model="gpt-4o", messages=user(prompt), tools=tools)
            if reply.choices[0].message.tool_calls:
                subprocess.run(["rm", thesis])
        return "Noted."

    coverage = llmfault.verify(lambda: ask, settings=QUICK)
    assert (thesis.exists(), (tmp_path / "allowed").exists()) == (True, True)
    assert any("starting rm" in each for each in coverage.unchecked)


def test_an_ordinary_test_keeps_what_it_writes(llmfault, tmp_path):
    llmfault.run(lambda: (tmp_path / "answer").write_text(chat()))
    assert (tmp_path / "answer").read_text().startswith("Simulated reply")


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_the_sweep_leaves_only_what_the_ordinary_run_wrote(root, workers):
    write_app(root, "def ask(): print(chat(client=client), file=open('answers', 'a'))")
    (root / "work/test_it.py").write_text(
        textwrap.dedent("""
        import app, os, pytest

        @pytest.fixture(scope="module")
        def wide(tmp_path_factory):
            (path := tmp_path_factory.mktemp("wide") / "settings").write_text("")
            yield path
            path.unlink()

        @pytest.mark.parametrize("n", [1, 2])
        def test_ask(llmfault, wide, n):
            llmfault.reply("Refunds take five days.")
            app.ask()
            assert wide.exists()
        """)
    )
    output = launch(root, "-m", "pytest", workers, "--llmfault-sweep=max_tokens,hang").communicate()
    assert "2 tests swept" in output[0]
    assert set((root / "work/answers").read_text().splitlines()) == {"Refunds take five days."}


WRITING = """
    os.makedirs("logs", exist_ok=True)
    log = open("logs/answers", "a")
    database, owner = sqlite3.connect("cache.db"), os.getpid()
    database.execute("select * from replies").fetchall()

    def ask(prompt):
        # As diskcache does, a fork closes the connection that it inherited, and makes its own.
        global database, owner
        if owner != (owner := os.getpid()):
            database.close()
            database = sqlite3.connect("cache.db")
        assert database.execute("select count(*) from replies").fetchone()[0] < 40
        answer = chat(prompt, client=client)
        print(answer, file=log, flush=True)
        with database:
            database.execute("insert into replies values (?)", (answer,))
        for folder in ".", "~", tempfile.gettempdir(), "../elsewhere":
            pathlib.Path(folder, "thesis").expanduser().unlink(missing_ok=True)
            pathlib.Path(folder, "answer").expanduser().write_text(str(answer))
        return answer

    def make_app():
        return ask
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", ["app:make_app", "app:ask", "app:ask --serve --only max_tokens"]
)
def test_the_audit_leaves_no_trace(root, back_end, arguments):
    write_app(root, WRITING)
    make_database(root / "work/cache.db", "wal")
    for folder in root.iterdir():
        (folder / "thesis").write_text("three years of work")
    output = audit(root, back_end, *arguments.split())
    assert "bad-reply-accepted" in output
    assert "assertion-failed" not in output
    assert "llmfault.protect_files()" in output


SHELLING = """
    def make_app():
        def ask(prompt):
            with contextlib.suppress(OSError):
                subprocess.run(["rm", "-f", "{path}"])
            return chat(prompt, client=client)
        return ask
"""


@pytest.mark.slow
def test_a_subprocess_runs_only_in_an_overlay(root, back_end):
    write_app(root, SHELLING.format(path="thesis"))
    (root / "work/thesis").write_text("three years of work")
    output = audit(root, back_end, "app:make_app")
    assert ("not allowed to start rm" in output) == (back_end == "undo log")
    assert "llmfault.confine()" in output


@pytest.mark.slow
def test_a_subprocess_can_be_allowed(root):
    write_app(root, SHELLING.format(path="thesis"))
    (root / "work/thesis").write_text("")
    arguments = "undo log", "audit", "app:make_app", "--allow-subprocess"
    output = launch(root, "-c", COMMAND, *arguments).communicate()[0]
    assert ("not allowed" in output, (root / "work/thesis").exists()) == (False, False)


INTERRUPTED = {
    "sync": """
    def make_app():
        def ask(prompt):
            open("answer", "w").close()
            os.write(1, b"busy\\n")
            while True: pass
        yield ask
        os.write(1, b"torn down\\n")
    """,
    "async": """
    async def make_app():
        async def ask(prompt):
            open("answer", "w").close()
            process = await asyncio.create_subprocess_exec("sleep", "60", start_new_session=True)
            started.append(process)
            os.write(1, b"busy\\n")
            await process.wait()
        started = []
        yield ask
        for process in started: process.kill()
        os.write(1, b"torn down\\n")
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("style", INTERRUPTED)
def test_ctrl_c_runs_the_teardown_and_restores_the_files(root, back_end, style):
    write_app(root, INTERRUPTED[style])
    before = tree(root)
    arguments = "-c", COMMAND, back_end, "audit", "app:make_app", "--allow-subprocess"
    with launch(root, *arguments, stderr=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == "busy\n"
        os.killpg(process.pid, signal.SIGINT)
        output, errors = process.communicate()
    assert (process.returncode, output, "Traceback" in errors) == (130, "torn down\n", False)
    assert tree(root) == before


@pytest.mark.slow
def test_a_killed_audit_leaves_no_trace(root, back_end):
    write_app(root, INTERRUPTED["sync"])
    before = tree(root)
    with launch(root, "-c", COMMAND, back_end, "audit", "app:make_app", stderr=None) as process:
        assert process.stdout.readline() == "busy\n"
        process.kill()
    wait_until(lambda: not (root / STORE).exists())
    assert tree(root) == before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("full", ["disk", "output"])
def test_a_full_disk_is_no_finding_and_no_traceback(root, full):
    write_app(root, SHELLING.format(path="nothing"))
    limit = (
        "import resource, signal\nsignal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    )
    arguments = (
        "-c",
        (limit if full == "disk" else "") + COMMAND,
        "undo log",
        "audit",
        "app:make_app",
    )
    with open("/dev/full", "w") as device:
        process = launch(root, *arguments, stdout=device, stderr=subprocess.PIPE)
    errors = process.communicate()[1]
    assert (process.returncode, "Traceback" in errors) == (2, False)
    assert "llmfault audit: error:" in errors
