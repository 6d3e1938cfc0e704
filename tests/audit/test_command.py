"""`llmfault audit`, as a newcomer meets it."""

import json
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from pytest_llmfault._cli import main

CLIENT = """
import openai

client = openai.OpenAI(max_retries=0, timeout=9)

def complete(prompt, model="gpt-4o"):
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model=model, messages=messages).choices[0]
"""
NAIVE = CLIENT + "def make_app():\n    return lambda prompt: complete(prompt).message.content\n"
CAREFUL = (
    CLIENT
    + """
def ask(prompt):
    try:
        choice = complete(prompt)
    except Exception:
        return "Sorry."
    return choice.finish_reason == "stop" and choice.message.content or "Sorry."

def make_app():
    return ask
"""
)
SHAPE = "llmfault audit app:ask"


def code_in(output, section):
    text = output.partition(f"== {section}")[2].partition("\n==")[0].partition("\nNotes:")[0]
    is_code = r"^ {4}(?! {10}|[A-Z][a-z]+: ).*"
    return textwrap.dedent("\n".join(re.findall(is_code, text, re.M)))


def test_a_careful_application_is_clean_and_its_test_passes(audit, project):
    status, output, errors = audit(CAREFUL, "--policy")
    assert status == 0
    assert re.search(r"connect_timeout, hang, stream_stall +1 +9 s +a static answer", output)
    assert "specs.Degradation('full', 'static')" in output
    assert output.splitlines()[-1].startswith("No findings in ")
    assert "Trying every fault" in errors
    assert "\x1b" not in output + errors
    assert max(map(len, output.splitlines())) <= 100
    project.makepyfile(test_pasted=code_in(output, "Inferred policy"))
    project.runpytest("test_pasted.py").assert_outcomes(passed=1)


def test_a_policy_is_inferred_only_on_request(audit, project):
    needs_a_key = 'import os\nclient.api_key = os.environ["ACME_API_KEY"]'
    _, output, errors = audit(CAREFUL + needs_a_key, "--json", "audit.json")
    assert "Inferred policy" not in output
    assert "policy" not in errors
    assert "Notes:\n  - ACME_API_KEY was given a dummy value" in output
    assert "\nAdd --policy to get a test " in output
    sections = json.loads((project.path / "audit.json").read_text())["sections"]
    assert [section["title"] for section in sections][:-1] == ["Notes"]


@pytest.mark.slow
def test_the_findings_and_the_tables_do_not_depend_on_the_policy(audit):
    source = "from tests.audit.apps import only_a_deadline as make_app"
    plain, with_policy = audit(source), audit(source, "--policy")
    assert plain[0] == with_policy[0]
    assert plain[1].startswith(with_policy[1].partition("\n== Inferred policy")[0])


def test_findings_come_with_a_fix_and_a_test_that_fails(audit, project):
    status, output, errors = audit(NAIVE, "--policy")
    assert status == 1
    assert re.findall(r"^ERROR ([\w-]+)", output, re.M) == [
        "bad-reply-accepted",
        "unexpected-error",
    ]
    assert output.count("    Fix: ") == 1
    assert re.search(
        r"^ERROR unexpected-error at app.py:\d+ in complete: call 1 raised", output, re.M
    )
    assert re.search(
        r"Found bad-reply-accepted \(medium impact\) at app.py(?s:.*)Inferring", errors
    )
    assert output.splitlines()[-1].startswith("2 findings (1 medium and 1 low) in ")
    assert re.search(r"^! max_tokens .* a cut-off reply$", output, re.M)
    assert "it fails with bad-reply-accepted and unexpected-error" in " ".join(output.split())
    project.makepyfile(test_pasted=code_in(output, "Findings"))
    project.runpytest("test_pasted.py").assert_outcomes(failed=1)


@pytest.mark.slow
def test_ignored_rules_are_left_out_of_the_report_and_the_test(audit):
    rules = ["bad-reply-accepted", "unexpected-error"]
    status, output, _ = audit(NAIVE, "--policy", "--ignore", rules[0], "--ignore", rules[1])
    assert status == 0
    assert f"ignore={rules!r}" in output


