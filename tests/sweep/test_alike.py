"""The default sweep skips runs that are alike, and finds what the exhaustive one finds."""

import re

import pytest

from pytest_llmfault._sweep.ledger import Ledger

KINDS = [
    *("rate_limit", "server_error", "unavailable", "hang", "html_body"),
    *("refusal", "max_tokens", "auth_error", "permission_denied"),
]
# Each function hides a bug behind a request that the plain `ask` has been swept for already.
APP = """
import tenacity

def by_mode(mode):
    text = ask()
    if mode == "title":
        return text.title()
    return text

def tidy(text):
    return text.strip()

def configured(tries):
    for _ in range(tries):
        try:
            return ask()
        except openai.APIError as error:
            last = error
    raise last

def one_status():
    try:
        return ask()
    except openai.InternalServerError as error:
        raise {500: ValueError()}[error.status_code] from error

@tenacity.retry(
    retry=tenacity.retry_if_exception_type(openai.RateLimitError),
    stop=tenacity.stop_after_attempt(2),
    reraise=True,
)
def decorated():
    return ask()
"""
TESTS = """
def test_plain(): app.ask()
def test_new_caller(): app.shout()
def test_usual_branch(): app.by_mode("plain")
def test_new_branch(): app.by_mode("title")
def test_stops_at_its_assertion():
    text = app.ask()
    assert text
    app.tidy(text)
def test_later_call(): app.tidy(app.ask())
def test_one_try(): app.configured(1)
def test_more_tries(): app.configured(2)
def test_new_handler(): app.one_status()
def test_no_timeout(): app.ask(timeout=None)
"""
FOUND = {
    *("ask: bad-reply-accepted", "ask: unexpected-error (AttributeError)"),
    *("shout: unexpected-error (AttributeError)", "by_mode: unexpected-error (AttributeError)"),
    *("tidy: unexpected-error (AttributeError)", "one_status: unexpected-error (KeyError)"),
    *("ask: permanent-retried", "ask: retry-after-ignored", "ask: no-backoff", "ask: no-timeout"),
}


@pytest.fixture
def few_kinds(monkeypatch):
    from pytest_llmfault._plugin.sweep import hooks
    from pytest_llmfault._sweep.sweeper import chosen_faults

    monkeypatch.setattr(hooks, "chosen_faults", lambda names: chosen_faults(KINDS))


def found(result):
    summary = result.stdout.str().partition("= llmfault sweep =")[2]
    return set(re.findall(r"^(?:Warning: )?app.py:\d+ in (\w+: [^,\n]+)", summary, re.MULTILINE))


def runs(result):
    return int(re.search(r"swept in (\d+) run", result.stdout.str())[1])


def test_each_new_path_is_swept(project, write, few_kinds):
    write(TESTS, APP)
    result = project.runpytest("--llmfault-sweep")
    assert found(result) == FOUND
    skipped = 10 * 2 * len(KINDS) - runs(result)
    result.stdout.fnmatch_lines([f"The sweep skipped {skipped} runs as alike: *"])
    assert skipped > runs(result)


@pytest.mark.slow
def test_all_makes_every_run_and_finds_no_more(project, write, few_kinds):
    write(TESTS, APP)
    result = project.runpytest("--llmfault-sweep=all")
    assert (found(result), runs(result)) == (FOUND, 10 * 2 * len(KINDS))
    result.stdout.no_fnmatch_line("*as alike*")


def test_a_handler_in_a_library_makes_a_new_path(project, write, few_kinds):
    write("def test_plain(): app.ask()\ndef test_it(): app.decorated()", APP)
    assert "ask: retry-after-ignored" in found(project.runpytest("--llmfault-sweep"))


def test_a_test_on_a_known_path_costs_one_faulted_run(project, write, few_kinds):
    write("@pytest.mark.parametrize('p', 'abcd')\ndef test_it(p): assert app.shout(p)")
    one = project.runpytest("test_it.py::test_it[a]", "--llmfault-sweep")
    four = project.runpytest("--llmfault-sweep")
    assert runs(four) == runs(one) + 3
    assert found(four) == found(one)


@pytest.mark.slow
def test_its_baseline_holds_for_the_exhaustive_sweep(project, write, few_kinds):
    tests = "def test_a(): app.shout()\ndef test_b(): app.by_mode('plain')\n"
    write(tests + "def test_c(): app.configured(2)", APP)
    baseline = "--llmfault-baseline=b.json"
    project.runpytest("--llmfault-sweep", baseline, "--llmfault-update-baseline")
    result = project.runpytest("--llmfault-sweep=all", baseline)
    result.stdout.fnmatch_lines(["* with a known finding*"])
    assert result.ret == 0


STICKY = """
down_until = 0
def sticky():
    global down_until
    if time.time() < down_until:
        return client().chat.completions.create(model="small", messages=user("Hi")).id
    try:
        return ask()
    except openai.APIError:
        down_until = time.time() + 300
        raise
def loud(): return sticky() if time.time() < down_until else sticky().upper()
"""


def test_state_that_a_probe_leaves_hides_nothing_from_the_next_test(project, write, few_kinds):
    tests = "@pytest.mark.parametrize('n', 'ab')\ndef test_a(n): app.sticky()\n"
    write(tests + "def test_b(): app.loud()", STICKY)
    result = project.runpytest("--llmfault-sweep")
    assert "loud: unexpected-error (AttributeError)" in found(result)
    result.stdout.no_fnmatch_line("* swept: *")


@pytest.mark.slow
def test_xdists_workers_share_what_they_have_tried(project, write):
    write("@pytest.mark.parametrize('p', 'abcd')\ndef test_it(p): assert app.shout(p)")
    alone = project.runpytest("--llmfault-sweep")
    shared = project.runpytest_subprocess("--llmfault-sweep", "-n2")
    assert found(shared) == found(alone) != set()
    assert runs(shared) < 1.5 * runs(alone)


def test_a_ledger_reads_only_the_whole_lines_of_another(tmp_path):
    one, other = Ledger(tmp_path), Ledger(tmp_path)
    one.add("key", [1, 1, "a"])
    [file] = tmp_path.iterdir()
    with file.open("a") as unfinished:
        unfinished.write('["key", [2')
    other.catch_up()
    assert other["key"] == {1: 2, "a": 1}
    with file.open("a") as unfinished:
        unfinished.write("]]\n")
    other.catch_up()
    assert other["key"] == {1: 2, "a": 1, 2: 1}
