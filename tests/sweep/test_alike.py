"""The default sweep skips runs that are alike, and finds what the exhaustive one finds."""

import re

import pytest

# In each pair of tests the second shows a bug, on the lines through which the first passes safely.
APP = """
import os

def choose(prompt="Hi"):
    return client().chat.completions.create(model="gpt-4o", messages=user(prompt)).choices[0]

def whole(choice, is_cut):
    if is_cut:
        raise RuntimeError("The reply is not whole.")
    return choice.message.content

def flag_first(strict):
    choice = choose()
    return whole(choice, strict and choice.finish_reason != "stop")

def flag_last(strict):
    choice = choose()
    return whole(choice, choice.finish_reason != "stop" and strict)

def allowing(*reasons):
    choice = choose()
    return whole(choice, choice.finish_reason not in reasons)

def by_prompt(prompt):
    choice = choose(prompt)
    return whole(choice, choice.finish_reason != "stop" and len(prompt) < 5)

def by_environment():
    choice = choose()
    return whole(choice, choice.finish_reason != "stop" and "LENIENT" not in os.environ)

class Strict:
    refused = ("length",)
    def ask(self):
        choice = choose()
        return whole(choice, choice.finish_reason in self.refused)

class Lenient(Strict):
    refused = ()

def finish(convert):
    return convert(choose().message.content)

def retrying(errors):
    try:
        return choose().message.content
    except errors:
        time.sleep(1)
        return choose().message.content
"""
CUT = "max_tokens", "bad-reply-accepted"
PAIRS = {
    "a flag before the check": ("app.flag_first(True)", "app.flag_first(False)", *CUT),
    "a flag after the check": ("app.flag_last(True)", "app.flag_last(False)", *CUT),
    "a setting": ("app.allowing('stop')", "app.allowing('stop', 'length')", *CUT),
    "the prompt": ("app.by_prompt('Hi')", "app.by_prompt('Hi there')", *CUT),
    "the environment": (
        "app.by_environment()",
        "monkeypatch.setenv('LENIENT', '1'); app.by_environment()",
        *CUT,
    ),
    "a subclass": ("app.Strict().ask()", "app.Lenient().ask()", *CUT),
    "the use of the result": (
        "app.finish(bool)",
        "app.finish(len)",
        "refusal",
        "unexpected-error (TypeError)",
    ),
    "the errors that are retried": (
        "app.retrying(openai.APITimeoutError)",
        "app.retrying(openai.AuthenticationError)",
        "auth_error",
        "permanent-retried",
    ),
}


@pytest.fixture
def choose_kinds(monkeypatch):
    """Narrows the default sweep, which naming the kinds in its flag would make exhaustive."""
    from pytest_llmfault._plugin.sweep import hooks
    from pytest_llmfault._sweep.sweeper import chosen_faults

    return lambda *kinds: monkeypatch.setattr(
        hooks, "chosen_faults", lambda names: chosen_faults(kinds)
    )


def summary(result):
    return result.stdout.str().partition("= llmfault sweep =")[2]


def findings_and_table(result):
    return summary(result).partition("The fault does not apply.")[0]


def runs(result):
    return int(re.search(r"swept in (\d+) run", result.stdout.str())[1])


@pytest.mark.parametrize(("safe", "buggy", "kind", "rule"), PAIRS.values(), ids=PAIRS)
def test_a_safe_test_hides_no_bug_in_either_order(
    project, write, choose_kinds, safe, buggy, kind, rule
):
    choose_kinds(kind)
    write(f"def test_safe(): {safe}\ndef test_buggy(monkeypatch): {buggy}", APP)
    tests = "test_it.py::test_safe", "test_it.py::test_buggy"
    exhaustive = project.runpytest("--llmfault-sweep=all")
    assert f"{rule}, in 1 test" in summary(exhaustive)
    for order in tests, tests[::-1]:
        default = project.runpytest(*order, "--llmfault-sweep")
        assert findings_and_table(default) == findings_and_table(exhaustive)
        default.assert_outcomes(passed=2, failed=1)


def test_a_lasting_fault_is_skipped_if_no_request_follows(project, write, choose_kinds):
    choose_kinds("auth_error", "refusal")
    write("def test_it(): app.shout()")
    default = project.runpytest("--llmfault-sweep")
    exhaustive = project.runpytest("--llmfault-sweep=all")
    assert (runs(default), runs(exhaustive)) == (2, 4)
    default.stdout.fnmatch_lines(["The sweep skipped 2 runs as alike: *"])
    exhaustive.stdout.no_fnmatch_line("*as alike*")


def test_a_lasting_fault_is_run_if_a_request_follows(project, write, choose_kinds):
    choose_kinds("server_error")
    write("def test_it(): app.ask(max_retries=1)")
    result = project.runpytest("--llmfault-sweep")
    assert runs(result) == 2
    result.stdout.fnmatch_lines(["  .x  server_error"])


def test_its_baseline_holds_for_the_exhaustive_sweep(project, write, choose_kinds):
    choose_kinds("auth_error", "refusal", "max_tokens")
    write("def test_a(): app.shout()\ndef test_b(): app.retrying(openai.APIError)", APP)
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


def test_state_that_a_fault_leaves_hides_nothing_from_the_next_test(project, write, choose_kinds):
    choose_kinds("server_error", "refusal")
    write("def test_a(): app.sticky()\ndef test_b(): app.loud()", STICKY)
    result = project.runpytest("--llmfault-sweep")
    assert "loud: unexpected-error (AttributeError)" in summary(result)
    result.stdout.no_fnmatch_line("* swept: *")


@pytest.mark.slow
def test_xdist_changes_nothing(project, write):
    write("@pytest.mark.parametrize('on', [True, False])\ndef test_it(on): app.flag_last(on)", APP)
    alone = project.runpytest("--llmfault-sweep")
    shared = project.runpytest_subprocess("--llmfault-sweep", "-n2")
    assert "max_tokens" in summary(alone).partition("Faults:")[2].partition("Rerun:")[0]
    assert (findings_and_table(shared), runs(shared)) == (findings_and_table(alone), runs(alone))
