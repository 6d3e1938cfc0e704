"""Functions, methods and factories with any arguments, and the tests that are printed for them."""

import json
import shlex

import pytest

from tests.audit.test_command import code_in

# `complete` has no timeout, which is a finding whatever becomes of its result.
BUGGY = """
import openai

def complete(text):
    messages = [{"role": "user", "content": text}]
    client = openai.OpenAI(max_retries=0, timeout=None)
    reply = client.chat.completions.create(model="gpt-4o", messages=messages)
    return reply.choices[0].message.content
"""
SHAPES = (
    BUGGY
    + """
import argparse, dataclasses, enum, pathlib, sys
import pydantic

class Tone(enum.Enum):
    DRY = "dry"

class Question(pydantic.BaseModel):
    text: str

@dataclasses.dataclass
class Job:
    source: pathlib.Path
    tone: Tone

def typed(question: Question, job: "Job | None", *, seen: list):
    assert (job.source.suffix, job.tone, seen) == (".txt", Tone.DRY, ["{other}"])
    seen.append(question)
    return complete(question.text)

def main():
    argparse.ArgumentParser().parse_args()
    print(complete("Summarise the news."))
    sys.exit(0)

async def amain():
    return complete("Summarise the news.")

def stream():
    yield "Working"
    yield complete("Summarise the news.")

def make_app(job: Job):
    return lambda prompt: complete(f"{job.tone.value}: {prompt}")

def make_pair():
    yield lambda user, text: complete(f"{user}: {text}")

class Agent:
    def __init__(self):
        self.turns = []

    def ask(self, text):
        self.turns.append(text)
        return complete(text)

def make_agent():
    return Agent()
"""
)
JOB = {"source": "a.txt", "tone": "dry"}
QUICK = "--only", "hang", "--workers", "1"
ONE_INPUT = "Not tried: the scenarios that need different prompts"


def assert_reproduced(project, output):
    assert "no-timeout" in output
    project.makepyfile(test_found=code_in(output, "Findings"))
    result = project.runpytest("test_found.py", "-k", "no_timeout")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*no-timeout*"])


@pytest.mark.parametrize(
    ("name", "args", "takes_prompts"),
    [
        ("typed", {"question": {"text": "Q: {prompt}"}, "job": JOB, "seen": ["{other}"]}, True),
        ("complete", ["Hello"], False),
        ("main", None, False),
        ("amain", None, False),
        ("stream", None, False),
        ("make_app", [JOB], True),
        ("make_pair", ["ann", "{prompt}"], True),
        ("Agent.ask", None, True),
        ("make_agent.ask", {"text": "{prompt}"}, True),
    ],
)
def test_each_shape_is_audited_and_reproduced(audit, project, name, args, takes_prompts):
    flags = () if args is None else ("--args", json.dumps(args))
    status, output, errors = audit(SHAPES, *flags, *QUICK, factory=f"app:{name}")
    assert status == 1, errors
    assert (ONE_INPUT not in output) == takes_prompts
    assert_reproduced(project, output)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("make_pair", ["--args", "[1]"], "TypeError"),
        ("complete", ["--args", "[1, 2]"], "too many positional arguments"),
        ("complete", ["--args", '["Hi"]', "--prompt", "Hello"], "--prompt has no effect"),
        ("Job.__repr__", [], "cannot be built with no arguments"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(audit, name, flags, message):
    status, _, errors = audit(SHAPES, *flags, factory=f"app:{name}")
    assert status == 2
    assert message in " ".join(errors.split())


def test_a_function_that_needs_more_is_told_the_arguments_to_write(audit):
    status, _, errors = audit(SHAPES, factory="app:typed")
    assert status == 2
    flag, written = shlex.split(errors.splitlines()[-1])
    assert flag == "--args"
    assert json.loads(written) == {
        "question": {"text": "{prompt}"},
        "job": {"source": "path/to/file", "tone": "dry"},
        "seen": ["..."],
    }


@pytest.mark.parametrize(
    ("folder", "subject"),
    [
        ("src", "bot:ask"),
        ("src", "src/bot.py:ask"),
        ("scripts", "scripts/bot.py:ask"),
        ("my-scripts", "my-scripts/bot.py:ask"),
    ],
)
def test_a_module_finds_its_neighbours(audit, project, folder, subject):
    bot = "from neighbour import complete\ndef ask(prompt): return complete(prompt)"
    project.makepyfile(**{f"{folder}/bot": bot, f"{folder}/neighbour": BUGGY})
    _, output, _ = audit("", *QUICK, factory=subject)
    assert_reproduced(project, output)


def test_a_neighbour_does_not_hide_an_installed_package(audit, project):
    project.makepyfile(**{"bots/bot": BUGGY, "bots/openai": "1 / 0"})
    status, output, _ = audit("", *QUICK, factory="bots/bot.py:complete")
    assert status == 1
    assert "syspath_prepend" not in output


def test_variables_are_set_before_the_import_and_secrets_stay_hidden(audit, project):
    secret = "4f9a1c77d02e5b38"
    reading = """
import os
REGION, TOKEN = os.environ["REGION"], os.environ["CRM_TOKEN"]
def ask(prompt): return complete(f"{REGION} {TOKEN} {prompt}")
"""
    variables = "--env", "REGION=eu=west", "--env", f"CRM_TOKEN={secret}"
    files = "--json", "a.json", "--html", "a.html", "--markdown", "a.md"
    _, output, errors = audit(BUGGY + reading, *variables, *files, *QUICK, factory="app:ask")
    assert "monkeypatch.setenv('REGION', 'eu=west')" in output
    for text in (output, errors, *(path.read_text() for path in project.path.glob("a.*"))):
        assert secret not in text
    assert_reproduced(project, output)


def test_verify_takes_a_method_with_objects_as_its_arguments(project):
    project.makepyfile(
        app=SHAPES + "class Bot:\n    def ask(self, q): return complete(q.text)\nbot = Bot()",
        test_app="""
            from app import Question, bot
            from pytest_llmfault import apps

            def test_it(llmfault):
                llmfault.verify(apps.function(bot.ask, Question(text="Q: {prompt}")), budget=2)
        """,
    )
    result = project.runpytest()
    result.assert_outcomes(failed=1)
    written = "*ask = apps.function(bot.ask, Question(text='Q: {prompt}'))()"
    result.stdout.fnmatch_lines(["*from app import Question, bot", written])
