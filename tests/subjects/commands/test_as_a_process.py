"""A Python command in a fork does what the same command does in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_llmfault import apps

SCRIPTS = {
    "identity": """
        import os, sys
        print(sys.argv, sys.path[0], __name__, __file__, os.getcwd(), __spec__, __package__)
        print(sys.modules["__main__"].__dict__ is globals(), sys.stdin.isatty())
    """,
    "exit with a number": "import sys; print('so far'); sys.exit(259)",
    "exit with a text": "import sys; sys.exit('no good')",
    "uncaught": "def f():\n    {}['key']\nf()",
    "syntax error": "def",
    "own hook": "import sys\nsys.excepthook = lambda *a: print('hook', a[0])\n1 / 0",
    "os._exit": """
        import atexit, os
        atexit.register(print, "never")
        print("kept", flush=True)
        print("lost")
        try:
            os._exit(7)
        finally:
            print("never")
    """,
    "SIGTERM": "import os, signal; os.kill(os.getpid(), signal.SIGTERM)",
    "SIGKILL": "import os, signal; os.kill(os.getpid(), signal.SIGKILL)",
    "a signal that it survives": """
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        signal.raise_signal(signal.SIGUSR1)
    """,
    "interrupt": "raise KeyboardInterrupt",
    "threads, then exit handlers": """
        import atexit, threading, time
        from concurrent.futures import ThreadPoolExecutor
        def later(seconds, word):
            time.sleep(seconds)
            print(word)
        atexit.register(print, "handler")
        threading.Thread(target=later, args=(0.2, "thread")).start()
        threading.Thread(target=later, args=(60, "daemon"), daemon=True).start()
        ThreadPoolExecutor().submit(later, 0.01, "job")
    """,
    "asyncio": "import asyncio; print(asyncio.run(asyncio.sleep(0.01, 'woke')))",
    "descriptors": """
        import ctypes, os, subprocess
        os.write(1, b"one\\n")
        os.write(2, b"two \\xff\\n")
        subprocess.run("echo child; echo child >&2", shell=True)
        ctypes.CDLL(None).printf(b"native\\n")
    """,
    "logging and warnings": """
        import logging, warnings
        logging.basicConfig(format="%(levelname)s %(message)s")
        logging.warning("careful")
        warnings.warn("old", DeprecationWarning)
    """,
    "input": """
        import os, sys
        print(input("First? "), repr(sys.stdin.read()), os.read(0, 1))
    """,
    "a file that is never closed": "file = open('out.txt', 'w'); file.write('buffered')",
    "much output": "print('x' * 300_000)",
    "its own fork": """
        import os, sys
        if os.fork() == 0:
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """,
}


@pytest.fixture(autouse=True)
def _buffered(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def assert_alike(llmfault, *argv):
    with apps.command(*argv, stdin="one\ntwo")() as ask:
        ours = llmfault.run(ask).value
    assert not os.path.exists("out.txt")
    real = subprocess.run(argv, input="one\ntwo", capture_output=True, text=True, errors="replace")
    assert (ours.status, ours.stdout, ours.stderr) == (real.returncode, real.stdout, real.stderr)
    assert ours.files == {str(each): each.read_text() for each in Path.cwd().glob("out.txt")}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script(llmfault, write, name):
    assert_alike(llmfault, sys.executable, write(SCRIPTS[name], "folder/main.py"), "-x", "a b")


@pytest.mark.parametrize(
    "words",
    [
        ["-m", "tool", "-m"],
        ["-mtool.__main__"],
        ["tool"],
        ["-u", "-B", "-W", "error", "tool/__main__.py"],
        ["-Pc", "import sys; print(sys.argv, '' in sys.path)", "-u"],
    ],
)
def test_the_interpreters_options(llmfault, write, words):
    write("", "tool/__init__.py")
    source = """
        import os, sys, warnings
        print(sys.argv, sys.path[0], __package__)
        os.write(1, b"written directly\\n")
        try:
            warnings.warn("hm")
        except UserWarning:
            print("raised")
    """
    write(source, "tool/__main__.py")
    assert not apps.command(sys.executable, *words).keeps_real_time
    assert_alike(llmfault, sys.executable, *words)


def test_a_shebang(llmfault, write):
    write(f"#!{sys.executable}\nimport sys; print(sys.argv)", "tool")
    assert not apps.command("./tool").keeps_real_time
    assert_alike(llmfault, "./tool", "word")


def test_a_console_script_is_this_environments(llmfault, write):
    assert not apps.command("pygmentize").keeps_real_time
    assert_alike(llmfault, os.path.join(os.path.dirname(sys.executable), "pygmentize"), "-V")


def test_what_a_fork_cannot_stand_in_for_is_started_for_real(write):
    os.mkdir("other")
    os.symlink(sys.executable, "other/python")
    assert apps.command("other/python", write("")).keeps_real_time
    assert apps.command("python", "-O", "main.py").keeps_real_time
    assert apps.command("./" + write("#!/bin/sh", "tool")).keeps_real_time


def test_a_command_that_is_not_there_is_refused(write):
    with pytest.raises(ValueError, match=r"Write python main\.py"):
        apps.command(write(""))
    with pytest.raises(ValueError, match="no command 'python main"):
        apps.command("python main.py")
