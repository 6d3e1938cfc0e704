"""Traffic that cannot be simulated: hosts beyond this machine, and stacks that need the server."""

import os
import re
import socket
from contextlib import suppress

import hypothesis
import pytest

from pytest_llmfault import LLMFault, ResilienceWarning
from pytest_llmfault._subjects import served
from tests.audit.test_command import CAREFUL
from tests.loopback import loopback_server, other_process
from tests.sdks import chat

LOGGING = """
import urllib.request

def make_app():
    def logged(prompt):
        try:
            urllib.request.urlopen({url!r}, b"").close()
        except {caught}:
            pass
        return ask(prompt)
    return logged
"""
OWN_STACK = """
import json, os, urllib.request

URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions"

def ask(prompt):
    body = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": prompt}]})
    with urllib.request.urlopen(URL, body.encode()) as response:
        return json.load(response)["choices"][0]["message"]["content"]

def make_app():
    return ask
"""


@pytest.fixture
def outside(monkeypatch):
    """A loopback server under a name that looks like any other host's."""
    real = socket.getaddrinfo

    def lookup(host, *args, **kwargs):
        return real("127.0.0.1" if host == "crm.invalid" else host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    with loopback_server() as server:
        server.url = f"http://crm.invalid:{server.server_port}/notes"
        yield server


def test_the_audit_refuses_a_host_that_the_application_needs(audit, outside):
    status, _, errors = audit(CAREFUL + LOGGING.format(url=outside.url, caught="()"))
    assert (status, outside.seen) == (2, [])
    assert "pass --allow-host crm.invalid" in " ".join(errors.split())


def test_the_audit_notes_a_refusal_that_the_application_survives(audit, outside):
    status, output, _ = audit(CAREFUL + LOGGING.format(url=outside.url, caught="OSError"))
    assert (status, outside.seen) == (0, [])
    assert "connection to crm.invalid was refused" in " ".join(output.split())


@pytest.mark.slow
def test_an_allowed_host_is_reached(audit, outside):
    source = CAREFUL + LOGGING.format(url=outside.url, caught="()")
    status, output, _ = audit(source, "--allow-host", "*.invalid")
    assert (status, "was refused," in output) == (0, False)
    assert outside.seen


def test_the_audit_refuses_a_local_server_that_the_application_did_not_start(audit):
    with other_process() as port:
        url = f"http://127.0.0.1:{port}"
        status, output, _ = audit(CAREFUL + LOGGING.format(url=url, caught="OSError"), "--policy")
    assert status == 0
    assert f"pass --allow-host localhost:{port}" in " ".join(output.split())
    assert "llmfault.confine()" in output


def test_an_api_that_cannot_be_read_is_named(audit):
    with loopback_server() as server:
        source = f"def ask(prompt): return 'Hi'\n{LOGGING}".format(
            url=f"{server.url}/v1/predict", caught="()"
        )
        status, _, errors = audit(source, "--allow-host", server.host)
    assert status == 2
    assert f"POST /v1/predict to {server.url}. If that asks a model" in " ".join(errors.split())


@pytest.mark.parametrize("is_outside", [True, False])
@pytest.mark.slow
def test_verify_names_an_outside_host(outside, recwarn, is_outside):
    host = "crm.invalid" if is_outside else "localhost"

    def ask(prompt):
        socket.create_connection((host, outside.server_port)).close()
        with suppress(Exception):
            chat(prompt, max_retries=0, timeout=9)
        return "Noted."

    with LLMFault() as llmfault:
        llmfault.verify(lambda: ask, settings=hypothesis.settings(max_examples=1, database=None))
    said = [str(each.message) for each in recwarn if each.category is ResilienceWarning]
    assert any("real connections to crm.invalid" in text for text in said) == is_outside


def test_the_sweep_names_an_outside_host(project, outside):
    project.makepyfile(f"""
        import urllib.request
        from tests.sdks import chat

        def test_it(llmfault):
            urllib.request.urlopen({outside.url!r}).close()
            assert chat()
    """)
    result = project.runpytest("--llmfault-sweep=auth_error")
    result.stdout.fnmatch_lines(["Warning: The sweep repeated real connections to crm.invalid*"])


@pytest.mark.slow
def test_the_audit_through_the_server(audit, monkeypatch):
    monkeypatch.setattr(served, "CALL_LIMIT", 1)
    status, output, _ = audit(
        OWN_STACK, "--serve", "--only", "auth_error,hang,max_tokens", "--min-reach", "1"
    )
    text = " ".join(output.split())
    assert status == 1
    assert "Reached 1 stage. Error handlers cannot be seen through the server." in text
    assert re.search(r"auth_error 1 \d s HTTPError", text)
    assert "Not judged: the calls that were still going 1 s after hang" in text
    assert "reached 0% of the error handlers" in text
    assert "with llmfault.serve() as server" in text
    assert "ERROR bad-reply-accepted" in output


def test_a_healthy_call_that_takes_too_long_is_waited_for_once(audit, monkeypatch):
    monkeypatch.setattr(served, "HEALTHY_LIMIT", 0.3)
    source = "import time\ndef ask(prompt):\n    print('Called.', file=LOG)\n    time.sleep(60)"
    reading, writing = os.pipe()
    with open(reading) as calls:
        with open(writing, "w", buffering=1) as log:
            monkeypatch.setattr("builtins.LOG", log, raising=False)
            status, _, errors = audit(source, "--serve", factory="app:ask")
        assert calls.read() == "Called.\n"
    assert (status, "The audit has no network" in errors) == (2, True)


def test_a_policy_needs_simulated_time(audit):
    status, _, errors = audit(OWN_STACK, "--serve", "--policy")
    assert (status, "--policy needs simulated time" in errors) == (2, True)


def test_an_application_that_ignores_the_server_is_told_so(audit):
    status, _, errors = audit("def make_app(): return lambda prompt: 'Hi'", "--serve")
    assert (status, "sent nothing to the server" in errors) == (2, True)
