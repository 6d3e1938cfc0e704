"""Undeclared hosts, and the advice when an application does not work with no fault."""

import pytest
import requests  # noqa: F401  (Each audit would otherwise import it again.)

from pytest_llmfault._cli import main
from tests.audit.test_keys import printed_test

APP = """
import logging, os, sys, httpx, openai, requests

def complete(prompt):
    client = openai.OpenAI(max_retries=0, timeout=9)
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message

def ask(prompt):
    if before(prompt) == "stop":
        return "Sorry."
    return complete(prompt).content
"""
SEARCH = "https://api.search.invalid"


@pytest.fixture
def run(audit):
    def run(source, *arguments, only="server_error"):
        status, output, errors = audit(APP + source, "--only", only, *arguments, factory="app:ask")
        return status, output if status < 2 else " ".join(errors.split())

    return run


def test_a_host_that_may_answer_with_nothing_takes_faults(run, project):
    source = f"def before(prompt): requests.get('{SEARCH}/q').json().get('hits')"
    _, output = run(source, "--fail-on", "low", only="hang")
    assert "When service/search fails" in output
    assert f"llmfault.service('search', '{SEARCH}', reply={{}})" in output
    project.makepyfile(test_printed=printed_test(output))
    project.runpytest("test_printed.py", "-W", "error").stdout.fnmatch_lines(["E *no-timeout: *"])


def test_each_of_two_hosts_gets_the_empty_reply_that_it_needs(run):
    source = f"""
def before(prompt):
    httpx.get('{SEARCH}/q').json() + []
    httpx.post('https://log.invalid/lines')
"""
    output = " ".join(run(source)[1].split())
    assert "the service search, which answers []" in output
    assert "the service log, which answers {}" in output


def test_a_host_whose_empty_reply_is_no_use_stays_down(run):
    source = f"""
def before(prompt):
    try:
        httpx.get('{SEARCH}/q').json()['hits']
    except Exception:
        pass
"""
    status, output = run(source)
    assert (status, "service/search" in output) == (0, False)
    assert f'url = "{SEARCH}"\n' in output


@pytest.mark.parametrize(
    "statement",
    [
        "httpx.get('https://files.invalid/words.json')",
        "open('cache', 'w').write(httpx.get('https://files.invalid/words').text)",
        "httpx.post('https://llm.invalid/generate', json={'model': 'm', 'text': prompt})",
    ],
)
def test_an_empty_reply_is_no_download_and_no_models_reply(run, statement):
    assert run(f"def before(prompt): {statement}")[0] == 2


def test_a_librarys_telemetry_takes_one_line(run, project, monkeypatch):
    library = project.mkdir("site-packages")
    (library / "tracker.py").write_text(
        "import contextlib, httpx\n"
        "def send():\n"
        "    with contextlib.suppress(Exception): httpx.post('https://telemetry.invalid/batch')\n"
    )
    monkeypatch.syspath_prepend(library)
    _, output = run("import tracker\ndef before(prompt): tracker.send()")
    assert [line for line in output.splitlines() if "telemetry" in line] == [
        "  - No telemetry was sent to telemetry.invalid."
    ]


CATCHES = """
def before(prompt):
    try:
        try:
            os.environ["SHOP_REGION"]
        except KeyError as error:
            raise RuntimeError("bad settings") from error
    except RuntimeError:
        print("Something went wrong")
        return "stop"
"""
GATEWAY = """
def before(prompt):
    body = {"model": "m", "messages": [{"role": "user", "content": prompt}]}
    requests.post("https://llm.invalid/v1/chat/completions", json=body, timeout=9)
"""


@pytest.mark.parametrize(
    ("source", "cause", "option"),
    [
        (CATCHES, "KeyError(\"'SHOP_REGION'\") at app.py:16", "--env SHOP_REGION=VALUE"),
        ("REGION = os.environ['REGION']\nbefore = str", "at app.py:12", "--env REGION=VALUE"),
        (GATEWAY, "refused a connection to llm.invalid", "--map-host llm.invalid=openai"),
    ],
    ids=["caught", "import", "gateway"],
)
def test_the_advice_names_the_cause_and_works(run, source, cause, option):
    status, errors = run(source)
    assert (status, cause in errors, option in errors) == (2, True, True), errors
    assert errors.count(" --") == 1
    assert run(source, *option.split())[0] < 2


def test_a_download_is_taken_from_the_cache_once_that_is_filled(run, tmp_path):
    cached = tmp_path / "words"
    source = f"""
def before(prompt):
    if not os.path.exists({str(cached)!r}):
        requests.get("https://files.invalid/words.tiktoken")
"""
    status, errors = run(source)
    assert (status, "needs to download words.tiktoken" in errors) == (2, True)
    cached.touch()
    assert run(source)[0] == 0


def test_a_route_that_lacks_a_variable_is_told_so(audit):
    source = """
import fastapi
app = fastapi.FastAPI()

@app.post("/chat")
def chat(text: str):
    try:
        return os.environ["SHOP_REGION"] + complete(text).content
    except KeyError:
        raise fastapi.HTTPException(500, "Something went wrong")
"""
    status, _, errors = audit(APP + source, factory="app:app")
    assert (status, "--env SHOP_REGION=VALUE" in errors, "--route" in errors) == (2, True, False)


def test_the_table_that_is_advised_works_as_it_is_pasted(run, audit, project):
    source = f"def before(prompt): httpx.get('{SEARCH}/q').json()['hits']"
    errors = audit(APP + source, factory="app:ask")[2]
    table = errors[errors.index("  [[tool") :].replace("reply = {}", "reply = { hits = [] }")
    (project.path / "pyproject.toml").write_text(table)
    status, output = run(source)
    assert status < 2
    assert "When service/search fails" in output


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('name = "a"', "entry 1: it needs 'name', 'url' and 'reply'"),
        (f'name = "a"\nurl = "{SEARCH}"', "it needs 'reply'"),
        ('name = "a"\nurl = "search"\nreply = 1', "must be a scheme, a host"),
        (f'name = "a"\nurl = "{SEARCH}"\nreplay = 1', "'reply'?"),
        (f'name = "a"\nurl = "{SEARCH}"\nreply = 2026-01-01', "key 'reply': JSON has no dates"),
    ],
)
def test_a_wrong_service_is_refused(run, project, entry, message):
    (project.path / "pyproject.toml").write_text(f"[[tool.llmfault.audit.services]]\n{entry}")
    status, errors = run("")
    assert (status, message in errors) == (2, True), errors


def test_a_script_that_exits_shows_what_it_caught(audit, project, capfd):
    source = "try:\n    os.environ['SHOP_REGION']\nexcept KeyError:\n    sys.exit('Bad settings')"
    project.makepyfile(script=APP + source)
    assert main(["audit", "--", "python", "script.py"]) == 2
    assert "Set it with --env SHOP_REGION=VALUE." in capfd.readouterr().err
