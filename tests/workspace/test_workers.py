"""The audit's workers change no finding, and a signal ends a search in good order."""

import json
import os
import signal
import subprocess
import time

import pytest

from tests.workspace.support import require_overlay, tree
from tests.workspace.test_explorers import launch, write_app

pytestmark = pytest.mark.slow

# The audit can be made to do without an overlay, and is less patient.
COMMAND = """
import sys
from pytest_llmfault._cli import main, worker
from pytest_llmfault._workspace import overlay

worker._GRACE = float(sys.argv.pop(1))
if sys.argv.pop(1) == "undo log":
    overlay.mount_over = lambda folders, kept: []
sys.exit(main())
"""
NOTING_ITS_PROCESS = """
    def complete(prompt):
        os.write(2, b"process %d\\n" % os.getpid())
        return chat(prompt, client=client)
"""
FEW = "--only", "max_tokens,auth_error,rate_limit"


def start(root, *arguments, back_end="overlay", grace=30):
    command = "-c", COMMAND, str(grace), back_end, "audit", *arguments
    return launch(root, *command, stderr=subprocess.PIPE, start_new_session=True)


def audit(root, *arguments, back_end="overlay"):
    """The report, and how many processes called the application."""
    before = tree(root)
    report, errors = start(root, *arguments, *FEW, back_end=back_end).communicate()
    assert tree(root) == before
    assert " scenarios, with " in report, errors
    return report, len({line for line in errors.splitlines() if line.startswith("process ")})


def test_workers_have_their_own_files_and_ports_and_change_nothing(root):
    require_overlay()
    source = """
    def ask(prompt):
        with __import__("socket").create_server(("127.0.0.1", 8765)), open("busy", "x"):
            try:
                return complete(prompt)
            finally:
                os.unlink("busy")
    """
    write_app(root, NOTING_ITS_PROCESS + source)
    one, processes = audit(root, "app:ask", "--workers", "1")
    assert "bad-reply-accepted" in one
    assert processes <= 4
    three, more_processes = audit(root, "app:ask", "--workers", "3")
    assert three == one
    assert processes < more_processes <= processes + 2


@pytest.mark.parametrize("cause", ["a rate limit", "a whole reply"])
def test_state_that_no_canary_meets_hides_no_bug(root, cause):
    """It learns to check its replies, which a fresh application does not do."""
    source = """
    is_wary = False

    def ask(prompt):
        global is_wary
        try:
            reply = client.chat.completions.create(model="gpt-4o", messages=user(prompt))
        except openai.APIError as error:
            is_wary |= CAUSE == "a rate limit" and isinstance(error, openai.RateLimitError)
            return "Please call us."
        is_wary |= CAUSE == "a whole reply" and reply.choices[0].finish_reason == "stop"
        if is_wary and reply.choices[0].finish_reason != "stop":
            return "Please call us."
        return reply.choices[0].message.content
    """
    write_app(root, f"    from tests.sdks import user\n    CAUSE = {cause!r}{source}")
    assert "bad-reply-accepted" in audit(root, "app:ask", "--workers", "1")[0]


def test_what_a_functions_subprocess_writes_reaches_no_other_scenario(root):
    require_overlay()
    source = """
    def ask(prompt):
        try:
            reply = client.chat.completions.create(model="gpt-4o", messages=user(prompt))
        except openai.APIError as error:
            if isinstance(error, openai.RateLimitError):
                subprocess.run(["touch", "wary"])
            return "Please call us."
        if os.path.exists("wary") and reply.choices[0].finish_reason != "stop":
            return "Please call us."
        return reply.choices[0].message.content
    """
    write_app(root, f"    from tests.sdks import user{source}")
    assert "bad-reply-accepted" in audit(root, "app:ask", "--workers", "1")[0]


