"""The calls of a Python command share one history, one schedule, one clock and their files."""

import os
import signal
import subprocess
from contextlib import nullcontext

import pytest

from pytest_llmfault import HarnessError, LLMFault, apps, faults
from tests.workspace.support import require_overlay


def python(script, **options):
    return apps.command("python", script, "{prompt}", **options)()


def test_each_call_has_fresh_modules_and_the_last_calls_files(llmfault, write):
    write("seen = []", "state.py")
    source = """
        import sys, time, state
        from asking import chat
        state.seen.append(sys.argv[1])
        with open("notes", "a+") as notes:
            print(sys.argv[1], file=notes)
            notes.seek(0)
            print(state.seen, notes.read().split())
        time.sleep(100)
        chat()
    """
    llmfault.inject(faults.ok(), faults.unavailable())
    with python(write(source)) as ask:
        calls = [llmfault.run(ask, word) for word in "abc"]
    assert calls[2].value.stdout == "['c'] ['a', 'b', 'c']\n"
    assert [call.value.status for call in calls] == [0, 1, 0]
    sent = [(each.number, each.call, each.started) for each in llmfault.history.attempts]
    assert sent == [(1, 1, 100), (2, 2, 200), (3, 3, 300)]
    assert isinstance(calls[1].error, subprocess.CalledProcessError)
    assert not os.path.exists("notes")


def test_given_replies_are_used_up_across_calls(llmfault, write):
    llmfault.reply("first", lambda request: "second")
    with python(write("from asking import chat; print(chat())")) as ask:
        assert [ask().stdout, ask().stdout] == ["first\n", "second\n"]


@pytest.mark.parametrize("ending", ["os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_a_sudden_end_keeps_the_history_and_closes_a_stream(llmfault, write, ending):
    with python(write(f"import os, asking; s = asking.request(stream=True); {ending}")) as ask:
        llmfault.run(ask)
    assert [attempt.closed for attempt in llmfault.history.attempts] == [True]


def test_an_uncaught_exception_is_blamed_on_its_line(llmfault, write):
    llmfault.inject(faults.empty_reply())
    with python(write("from asking import chat\nreply = chat()\nprint(reply[0])")) as ask:
        llmfault.run(ask)
    with pytest.raises(AssertionError, match=r"(?s)unexpected-error.*main\.py:3"):
        llmfault.check()


def test_a_deadlock_is_found(write):
    source = "import threading, asking\nasking.chat()\nthreading.Event().wait()"
    with pytest.raises(HarnessError, match=r"(?s)call-stuck.*main\.py:3"), LLMFault() as llmfault:  # noqa: SIM117
        with python(write(source)) as ask:
            llmfault.run(ask)


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("chat()", -signal.SIGINT),
        ("signal.signal(signal.SIGINT, lambda *_: sys.exit(9)); chat()", 9),
        ("asyncio.run(asyncio.sleep(60))", -signal.SIGINT),
    ],
)
def test_a_caller_leaves_by_pressing_control_c(llmfault, write, source, status):
    llmfault.outage(faults.latency(20))
    llmfault.cancel(2)
    with python(write(f"import asyncio, signal, sys\nfrom asking import chat\n{source}")) as ask:
        call = llmfault.run(ask)
    llmfault.heal()
    assert (call.value.status, call.cancelled_at, call.ended) == (status, 2, 2)


@pytest.mark.parametrize(("seconds", "is_stuck"), [(3500, False), (3700, True)])
def test_polling_after_control_c_may_last_an_hour(write, seconds, is_stuck):
    source = f"""
        import time
        from asking import chat
        try:
            chat()
        except KeyboardInterrupt:
            for _ in range({seconds}):
                time.sleep(1)
    """
    ending = pytest.raises(HarnessError, match="call-stuck") if is_stuck else nullcontext()
    with ending, LLMFault() as llmfault, python(write(source)) as ask:
        llmfault.inject(faults.latency(20))
        llmfault.cancel(2)
        assert llmfault.run(ask).ended == 2 + seconds


def test_a_command_that_asks_again_after_control_c_is_found(llmfault, write):
    llmfault.inject(faults.latency(20))
    llmfault.cancel(2)
    with python(write("from asking import chat\ntry: chat()\nexcept: chat()")) as ask:
        llmfault.run(ask)
    with pytest.raises(AssertionError, match="cancel-ignored"):
        llmfault.check()


@pytest.mark.parametrize(
    ("source", "stdin", "said"),
    [
        ("input()", None, "has none. Give it some with --stdin"),
        ("input(); input()", "one", "more input than it was given"),
        ("while True:\n try: input()\n except EOFError: pass", "one", "more input"),
        ("import getpass; getpass.getpass()", None, "asked for a terminal"),
        ("open('/dev/tty')", "one", "asked for a terminal"),
    ],
)
def test_a_wait_for_input_names_the_option(write, source, stdin, said):
    with pytest.raises(HarnessError, match=said), LLMFault() as llmfault:  # noqa: SIM117
        with python(write(source), stdin=stdin) as ask:
            llmfault.run(ask)


def test_a_chat_may_read_to_the_end_of_its_input(llmfault, write):
    source = "import sys, asking\nfor line in sys.stdin: asking.chat(line.strip())"
    with python(write(source), stdin="{prompt}\nThanks") as ask:
        assert ask("Why?").status == 0
    sent = [attempt.request.messages[0].content for attempt in llmfault.history.attempts]
    assert sent == ["Why?", "Thanks"]


def test_what_a_subprocess_writes_lasts_for_the_calls_and_no_longer(llmfault, write):
    require_overlay()
    llmfault.confine()
    with python(write("import os; os.system('echo x >> log; rm -f asking.py')")) as ask:
        ask()
        assert ask().files == {os.path.abspath("log"): "x\nx\n"}
    assert (os.path.exists("log"), os.path.exists("asking.py")) == (False, True)


def test_without_an_overlay_the_undo_log_restores_the_files(llmfault, write, monkeypatch):
    monkeypatch.setattr("pytest_llmfault._workspace.overlay.mount_over", lambda *_, **__: {})
    write("open('asking.py', 'a').write('# more')", "on_import.py")
    before = os.path.getsize("asking.py")
    with python(write("import on_import")) as ask:
        ask(), ask()
        assert os.path.getsize("asking.py") == before + 12
    assert os.path.getsize("asking.py") == before
