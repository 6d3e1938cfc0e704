"""`[[tool.llmfault.audit]]` tables in pyproject.toml."""

import json
import sys

import pytest

from pytest_llmfault._cli import main, pyproject
from pytest_llmfault._cli.arguments import build_parser
from pytest_llmfault._cli.audit_jobs import jobs_for
from pytest_llmfault._cli.audit_options import OPTIONS
from tests.audit.test_functions import BUGGY, assert_reproduced

HEAD = '[[tool.llmfault.audit]]\nsubject = "app:ask"\n'
REPLY = "[[tool.llmfault.audit.replies]]\n"
SERVICE = "[[tool.llmfault.audit.services]]\n"
QUICK = "--only", "hang", "--workers", "1"


@pytest.fixture
def run(audit, project, capfd):
    def run(tables, *arguments):
        data = tables if isinstance(tables, bytes) else tables.encode()
        (project.path / "pyproject.toml").write_bytes(data)
        sys.modules.pop("app", None)
        return main(["audit", *arguments]), *capfd.readouterr()

    return run


def jobs(project, tables, *arguments):
    data = tables if isinstance(tables, bytes) else tables.encode()
    (project.path / "pyproject.toml").write_bytes(data)
    flags = build_parser().parse_args(["audit", *arguments])
    flags.argv = []
    return jobs_for(flags, pyproject.nearest(is_needed=not flags.subject))