@pytest.mark.parametrize(
    ("back_end", "opening", "arguments", "reason"),
    [
        ("undo log", "", (), "share their files"),
        ("overlay", "", ("--allow-host", "localhost:9"), "that --allow-host names"),
        ("overlay", "server = socket.create_server(('127.0.0.1', 0))", (), "as it is imported"),
    ],
    ids=["files", "allowed host", "own server"],
)
def test_workers_that_would_share_something_are_not_used(
    root, back_end, opening, arguments, reason
):
    if back_end == "overlay":
        require_overlay()
    write_app(root, f"{NOTING_ITS_PROCESS}\n    import socket\n    {opening}")
    report, _ = audit(root, "app:complete", "--workers", "2", *arguments, back_end=back_end)
    assert "One worker played the scenarios, and not 2" in " ".join(report.split())
    assert reason in " ".join(report.split())


def test_workers_take_turns_at_a_file_outside_their_overlays(root):
    require_overlay()
    source = """
    def ask(prompt):
        try:
            return complete(prompt)
        except openai.AuthenticationError as error:
            with open("../elsewhere/errors", "a") as errors:
                print(error, file=errors)
            raise

    def make_app():
        assert not os.path.exists("../elsewhere/errors")
        return ask
    """
    write_app(root, NOTING_ITS_PROCESS + source)
    assert "assertion-failed" not in audit(root, "app:make_app", "--workers", "2")[0]


HANGING = """
    def make_app():
        def ask(prompt):
            try:
                return chat(prompt, client=client)
            except openai.AuthenticationError:
                open("answer", "w").close()
                stuck.append(True)
                os.write(2, b"busy\\n")
                while True: pass
        stuck = []
        yield ask
        if stuck:
            os.write(2, b"torn down\\n")
            {after_teardown}
"""


def wait_until_busy(process):
    assert "busy\n" in iter(process.stderr.readline, "")


def like_timeout(pid, number):
    os.kill(pid, number)
    os.killpg(pid, number)


@pytest.mark.parametrize(
    ("back_end", "send", "number"),
    [
        ("overlay", os.killpg, signal.SIGINT),
        ("undo log", os.kill, signal.SIGINT),
        ("overlay", os.kill, signal.SIGTERM),
        ("undo log", like_timeout, signal.SIGTERM),
    ],
)
def test_the_first_signal_ends_in_a_partial_report(root, back_end, send, number):
    write_app(root, HANGING.format(after_teardown=""))
    before, path = tree(root), root / "elsewhere/report.json"
    with start(root, "app:make_app", *FEW, "--json", path, back_end=back_end) as process:
        wait_until_busy(process)
        send(process.pid, number)
        errors, report = process.stderr.read(), process.stdout.read()
    assert (process.returncode, "Traceback" in errors) == (128 + number, False)
    assert "torn down" in errors
    assert "since it was interrupted" in report
    assert json.loads(path.read_text())["summary"]["complete"] is False
    path.unlink()
    assert tree(root).keys() == before.keys()


@pytest.mark.parametrize("ending", ["second signal", "grace period"])
def test_a_teardown_that_hangs_is_cut_short(root, ending):
    write_app(root, HANGING.format(after_teardown="while True: pass"))
    before, grace = tree(root), 2 if ending == "grace period" else 30
    with start(root, "app:make_app", *FEW, back_end="undo log", grace=grace) as process:
        wait_until_busy(process)
        process.terminate()
        assert process.stderr.readline() == "torn down\n"
        if ending == "second signal":
            time.sleep(0.3)
            process.terminate()
        report, errors = process.communicate()
    assert (process.returncode, report, errors) == (143, "", "")
    assert tree(root) == before


@pytest.mark.parametrize("isolate", [False, True])
def test_sigterm_interrupts_verify(root, isolate):
    write_app(root, HANGING.format(after_teardown=""))
    test = f"import app\ndef test_it(llmfault): llmfault.verify(app.make_app, isolate={isolate})"
    (root / "work/test_it.py").write_text(test)
    arguments = "-m", "pytest", "-s", "-p", "no:cacheprovider"
    with launch(root, *arguments, stderr=subprocess.PIPE) as process:
        wait_until_busy(process)
        process.terminate()
        errors, output = process.stderr.read(), process.stdout.read()
    assert process.returncode == pytest.ExitCode.INTERRUPTED, output
    assert "torn down" in errors
    assert not (root / "work/answer").exists()