def test_writes_json_and_html(audit, project):
    assert audit(NAIVE, "--policy", "--json", "out/audit.json", "--html", "out/audit.html")[0] == 1
    document = json.loads((project.path / "out/audit.json").read_text())
    assert (document["source"], document["summary"]["errors"]) == ("audit", 2)
    policy, table = document["sections"]
    assert "def test_policy(llmfault):" in policy["blocks"][1]["text"]
    assert ["hang", "1", "-", "-", "9 s", "-", "APITimeoutError"] in table["blocks"][0]["rows"]
    assert "Audit of app:make_app" in (project.path / "out/audit.html").read_text()


@pytest.mark.parametrize(
    ("no_color", "coloured"), [("", True), pytest.param("1", False, marks=pytest.mark.slow)]
)
def test_a_terminal_gets_colour_and_one_line_of_progress(audit, monkeypatch, no_color, coloured):
    for stream in sys.stdout, sys.stderr:
        monkeypatch.setattr(type(stream), "isatty", lambda _: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    _, output, errors = audit(NAIVE)
    assert ("\x1b[31mERROR" in output) == coloured
    assert errors.count("\n") == errors.count("Found ") == 1
    assert re.search(r"\rTrying every fault\.\.\. \d+ scenarios(?s:.*)\r +\r$", errors)


def test_the_import_needs_no_key_and_reaches_no_provider(audit, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    assert audit(CAREFUL + "assert complete('Warm up').message.content")[0] == 0
    status, _, errors = audit("import socket\nsocket.getaddrinfo('api.openai.com', 443)")
    assert status == 2
    assert "Refused a connection to api.openai.com" in errors


@pytest.mark.slow
def test_the_applications_own_output_is_dropped(audit):
    noisy = """
import logging, sys
print("NOISE")
log = logging.Logger("noisy")
log.addHandler(logging.StreamHandler())

def make_app():
    return lambda prompt: print("NOISE") or log.error("NOISE") or ask(prompt)
"""
    status, output, errors = audit(CAREFUL + noisy)
    assert status == 0
    assert "NOISE" not in output + errors


@pytest.mark.slow
def test_prompts_replies_and_hosts_reach_the_application_and_the_test(audit):
    picky = """
import json
client.base_url = "https://llm.example.com/v1"

def make_app():
    return lambda prompt: json.loads(ask(prompt).replace("Sorry.", "{}")) if "#" in prompt else None
"""
    source = CAREFUL + picky
    assert "--prompt" in audit(source)[2]
    assert "[[tool.llmfault.audit.replies]]" in audit(source, "--prompt", "#1")[2]
    options = "--prompt", "#1", "--reply", '{"a": 1}', "--map-host", "llm.example.com=gateway"
    _, output, _ = audit(source, "--policy", *options)
    for part in ("gateway/gpt-4o", "prompts=['#1']", "reply('{\"a\": 1}')", "llmfault_hosts"):
        assert part in output


def test_text_stays_text_and_keys_never_appear(audit, project, monkeypatch):
    key = "a-secret-that-looks-like-no-key"
    monkeypatch.setenv("OPENAI_API_KEY", key)
    hostile = """
def make_app():
    def ask(prompt):
        choice = complete(prompt, "gpt\\x1b[2J</script>")
        return choice.message.content or {}[client.api_key + "\\x1b[2J"]
    return ask
"""
    prompt = f"\x1b[2J '''\n {key}"
    files = "--json", "a.json", "--html", "a.html"
    _, *shown = audit(CLIENT + hostile, "--policy", "--prompt", prompt, *files)
    assert "unexpected-error" in shown[0]
    compile(code_in(shown[0], "Inferred policy"), "pasted", "exec")
    for text in (*shown, *(path.read_text() for path in project.path.glob("a.*"))):
        assert key not in text
        assert "\x1b" not in text
    assert "2J</script>" not in (project.path / "a.html").read_text()


@pytest.mark.parametrize(
    ("source", "factory", "message"),
    [
        (NAIVE, "app", "Cannot read 'app'"),
        (NAIVE, "ap:make_app", "There is no module 'ap'"),
        (NAIVE, "app.py:makeapp", "Did you mean 'make_app'?"),
        (NAIVE, "app.py", "llmfault audit -- python app.py"),
        (NAIVE, "app:client", "cannot be called"),
        ("import missing", "app:make_app", "No module named 'missing'\") at app.py:1"),
        ("def broken(:", "app:make_app", "SyntaxError"),
        ("raise SystemExit(0)", "app:make_app", "SystemExit"),
        ("input()", "app:make_app", "EOFError"),
        ("def make_app(): 1 / 0", "app:make_app", "ZeroDivisionError"),
        ("def make_app(): pass", "app:make_app", "It asked no model, and returned None"),
        ("def make_app(): return lambda: 1", "app:make_app", "TypeError"),
        ("def make_app(): return str.upper", "app:make_app", "sent no request"),
    ],
)
def test_a_wrong_application_gets_a_short_message(audit, source, factory, message):
    status, output, errors = audit(source, factory=factory)
    assert (status, output) == (2, "")
    assert message in " ".join(errors.split())
    has_advice = "--prompt" in errors or "packages are installed" in errors
    assert (SHAPE in errors) != has_advice
    assert "Traceback" not in errors
    assert len(errors.splitlines()) < 15


CACHING = CAREFUL + "import functools\nask = functools.cache(ask)\n"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "printed"), [("ask", "lambda: ask"), ("make_app", "make_app")])
def test_state_at_module_level_needs_no_reset(audit, project, name, printed):
    status, output, _ = audit(CACHING, "--policy", factory=f"app:{name}")
    assert status == 1
    assert "ERROR no-recovery" in output
    assert re.search(rf"verify\(\s+{printed},(?s:.*)isolate=True,", output)
    project.makepyfile(test_found=code_in(output, "Findings"))
    project.runpytest_subprocess("-k", "no_recovery").assert_outcomes(failed=1)


