"""A baseline that accepts a finding of the healthy call must not make `verify` pass everything."""

import pytest

USE = "--llmfault-baseline=known.json"
APP = """
import openai

def ask(prompt):
    client = openai.OpenAI(timeout={timeout}, max_retries=0)
    turns = [{{"role": "user", "content": prompt}}]
    reply = client.chat.completions.create(model="gpt-5", messages=turns, {options})
    {check}
    return {result}
"""
TEST = """
import app, hypothesis
from pytest_llmfault._verify import verify

def test_policy(llmfault, monkeypatch):
    every = verify.default_scenarios
    monkeypatch.setattr(verify, "default_scenarios", lambda profile: [*every(profile)][:90])
    llmfault.verify(lambda: app.ask, settings=hypothesis.settings(max_examples=1, database=None))
"""
SOUND = {"timeout": 30, "options": "", "check": "", "result": "'Noted.'"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("known", "new", "rule"),
    [
        ({"options": "temperature=0"}, {"timeout": None}, "no-timeout"),
        (
            {"options": "temperature=0"},
            {"result": "reply.choices[0].message.content"},
            "bad-reply-accepted",
        ),
        ({"check": "turns.missing"}, {"timeout": None}, "no-timeout"),
    ],
    ids=["a refused request", "a bug behind a refused request", "a crash"],
)
def test_a_new_bug_still_fails(project, known, new, rule):
    def run(changes, *flags):
        project.makepyfile(app=APP.format(**SOUND | changes), test_it=TEST)
        return project.runpytest(USE, *flags)

    run(known, "--llmfault-update-baseline").assert_outcomes(passed=1)
    run(known).assert_outcomes(passed=1)
    result = run(known | new)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"*ERROR {rule}*"])


def test_a_call_that_never_ends_cannot_be_accepted(project):
    stuck = {"check": "__import__('threading').Event().wait()"}
    project.makepyfile(app=APP.format(**SOUND | stuck), test_it=TEST)
    result = project.runpytest(USE, "--llmfault-update-baseline")
    result.stdout.fnmatch_lines(["*verify() could try no fault*"])