def test_a_table_means_what_the_flags_do(project):
    table = """
        args = [{ q = "{prompt}" }]
        env = { MODE = "a=b", RETRIES = 3, DEBUG = false }
        map-host = { "llm.example.test" = "openai" }
        own = "pytest"
        prompt = ["Hi", "Ho"]
        only = ["hang", "permanent,rate_limit"]
        budget = 2.5
        exhaustive = true
        fail-on = "high"
        json = "a.json"
    """
    words = """
        --args [{"q":"{prompt}"}] --env MODE=a=b --env RETRIES=3 --env DEBUG=false --own pytest
        --map-host llm.example.test=openai --prompt Hi --prompt Ho --only hang,permanent,rate_limit
        --budget 2.5 --exhaustive --fail-on high --json a.json
    """
    [from_flags] = jobs(project, "", "app:ask", *words.split())
    [from_table] = jobs(project, HEAD + table)
    assert from_table.arguments == from_flags.arguments
    assert from_table.named.args == [{"q": "{prompt}"}]


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.name)
def test_every_option_is_a_key_whose_type_is_checked(run, option):
    status, _, errors = run(f"{HEAD}{option.name} = 1979-05-27")
    assert status == 2
    assert f"table 1: key {option.name!r}: it must be" in errors


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            HEAD + HEAD + "min_reach = 5",
            "table 2: Unknown key 'min_reach'. Did you mean 'min-reach'?",
        ),
        (HEAD + "budget = -1", "key 'budget': '-1' is not a number of seconds"),
        (HEAD + "workers = true", "key 'workers': it must be a number"),
        (HEAD + 'ignore = ["no-timeouts"]', "Did you mean 'no-timeout'?"),
        (HEAD + 'command = "ls"', "one of the keys 'subject' and 'command'"),
        (HEAD + 'stdin = "a"', "table 1: --stdin is for a command"),
        (HEAD + 'map-host = { a.test = "openai" }', "needs quotes"),
        (HEAD + 'json = "a"\n' + HEAD + 'html = "a"', "key 'json': it would overwrite a,"),
        (HEAD + REPLY + 'when = "("\nreply = "a"', "entry 1: key 'when': it is not a regular"),
        (HEAD + REPLY + 'when = "a"\nreplay = "a"', "Did you mean 'reply'?"),
        (HEAD + REPLY + 'when = "a"\nreply = "a"\ntool = "b"', "either 'reply', or 'tool'"),
        (HEAD + SERVICE + 'name = "a"\nurl = "a.test"\nreply = {}', "'services': entry 1: url"),
        (HEAD + SERVICE + 'name = "a"', "it needs 'name', 'url' and 'reply'"),
        (HEAD + "prompt = \u201cHi\u201d", "The character there is LEFT DOUBLE QUOTATION MARK"),
        (HEAD.replace("audit", "audits"), "Did you mean 'audit'?"),
        (HEAD.replace("llmfault", "pytest-llmfault"), "Did you mean [tool.llmfault]?"),
        (HEAD + "budget = ", "pyproject.toml: it is not valid TOML"),
        (HEAD.encode("utf-16"), "Save it as UTF-8"),
        ((HEAD + 'prompt = "é"').encode("cp1252"), "line 3 is not UTF-8"),
        (HEAD + "<<<<<<< ours\n", "merge conflict"),
        pytest.param(HEAD + "#" * 1_000_000, "larger than the limit", id="large"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(run, text, message):
    status, output, errors = run(text)
    assert (status, output) == (2, "")
    assert message in errors


def test_a_file_from_windows_reads_the_same(project):
    text = HEAD + 'prompt = """é\nb"""\n'
    [job] = jobs(project, text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert job.arguments.prompt == ["é\nb"]


def test_a_broken_file_that_is_not_about_us_does_not_stop_a_named_subject(project):
    assert [job.place for job in jobs(project, "{{ template }}", "app:ask")] == [""]


def test_a_named_subject_takes_its_tables_options_and_flags_come_last(project):
    tables = HEAD + 'env = ["A=1"]\nbudget = 5\nprompt = "a"\n' + HEAD.replace("ask", "other")
    [job] = jobs(project, tables, "app.py:ask", "--env", "B=2", "--prompt", "b")
    assert job.arguments.env == [("A", "1"), ("B", "2")]
    assert (job.arguments.budget, job.arguments.prompt) == (5, ["b"])
    [job] = jobs(project, tables, "app:third")
    assert job.arguments.env == []


def test_a_route_picks_among_the_tables_of_one_subject(project):
    tables = "".join(f'{HEAD}route = "POST /{name}"\nbody = "{name}"\n' for name in "ab")
    for route, bodies in (None, ["a", "b"]), ("POST /b", ["b"]), ("POST /c", [None]):
        found = jobs(project, tables, "app:ask", *(("--route", route) if route else ()))
        assert [job.named.body for job in found] == bodies


def test_paths_start_from_the_file_and_those_of_flags_from_here(project, monkeypatch):
    monkeypatch.chdir(below := project.mkdir("below"))
    [job] = jobs(project, HEAD + 'json = "a.json"', "--html", "a.html")
    assert job.folder == project.path
    assert job.reports == {"json": project.path / "a.json", "html": below / "a.html"}


def test_all_tables_run_and_keep_their_files_apart(run, project):
    project.makepyfile(
        app=BUGGY
        + "def ask(p, n): return complete(p) if n else other(p)\ndef other(p): return complete(p)"
    )
    tables = "".join(f'{HEAD}args = ["{{prompt}}", {n}]\n' for n in (0, 1))
    tables += HEAD.replace("ask", "missing")
    files = "--json", "r.json", "--baseline", "known.json"
    status, output, errors = run(tables, *QUICK, *files, "--update-baseline")
    assert status == 2
    assert "table 3: In app: Unknown" in errors
    assert output.splitlines()[-2:] == ["Audit 2 passed: app:ask", "Audit 3 not done: app:missing"]
    assert sorted(path.name for path in project.path.glob("r*.json")) == ["r-1.json", "r-2.json"]
    known = json.loads((project.path / "known.json").read_text())["findings"]
    assert {len(each["callers"]) for each in known} == {1, 2}


def test_replies_lead_the_call_on_and_an_unused_one_is_reported(run, project):
    project.makepyfile(
        app=BUGGY
        + """
def ask(prompt):
    if hash_of(complete(f"Password for {prompt}")) == 1089:
        return complete(prompt)

def hash_of(text):
    return sum(map(ord, text))
""".replace("1089", str(sum(map(ord, "open sesame"))))
    )
    replies = f'{REPLY}when = "Passw.rd"\nreply = "open sesame"\n{REPLY}when = "xyz"\ntool = "a"'
    _, output, _ = run(HEAD + replies, *QUICK)
    assert "Reached 2 stages" in output
    assert "when = 'xyz' was never used" in output
    assert "when = 'Passw.rd' was never used" not in output
    assert "llmfault.reply_when('xyz', ToolCall(name='a', arguments={}, id=None), None)" in output
    assert_reproduced(project, output)