def test_a_thread_that_starts_at_import_keeps_the_audit_in_one_process(audit):
    worker = "import threading\nstop = threading.Event()\ndef work(): stop.wait()\n"
    status, _, errors = audit(CACHING + worker + "threading.Thread(target=work).start()")
    assert status == 2
    assert "State leaks between scenarios" in errors
    assert re.search(r"shared one process.*app.py:\d+ in work", " ".join(errors.split()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "python", "app.py"], "Name one subject"),
        (["--json", "app.py"], "would overwrite app.py"),
        (["--json", "a", "--html", "a"], "the same file"),
        (["--html", "."], "Cannot write"),
    ],
)
def test_bad_options_are_refused_before_the_import(audit, arguments, message):
    status, _, errors = audit("1 / 0", *arguments)
    assert status == 2
    assert message in errors


@pytest.mark.slow
def test_ctrl_c_ends_it_quietly(project):
    project.makepyfile(app="import conftest\nfrom fixtures.hardened_agent import make_app")
    command = [sys.executable, "-m", "pytest_llmfault", "audit", "app:make_app"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        assert any("Trying every fault" in line for line in run.stderr)
        run.send_signal(signal.SIGINT)
        output, errors = run.communicate(timeout=60)
    assert run.returncode == 130
    assert "The search is not complete, since it was interrupted." in output
    assert "Traceback" not in errors


@pytest.mark.parametrize("subject", [["app:ask"], ["--", "python", "app.py"]])
def test_a_call_that_no_reply_ends_is_refused(project, capfd, subject):
    loop = """
def ask(prompt):
    while len(complete(prompt).message.content or "") < 10_000:
        pass

if __name__ == "__main__":
    ask("Hi")
"""
    project.makepyfile(app=CLIENT + loop)
    assert main(["audit", *subject]) == 2
    errors = capfd.readouterr().err
    assert "never stops sending requests" in errors
    assert "[[tool.llmfault.audit.replies]]" in errors


def test_two_findings_of_one_rule_have_a_test_each(audit, project):
    source = """
def ask(prompt):
    try:
        plan = complete(prompt).message.content
    except openai.APIError as error:
        return str(error)
    try:
        return complete(f"Write: {plan}", "gpt-4o-mini").message.content
    except openai.APIError as error:
        return str(error)
"""
    _, output, _ = audit(CLIENT + source, "--only", "bad_request", factory="app:ask")
    project.makepyfile(test_pasted=code_in(output, "Findings"))
    project.runpytest("test_pasted.py", "-k", "error_as_answer").assert_outcomes(failed=2)
